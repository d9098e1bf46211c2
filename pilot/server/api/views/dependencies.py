"""`pq why` for work that waits for its parents or for its user, or was canceled for a parent."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from pilot.model.job import CANCELED, DEPENDENCY, FAILED, FINISHED, RUNNING, WAITING
from pilot.model.selectors import as_typed
from pilot.model.units import format_duration
from pilot.protocol.views import Explanation
from pilot.server.api.views import failures
from pilot.server.api.views.jobs import outcome_now, waits_for
from pilot.server.entities.job import Job
from pilot.server.state import State

Work = tuple[int, int | None]  # a job, and maybe one of its tasks

_MOST_NAMED = 5
_MOST_FOLLOWED = 2000


def reason_to_wait(
    state: State, job: Job, task: int | None, answer: Explanation, now: float
) -> str | None:
    """The summary without its subject. Without a `task` it is about the job's next."""
    reasons = list(_reasons(state, job, task, answer, now))
    if not reasons:
        return None
    answer["details"] += [f"Besides, it {reason}" for reason in reasons[1:]]
    if stuck := state.router.all_stuck(job.template.value.requests, now):
        answer["details"].append(f"Besides, {stuck}")
    return reasons[0]


def _reasons(
    state: State, job: Job, task: int | None, answer: Explanation, now: float
) -> Iterator[str]:
    if job.on_hold:
        answer["hints"].append(f"`pq release {job.id}` lets it go on.")
        yield "is on hold."
    if job.is_early:
        left = max((job.record.begin or now) - now, 1)
        yield f"waits for its --begin, which is in {format_duration(round(left))}."
    if parents := list(_awaited(state, job, task)):
        named = ", ".join(f"{_called(each)} ({word})" for each, word in parents[:_MOST_NAMED])
        more = f" and {len(parents) - _MOST_NAMED:,} more" if len(parents) > _MOST_NAMED else ""
        answer["hints"].append(f"See `pq why {_typed(parents[0][0])}`.")
        yield f"is held by a dependency: it comes after {named}{more}."
    elif task is None and job.unready and not (job.fresh or job.rest_canceled):
        unended = [each for each in job.record.after_each if each in state.lookup.unended]
        answer["hints"] += [f"See `pq why {each}`." for each in unended[:1]]
        named = ", ".join(map(str, (unended or job.record.after_each)[:_MOST_NAMED]))
        yield f"is held by a dependency: it comes after the task with the same id in job {named}."
    elif job.blockers or job.awaited:
        yield _passing_reason(state, job)


def _awaited(state: State, job: Job, task: int | None) -> Iterator[tuple[Work, str]]:
    """The parents that have not ended, each with its state."""
    whole = {*job.record.after, *job.record.after_any}
    for parent in filter(whole.__contains__, waits_for(state, job)):
        yield (parent, None), state.lookup.unended[parent].state
    tasks = sorted({each[:2] for each in job.awaited})[:_MOST_FOLLOWED]
    tasks += [(parent, task) for parent in job.record.after_each if task is not None]
    if task in job.tasks and job.tasks[task].is_unready:
        tasks += state.call_parents.of(job, task)[:_MOST_FOLLOWED]
    for parent, its_task in tasks:
        if found := state.lookup.unended.get(parent):
            word = outcome_now(state, found, its_task).state
            yield from [((parent, its_task), word)] * (word in (WAITING, RUNNING))


def _passing_reason(state: State, job: Job) -> str:
    parents = (*job.record.after_any, *(parent for parent, *_ in job.awaited))
    for parent in filter(state.lifecycle.ending_runs.__contains__, parents):
        return f"waits until the processes of job {parent}, which was canceled, are gone."
    if state.lifecycle.is_opening:
        return "is being taken in."
    return "comes after jobs that have just ended."


def cancel_cause(state: State, job: Job, task: int | None, answer: Explanation) -> str:
    """Follows the parents up to those that did not finish for reasons of their own."""
    parents = list(_unfinished_parents(state, (job.id, task)))
    roots = _roots(state, parents)
    own = _typed((job.id, task if job.is_array else None))
    if not roots:
        answer["hints"].append(f"`pq retry {own} --downstream` lets it wait again.")
        return "for its dependency: work that it comes after did not finish, and was retried since"
    direct, (root, fate) = parents[0], next(iter(roots.items()))
    text = f"for its dependency: it comes after {_called(direct)}, which {_fate(state, direct)}"
    if root != direct:
        text += f". That goes back to {_called(root)}, which {fate}"
    answer["hints"] += dict.fromkeys(_repairs(state, list(roots), answer))
    return text


