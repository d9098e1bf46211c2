"""What must be true of the server's state between turns. The simulator checks it after each."""

from collections import Counter
from collections.abc import Iterable

from pilot.model.job import FINISHED, RUNNING, WAITING
from pilot.server.entities.capacity import Capacity
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.task_states import ASSIGNED
from pilot.server.entities.worker import Group, Kind, Worker
from pilot.server.jobs.task_parents import all_tasks
from pilot.server.state import State
from pilot.server.store.writer import READY


def validate(state: State) -> None:
    """Recomputes every count, index and back reference, and raises `AssertionError` if one is off.

    It walks all of the state, so a real server never calls it.
    """
    workers, jobs = state.registry.workers.values(), state.lookup.unended.values()
    runs = {run: None for worker in workers for slot in worker.slots.values() for run in slot.runs}
    waiting: Counter[TaskClass] = Counter()
    active = Counter(run.task.job for run in runs)
    parallel = Counter(run.task.job.shared_runs or run.task.job for run in runs)
    for job in jobs:
        _check_job(state, job, waiting)
        assert job.active == active[job], f"job {job.id} miscounts its runs"
        assert job.parallel == parallel[job.shared_runs or job], "an executor miscounts its runs"
    assert state.lifecycle.totals.running_tasks == sum(job.running for job in jobs)
    assert state.lifecycle.totals.running_jobs == sum(bool(job.running) for job in jobs)
    assert state.lifecycle.totals.tasks()[WAITING] == sum(job.waiting for job in jobs)
    for task_class in state.backlog.classes.values():
        _check_class(task_class, waiting.pop(task_class, 0))
        for way in task_class.others:
            _check_class(way, task_class.waiting)
    _check_limits(state, runs)
    assert not waiting, "tasks wait in a class that the backlog has dropped"
    for ending in state.lifecycle.ending_runs.runs.values():
        assert state.registry.workers.keys() >= {*ending.workers}, "a run is ending nowhere"
    for run in runs:
        _check_run(run)
    for worker in workers:
        _check_worker(state, worker)
    for kind in state.registry.kinds.values():
        _check_kind(kind)
    for group in state.registry.groups.values():
        _check_group(group)


def _check_job(state: State, job: Job, waiting: Counter[TaskClass]) -> None:
    name = f"job {job.id}"
    has_work = job.tasks or job.waiting_rest
    assert job.ended is None and (has_work or job.is_open), f"{name} should have ended"
    ended = job.finished + job.failed + job.canceled
    assert job.waiting_rest + len(job.tasks) + ended == job.count, (
        f"{name} has lost count of its tasks"
    )
    assert job.running == sum(task.state == RUNNING for task in job.tasks.values())
    parents = {*job.record.after, *job.record.after_any}
    has_parents = parents & state.lookup.unended.keys() or any(
        state.lifecycle.is_releasing(n) or n in state.lifecycle.ending_runs for n in parents
    )
    assert not job.blockers or has_parents or state.lifecycle.is_opening, (
        f"{name} waits for nothing"
    )
    assert job.retried == len(state.reader.retried(job.id, job.round, 0)), f"{name} lost a retry"
    assert bool(job.retried) == bool(job.retried_tasks)
    assert state.lookup.templates.is_stored(job.template), f"{name} has lost its template"
    if job.has_task_parents and not (state.task_parents.is_busy or state.lifecycle.put_off):
        _check_task_parents(state, job)
    if job.lease and not state.call_parents.is_busy:
        _check_call_parents(state, job)
    is_queued = not job.is_held and job.id not in state.faults.set_aside
    assert (job.task_class is not None) == bool(is_queued and job.fresh), f"{name} is misqueued"
    if job.task_class:
        waiting[job.task_class] += job.fresh
    for task in job.tasks.values():
        _check_task(task, is_queued and not state.lifecycle.is_held(task))
        if task.task_class:
            waiting[task.task_class] += 1


def _check_task_parents(state: State, job: Job) -> None:
    """Once all is passed on, a task is unready exactly while a parent of its has yet to end."""
    name = f"job {job.id}"
    for parent, awaited, _ in job.awaited:
        is_ending = awaited in state.lifecycle.ending_runs.tasks_of(parent)
        is_live = state.lookup.task_states(parent, [awaited]).get(awaited) == WAITING
        assert is_live or is_ending, f"{name} waits for a task that has ended"
    without_rows = 0
    for ids in all_tasks(job) if job.record.after_each else ():
        rows = state.reader.task_states(job.id, ids)
        for task_id, verdict in state.task_parents.verdicts(job, ids).items():
            task = job.tasks.get(task_id)
            without_rows += not task and task_id not in rows
            if task.is_unready if task else task_id not in rows and not job.rest_canceled:
                assert verdict == WAITING, f"task {job.id}.{task_id} waits for nothing"
            elif task or rows.get(task_id, ("", 0))[1] == READY:
                assert verdict == FINISHED, f"task {job.id}.{task_id} is ahead of its parents"
    assert job.unready == without_rows, f"{name} miscounts its unready tasks"


