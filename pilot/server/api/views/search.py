"""The few jobs or tasks that `pq top` has on its screen, out of any number.

A call does a bounded amount of work, and says where the next one goes on. So a long search never
owns the server, and ends when its client loses interest.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING
from pilot.model.search import Search
from pilot.protocol.views import FoundTask, FoundTasks, JobPage, JobView, UseView
from pilot.server.api.views import jobs
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.state import State
from pilot.server.store.records import Outcome

_MOST_ROWS = 500
_MOST_EXAMINED = 2000
_BLOCK = 250  # tasks that are looked up together
_EMPTY_BLOCK_COST = 2  # in examined tasks
_LONGEST_ENTRY = 1000  # no screen shows more


def find_jobs(
    state: State, text: str, start: int, most: int, backward: bool, now: float
) -> JobPage:
    search, most = Search(text), _within_limit(most)
    count = _MOST_EXAMINED if text.strip() else most + 1
    start = min(max(start, 0), state.lookup.last_job + 1)
    records = state.reader.job_records(start, count, backward)
    rows: list[JobView] = []
    for examined, (number, ended_as, record) in enumerate(records, 1):
        if len(rows) == most or examined == count:
            return {"rows": rows, "cursor": number}
        job = state.lookup.unended.get(number)
        word = job.state if job else ended_as or ""
        is_taken = search.takes_job(number, word, record.name, record.campaign, record.command)
        if is_taken and (job := job or state.lookup.find(number)):
            view = jobs.job_view(state, job, now)
            rows.append({**view, "command": ()})  # it may be long, and no row shows it
    return {"rows": rows, "cursor": None}


def reserved(state: State, numbers: Sequence[int]) -> list[UseView | None]:
    unended = map(state.lookup.unended.get, numbers)
    return [_reserved(job.tasks.values()) if job and job.running else None for job in unended]


def _reserved(tasks: Iterable[Task]) -> UseView | None:
    runs = [task.run for task in tasks if task.run and task.state == RUNNING]
    if not runs:
        return None
    has_limits = all(run.request.mem for run in runs)
    return {
        "cpus": sum(run.cpus for run in runs),
        "mem": sum(run.request.mem * len(run.slots) for run in runs) if has_limits else None,
        "gpu": sum(run.gpus for run in runs),
        "gpu_mem": None,
    }


def find_running(
    state: State, worker: int | None, text: str, start: tuple[int, int], most: int, backward: bool
) -> FoundTasks:
    """Among the tasks that run, on any worker or on one."""
    search, most = Search(text), _within_limit(most)
    running = {(run.task.job.id, run.task.id): run.task for run in _runs(state, worker)}
    keys = sorted(running)
    keys = keys[: bisect_right(keys, start)][::-1] if backward else keys[bisect_left(keys, start) :]
    rows: list[FoundTask] = []
    for examined, key in enumerate(keys):
        if len(rows) == most or examined == _MOST_EXAMINED:
            return {"rows": rows, "cursor": key}
        task = running[key]
        if row := _row(state, task.job, task.position, jobs.so_far(task), search):
            rows.append(row)
    return {"rows": rows, "cursor": None}


def _runs(state: State, worker: int | None) -> Iterator[Run]:
    for each in state.registry.workers.values():
        if worker in (None, each.id):
            runs = (slot.runs[0] for slot in each.slots.values() if slot.runs)
            yield from (run for run in runs if run.task.run is run and run.task.state == RUNNING)


def find_tasks(
    state: State, job: Job, text: str, start: int, most: int, backward: bool
) -> FoundTasks:
    search, most = Search(text), _within_limit(most)
    counts = (job.waiting, job.running, job.finished, job.failed, job.canceled)
    by_state = zip((WAITING, RUNNING, FINISHED, FAILED, CANCELED), counts, strict=True)
    search.states &= {word for word, count in by_state if count}
    everything = _possible(job, search.states)
    if backward:
        positions = everything[: bisect_right(everything, start, key=job.id_at)][::-1]
    else:
        positions = everything[bisect_left(everything, start, key=job.id_at) :]
    in_flight = sorted(job.tasks)
    rows: list[FoundTask] = []
    spent = 0
    for first in range(0, len(positions), _BLOCK):
        block = positions[first : first + _BLOCK]
        if spent >= _MOST_EXAMINED:
            return {"rows": rows, "cursor": (job.id, job.id_at(block[0]))}
        spent += _EMPTY_BLOCK_COST
        for position, outcome in _candidates(state, job, block, search.states, in_flight):
            if len(rows) == most:
                return {"rows": rows, "cursor": (job.id, job.id_at(position))}
            spent += 1
            if row := _row(state, job, position, outcome, search):
                rows.append(row)
    return {"rows": rows, "cursor": None}


def _possible(job: Job, states: frozenset[str]) -> range:
    """The positions outside of which no task is in these states."""
    if states <= {RUNNING}:
        found = [task.position for task in job.tasks.values() if task.state in states]
        return range(min(found, default=0), max(found, default=-1) + 1)
    return range(job.count if job.skipped or jobs.untouched(job).state in states else job.cursor)


def _candidates(
    state: State, job: Job, block: range, states: frozenset[str], in_flight: Sequence[int]
) -> Iterator[tuple[int, Outcome]]:
    """The positions and outcomes of the block's tasks, less some that cannot be in these states."""
    low, high = sorted((block[0], block[-1]))
    first, last, rest = job.id_at(low), job.id_at(high), jobs.untouched(job)
    has_finished = FINISHED in states and (low < job.cursor or job.skipped)
    has_rest = rest.state in states and (high >= job.cursor or job.unready or job.retried)
    if has_finished or has_rest:
        stored = jobs.stored_outcomes(state, job, first, last)
        chosen = [(position, job.id_at(position)) for position in block]
    else:
        stored = state.reader.ended_badly(job.id, job.round, first, last, states)
        ids = {*stored, *in_flight[bisect_left(in_flight, first) : bisect_right(in_flight, last)]}
        chosen = [(job.position_of(n) or 0, n) for n in sorted(ids, reverse=block.step < 0)]
    for position, task in chosen:
        live = job.tasks.get(task)
        yield position, jobs.so_far(live) if live else stored.get(task, rest)


def _row(
    state: State, job: Job, position: int, outcome: Outcome, search: Search
) -> FoundTask | None:
    if outcome.state not in search.states:
        return None
    task, name, entry = job.id_at(position), job.record.name, jobs.text_entry(state, job, position)
    fields = (name, entry, outcome.alloc, outcome.reason, outcome.message, *outcome.nodes)
    if not search.takes_task(job.id, task, outcome.state, *fields):
        return None
    live = job.tasks.get(task)
    return {
        **jobs.task_view(job, task, outcome, entry and entry[-_LONGEST_ENTRY:]),
        "name": name,
        "reserved": _reserved([live]) if live else None,
    }


def _within_limit(most: int) -> int:
    return min(max(most, 1), _MOST_ROWS)
