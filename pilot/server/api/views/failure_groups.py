"""An array's failed tasks, grouped by their cause. Of very many, it takes a sample."""

from collections.abc import Iterator
from typing import NamedTuple

from pilot.model.job import FAILED
from pilot.output.causes import Cause, blurred, find_cause
from pilot.protocol import messages as m
from pilot.server.entities.job import Job
from pilot.server.state import State
from pilot.server.store.records import Outcome

_MOST_EXAMINED = 500  # failures; the server does nothing else meanwhile
_STRETCHES = 20  # of the array, from each of which a sample takes equally many
_MOST_READ = 10_000  # outcomes, since canceled tasks may lie between the failed ones
_PAGE = 250


class Failure(NamedTuple):
    task: int
    outcome: Outcome
    entry: str | None
    cause: Cause | None


def failure_of(state: State, job: Job, task: int, outcome: Outcome) -> Failure:
    position = job.position_of(task)
    is_call = job.template.value.interpreter is not None  # whose entry is a large pickle
    entry = None if is_call or position is None else state.lookup.entry(job, position)
    cause = None
    # After any other end, or where pq has its own words, the output only shows how far it got.
    if outcome.reason == m.EXIT and not (is_call and outcome.message):
        cause = find_cause(outcome.stdout_tail or "", outcome.stderr_tail or "")
        cause = None if cause and outcome.signal and not cause.is_error else cause
    return Failure(task, outcome, entry if isinstance(entry, str) else None, cause)


def reached_limit(outcome: Outcome) -> str | None:
    """The option whose limit has ended the attempt, if any."""
    if outcome.reason == m.MEMORY:
        return "gpus" if outcome.measured and outcome.measured.is_over_share else "mem"
    return "time" if outcome.reason == m.TIMEOUT else None


def grouped(state: State, job: Job) -> list[list[Failure]]:
    """The largest group first."""
    groups: dict[object, list[Failure]] = {}
    found = dict(_examined(state, job)) or state.reader.first_failure(job.id, job.round)
    for task, outcome in found.items():
        failure = failure_of(state, job, task, outcome)
        groups.setdefault(cause_key(failure), []).append(failure)
    return sorted(groups.values(), key=len, reverse=True)


def cause_key(failure: Failure) -> object:
    outcome, entry = failure.outcome, failure.entry or ""
    if limit := reached_limit(outcome):
        return limit  # the exit code only tells how the task took being ended
    words = failure.cause.line if failure.cause else outcome.message or ""
    for host in outcome.nodes[:4]:
        words = words.replace(host, "0") if len(host) > 1 else words
    return outcome.reason, outcome.exit_code, blurred(words, entry)


def _examined(state: State, job: Job) -> Iterator[tuple[int, Outcome]]:
    stretches = 1 if job.failed <= _MOST_EXAMINED else _STRETCHES
    following = 0
    for stretch in range(stretches):
        following = max(following, job.id_at(job.count * stretch // stretches))
        wanted, may_read = min(job.failed, _MOST_EXAMINED // stretches), _MOST_READ // stretches
        while wanted and may_read > 0:
            size = min(_PAGE, max(wanted, _MOST_EXAMINED // _STRETCHES))
            page = state.reader.unfinished(job.id, job.round, following, size)
            may_read -= size
            for task, outcome in page.items():
                if wanted and outcome.state == FAILED:
                    wanted, following = wanted - 1, task + 1
                    yield task, outcome
                elif wanted:
                    following = task + 1
            if len(page) < size:
                return