def _check_call_parents(state: State, job: Job) -> None:
    for task in job.tasks.values():
        results = [state.lookup.call_result(*each) for each in state.call_parents.of(job, task.id)]
        name = f"call {job.id}.{task.id}"
        assert all(each.state == FINISHED for each in results if each), f"{name} is doomed"
        assert task.unfinished_parents == results.count(None), f"{name} miscounts its parents"
        assert task.is_unready == (None in results), f"{name} is ahead of its parents, or behind"


def _check_limits(state: State, runs: Iterable[Run]) -> None:
    used: Counter[str] = Counter()
    for request in state.lifecycle.inherited_counters.values():
        used.update(dict(request.counters))
    on_hosts: dict[object, Counter[str]] = {}
    for run in (run for run in runs if run.slots[0].runs[0] is run):
        used.update(dict((*run.request.counters, *run.request.resources)))
        if run.task.job.template.value.max_per_node:
            hosts = {slot.worker.node for slot in run.slots}
            on_hosts.setdefault(run.task.job.shared_runs or run.task.job, Counter()).update(hosts)
    assert +used == +state.backlog.counters.used, "a counter is off"
    for job in state.lookup.unended.values():
        counted = on_hosts.get(job.shared_runs or job, Counter())
        assert (job.on_hosts or {}) == counted, f"job {job.id} miscounts its hosts"


def _check_task(task: Task, is_queued: bool) -> None:
    name, run = f"task {task.job.id}.{task.id}", task.run
    expected = WAITING if run is None else ASSIGNED if run.started is None else RUNNING
    assert task.state == expected, f"{name} is {task.state}, but its run says {expected}"
    assert (task.task_class is not None) == (is_queued and run is None), f"{name} is misqueued"
    if run:
        assert run.task is task and not run.is_void and run.attempt == task.attempt
        assert any(run.id in slot.worker.runs for slot in run.slots), f"no worker has {name}"


def _check_class(task_class: TaskClass, waiting: int) -> None:
    assert task_class.waiting == waiting, "a class miscounts its waiting tasks"
    assert task_class.first_job == min(task_class.waiting_jobs(), default=0)
    assert all(slot.runs and slot.task_class is task_class for slot in task_class.slots)
    assert task_class.chains.keys() == {slot for slot in task_class.slots if len(slot.runs) > 1}
    for kind in task_class.standing if waiting else ():
        assert any(entry.task_class is task_class for entry in (*kind.own, *kind.guests))
    for group in task_class.reserved:
        assert group.reservation and group.reservation.task_class is task_class


def _check_run(run: Run) -> None:
    first = run.slots[0]
    assert run.is_void or run.task.run is run, f"run {run.id} belongs to no task"
    assert len(run.slots) == run.request.nodes and first in first.task_class.slots
    assert run.started is not None or first.runs[0] is not run, f"run {run.id} never started"
    for slot in run.slots:
        assert (run.id in slot.worker.runs) != (slot.worker.id in run.reports)


def _check_worker(state: State, worker: Worker) -> None:
    assert not worker.is_gone and state.registry.by_uid[worker.profile.uid] is worker
    assert worker.kind.workers[worker.id] is worker and worker.group.workers[worker.id] is worker
    assert worker.is_usable == (worker.state == "running" and not worker.strays)
    assert worker.is_open == (worker.is_usable and worker.free.cpus > 0)
    free = Capacity(worker.kind.traits.offer)
    for slot in worker.slots.values():
        assert slot.runs, f"{worker.label} has an empty slot"
        free.adjust(slot.task_class.request, slot.share, -1)
    for part in Capacity.__slots__:
        assert getattr(free, part) == getattr(worker.free, part), f"{worker.label} miscounts {part}"
    assert min(free.cpus, free.mem, *free.gpus, *free.resources.values()) >= 0, "oversubscribed"


def _check_kind(kind: Kind) -> None:
    assert kind.workers and kind.groups == Counter(each.group for each in kind.workers.values())
    assert kind.open == sorted(each.id for each in kind.workers.values() if each.is_open)
    for lane in kind.own, kind.wide, kind.for_gpus, kind.guests:
        assert lane == sorted(lane)
        assert all(entry.first_job == entry.task_class.first_job != 0 for entry in lane)


def _check_group(group: Group) -> None:
    workers = group.workers.values()
    assert workers and group.kinds == Counter(each.kind for each in workers)
    assert group.open.keys() == {each.id for each in workers if each.is_open}
    # A worker that is gone keeps its slot until the run's other nodes have reported.
    live = {slot for each in workers for slot in each.slots.values()}
    slots = {other for slot in live for other in slot.runs[0].slots if other.worker.group is group}
    assert group.slots == len(slots | live), f"group {group.name} miscounts its slots"
    assert group.own_slots == sum(not slot.is_guest for slot in slots | live)
    assert group.allocation is None or group.allocation.workers == len(workers)
    assert group.reservation is None or group in group.reservation.task_class.reserved
