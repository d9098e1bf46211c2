"""Why tasks failed. `remedies.py` says what would let them succeed."""

from collections.abc import Iterator, Sequence

from pilot.model.job import DISCARD
from pilot.model.units import counted, format_duration, format_size, signal_name
from pilot.output import paths
from pilot.output.causes import own_lines, shortened
from pilot.protocol import messages as m
from pilot.protocol.views import Explanation
from pilot.server.api.views import remedies
from pilot.server.api.views.failure_groups import Failure, failure_of, grouped
from pilot.server.entities.job import Job
from pilot.server.state import State
from pilot.server.store.records import Outcome

_TAIL_LINES = (10, 20)  # of stdout and stderr
_MOST_GROUPS = 8
_MOST_EXAMPLES = 3
_LONGEST_ENTRY = 40


def of_array(state: State, job: Job, answer: Explanation) -> list[str]:
    groups = grouped(state, job) if job.failed else []
    if not groups:
        return []
    examined, first = sum(map(len, groups)), groups[0][0]
    if job.failed == 1:
        told = _of_one(state, job, first, answer)
        return [f"Task {_named(job, first)} {told}"]
    lines = []
    if examined < job.failed:
        lines.append(f"In a sample of {examined:,} of the {job.failed:,} failures:")
    is_all_shown = examined == job.failed and max(map(len, groups)) <= remedies.MOST_LISTED
    hints = _remedies(
        state, job, groups[:_MOST_GROUPS] if is_all_shown else groups, examined < job.failed
    )
    for group in groups[:_MOST_GROUPS]:
        lines += _of_group(job, group)
    if rest := groups[_MOST_GROUPS:]:
        tasks, ways = sum(map(len, rest)), counted(len(rest), "other way")
        lines.append(f"{counted(tasks, 'more task')} failed in {ways}.")
    answer["hints"] += [
        f"`pq why {job.id}.{first.task}` shows more of one, "
        f"and `pq tasks {job.id} --state failed` lists them all.",
        *dict.fromkeys(hints),
    ]
    return lines


def where(outcome: Outcome) -> str:
    hosts = ", ".join(outcome.nodes[:4]) + (" and more" if len(outcome.nodes) > 4 else "")
    notes = [f"queue {outcome.alloc}"] if outcome.alloc else []
    notes += [f"attempt {outcome.attempt}"] if outcome.attempt > 1 else []
    return f" on {hosts}" + (f" ({', '.join(notes)})" if notes else "")


def of_task(state: State, job: Job, task: int, outcome: Outcome, answer: Explanation) -> str:
    return _of_one(state, job, failure_of(state, job, task, outcome), answer)


def _of_one(state: State, job: Job, failure: Failure, answer: Explanation) -> str:
    outcome = failure.outcome
    for stream, tail in enumerate((outcome.stdout_tail, outcome.stderr_tail)):
        lines = own_lines(tail or "")[-_TAIL_LINES[stream] :]
        if lines and [line.strip() for line in lines] != [failure.cause and failure.cause.line]:
            answer["details"].append("\n  ".join([f"The end of its {_name(job, stream)}:", *lines]))
    if not job.template.value.interpreter:
        answer["hints"] += _ways_to_read(job, failure)
    answer["hints"] += _remedies(state, job, [[failure]])
    told = f"failed{where(outcome)} with {how(outcome)}.{sentence(job, outcome)}"
    if cause := failure.cause:
        name = _name(job, cause.stream)
        told += f" Its {name} {'says' if cause.is_error else 'ends with'}:\n  {cause.line}"
    return told


def _of_group(job: Job, group: Sequence[Failure]) -> Iterator[str]:
    first = group[0]
    examples = ", ".join(_named(job, each) for each in group[:_MOST_EXAMPLES])
    examples += f" and {len(group) - _MOST_EXAMPLES:,} more" if len(group) > _MOST_EXAMPLES else ""
    hosts = {each.outcome.nodes[:1] for each in group}
    host = f" on {first.outcome.nodes[0]}" if len(hosts) == 1 and first.outcome.nodes else ""
    yield f"{counted(len(group), 'task')} failed{host} with {how(first.outcome)}: {examples}."
    if words := first.cause.line if first.cause else sentence(job, first.outcome).strip():
        yield f"  {shortened(words.splitlines()[0])}"


def _remedies(
    state: State, job: Job, groups: Sequence[Sequence[Failure]], is_sample: bool = False
) -> list[str]:
    is_call = job.template.value.interpreter  # which only its program can submit again
    return [] if is_call else remedies.for_groups(state, job, groups, is_sample)


def how(outcome: Outcome) -> str:
    if outcome.reason != m.EXIT:
        return f"reason {outcome.reason}"
    code = f"exit code {outcome.exit_code}"
    if outcome.signal:
        return f"signal {signal_name(outcome.signal).removeprefix('signal ')} ({code})"
    return code


def sentence(job: Job, outcome: Outcome) -> str:
    """The cause in pq's own words, after a space; or nothing."""
    request, cause = outcome.request or job.template.value.request, outcome.message
    if outcome.reason == m.TIMEOUT and not cause:
        cause = f"It reached its --time of {format_duration(request.time or 0.0)}"
    elif outcome.reason == m.MEMORY and not cause:
        peak, limit = format_size(outcome.peak_mem or 0), format_size(request.mem)
        cause = f"It used {peak}, over its --mem of {limit}"
    return f" {cause[0].upper()}{cause[1:].rstrip('.')}." if cause else ""


def _named(job: Job, failure: Failure) -> str:
    entry = " ".join((failure.entry or "").split())
    if len(entry) > _LONGEST_ENTRY:
        entry = f"{entry[: _LONGEST_ENTRY // 2]}...{entry[-_LONGEST_ENTRY // 2 :]}"
    return f"{job.id}.{failure.task}" + (f" ({entry})" if entry else "")


def _name(job: Job, stream: int) -> str:
    template = job.template.value
    if template.stdout is not None and template.stdout == template.stderr:
        return "output"
    return "stderr" if stream == paths.STDERR else "stdout"


def _ways_to_read(job: Job, failure: Failure) -> Iterator[str]:
    template, outcome = job.template.value, failure.outcome
    target = f"{job.id}.{failure.task}" if job.is_array else job.id
    commands: dict[str, None] = {}
    for pattern, tail, flag in (
        (template.stdout, outcome.stdout_tail, ""),
        (template.stderr, outcome.stderr_tail, " --stderr"),
    ):
        # In a file that tasks share, no worker can tell which lines are whose.
        is_shared = pattern not in (None, DISCARD) and paths.is_shared(pattern or "", job.is_array)
        if tail or (is_shared and outcome.reason != m.LAUNCH):
            is_merged = pattern is not None and pattern == template.stdout
            commands[f"`pq logs {target}{'' if is_merged else flag}`"] = None
    if commands:
        yield f"{' and '.join(commands)} show{'s' * (len(commands) == 1)} all of the output."