def _repairs(state: State, roots: list[Work], answer: Explanation) -> Iterator[str]:
    jobs = [state.lookup.find(job) for job, _ in roots]
    if not all(job and not job.template.value.interpreter for job in jobs):
        yield "What it comes after cannot be retried, so submit both anew."
        return
    yield f"See `pq why {_typed(roots[0])}`."
    plain: list[Work] = []
    for root, job in zip(roots, filter(None, jobs), strict=True):
        own = _own_hints(state, job, root[1], answer) if len(roots) <= _MOST_NAMED else []
        yield from own
        plain += [root] * (not own)
    if plain:
        tasks = [_typed(root) for root in plain if root[1] is not None]
        typed = " ".join([*as_typed(job for job, task in plain if task is None), *tasks])
        yield f"`pq retry {typed} --downstream` runs that again, and revives what it had held up."


def _own_hints(state: State, job: Job, task: int | None, answer: Explanation) -> list[str]:
    """The advice for its failures, which knows of limits, and spares what a user has canceled."""
    own: Explanation = {**answer, "details": [], "hints": []}
    if task is None and job.count > 1:
        failures.of_array(state, job, own)
    else:
        task = job.id_at(0) if task is None else task
        if (outcome := outcome_now(state, job, task)).state == FAILED:
            failures.of_task(state, job, task, outcome, own)
    return [hint for hint in own["hints"] if "`pq logs" not in hint and "`pq why" not in hint]


def _roots(state: State, parents: list[Work]) -> dict[Work, str]:
    roots, seen, left = {}, set(parents), deque(parents)
    for _ in range(_MOST_FOLLOWED):
        if not left:
            break
        work = left.popleft()
        job = state.lookup.find(work[0])
        if job is None:
            reason = None
        elif work[1] is None:
            reason = job.cancel_reason if not job.failed else FAILED
        else:
            reason = outcome_now(state, job, work[1]).reason
        has_lost = reason == DEPENDENCY or (
            job and work[1] is None and job.cancel_reason == DEPENDENCY
        )
        above = list(_unfinished_parents(state, work)) if has_lost else []
        if reason != DEPENDENCY or not above:
            roots[work] = _fate(state, work)
        left += (each for each in above if each not in seen)
        seen.update(above)
    return roots | {work: _fate(state, work) for work in islice(left, _MOST_FOLLOWED)}


def _unfinished_parents(state: State, work: Work) -> Iterator[Work]:
    """Those that have failed or were canceled, of the parents that must finish."""
    job, task = state.lookup.find(work[0]), work[1]
    if job is None:
        return
    record, reader = job.record, state.reader
    yield from (
        (each, None) for each in islice(reader.unfinished_among(record.after), _MOST_FOLLOWED)
    )
    each_of = [(parent, task) for parent in record.after_each]
    for parent_id, its_task in (*record.after_tasks[:_MOST_FOLLOWED], *each_of):
        parent = state.lookup.find(parent_id)
        if parent is None:
            yield from ((each, None) for each in reader.unfinished_among([parent_id]))
        elif its_task is None:
            yield from [(parent_id, None)] * bool(parent.failed or parent.canceled)
        elif outcome_now(state, parent, its_task).state not in (WAITING, RUNNING, FINISHED):
            yield parent_id, its_task


def _fate(state: State, work: Work) -> str:
    job, task = state.lookup.find(work[0]), work[1]
    if job is None:
        return "did not finish and has been forgotten"
    if task is not None:
        return "was canceled" if outcome_now(state, job, task).state == CANCELED else "failed"
    if job.ended is None:
        return "has failed tasks" if job.failed else "has canceled tasks"
    return "failed" if job.failed else "was canceled"


def _typed(work: Work) -> str:
    return str(work[0]) if work[1] is None else f"{work[0]}.{work[1]}"


def _called(work: Work) -> str:
    return f"{'job' if work[1] is None else 'task'} {_typed(work)}"
