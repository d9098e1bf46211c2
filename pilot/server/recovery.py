"""Fills a new state from the store. It reads only what is alive, and writes nothing."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from autoalloc.allocation import Allocation
from autoalloc.allocator import KEPT_FILES
from pilot.model.config import Config
from pilot.server.entities.job import Task
from pilot.server.entities.worker import Group, Kind, Worker, traits_of
from pilot.server.jobs.faults import Faults, is_bug
from pilot.server.jobs.lifecycle import RECENT_JOBS
from pilot.server.jobs.slices import SLICE, Slicer
from pilot.server.state import State
from pilot.server.store.records import RunRecord, WorkerRecord
from pilot.server.store.writer import StoreWriter

_MOST_PAST_ALLOCATIONS = 2000


def restored_state(
    writer: StoreWriter,
    faults: Faults,
    config: Config,
    epoch: int,
    last_run: int,
    now: float,
    report: Callable[[Exception], object],
    slicer: Slicer | None = None,
) -> State:
    """A job that triggers a bug on the way is set aside, and the bug goes to `report`."""
    while True:
        try:
            state = State(writer, faults, epoch, last_run, slicer or Slicer(SLICE, now))
            _Recovery(state, now).run()
            state.configure(config, now)
            return state
        except Exception as error:
            if not (is_bug(error) and faults.blame_step(error, None)):
                raise
            report(error)
            writer.roll_back()


class _Recovery:
    def __init__(self, state: State, now: float) -> None:
        self._state, self._now = state, now
        self._allocations: dict[str, Allocation | None] = {}
        self._in_doubt: list[Task] = []

    def run(self) -> None:
        state, reader = self._state, self._state.reader
        self._restore_supply()
        for worker_id, record in reader.workers(live=True):
            worker = state.registry.add(worker_id, record, self._allocation_of(record))
            worker.heard = self._now
        jobs = [state.lookup.load(stored) for stored in reader.unended_jobs()]
        state.lookup.unended.update((job.id, job) for job in jobs)
        for run, task in sorted(self._restore_tasks(), key=lambda each: each[0].id):
            state.dispatcher.resume(task, run, partial(self._worker_of, run))
        for unended in jobs:
            state.lifecycle.open(unended)
            if unended.lease:
                state.calls.restore(unended)
        for task in self._in_doubt:
            state.health.restore(task, state.backlog.class_of(task.job), self._now)
        latest = reversed(reader.latest_ended_jobs(RECENT_JOBS))
        loadable = (stored for stored in latest if stored.id not in state.faults.set_aside)
        state.lifecycle.recent.extend(map(state.lookup.load, loadable))

    def _restore_supply(self) -> None:
        state = self._state
        state.supply.accounts.update((each.name, each) for each in state.reader.accounts())
        seen: Counter[tuple[str, str]] = Counter()
        with_files = []
        for ended in reversed(state.reader.allocations(False, _MOST_PAST_ALLOCATIONS)):
            seen[ended.queue.name, ended.state] += 1
            if seen[ended.queue.name, ended.state] <= KEPT_FILES[ended.state]:
                with_files.append(ended)
        for allocation in (*reversed(with_files), *state.reader.allocations(True)):
            state.allocator.adopt(allocation, self._now)
            self._allocations[allocation.order.token] = allocation
        state.buyer.note_restored()

    def _allocation_of(self, record: WorkerRecord) -> Allocation | None:
        token = record.profile.allocation
        if token and token not in self._allocations:
            self._allocations[token] = self._state.reader.allocation_with(token)
        return self._allocations[token] if token else None

    def _restore_tasks(self) -> list[tuple[RunRecord, Task]]:
        running = []
        for job_id, task_id, record in self._state.reader.tasks():
            job = self._state.lookup.unended[job_id]
            position = job.position_of(task_id)
            assert position is not None
            task = job.tasks[task_id] = Task(job, task_id, position)
            task.restore(record)
            self._state.verdicts.restore(task)
            if record.doubt:
                self._in_doubt.append(task)
            if record.lost_run:
                self._state.dispatcher.lost[record.lost_run.run.id] = task
            if record.run and self._is_restorable(record.run, job_id):
                running.append((record.run, task))
        return running

    def _is_restorable(self, record: RunRecord, job: int) -> bool:
        """If not, the task waits again, and workers that hold the run are told to kill it.

        A run that an earlier server dropped for a bug may have outlived its workers.
        """
        unreported = {slot.worker for slot in record.slots} - {r.worker for r in record.reports}
        is_held = unreported <= self._state.registry.workers.keys()
        return is_held and not self._state.faults.drops_runs(job)

    def _worker_of(self, run: RunRecord, worker_id: int) -> Worker:
        """One that was lost during the run and has come back has given its slot to others."""
        was_lost = any(each.worker == worker_id and each.ended.is_made_up for each in run.reports)
        live = None if was_lost else self._state.registry.workers.get(worker_id)
        return live or self._gone_worker(worker_id)

    def _gone_worker(self, worker_id: int) -> Worker:
        """A stand-in for a worker that is gone, while the other nodes of its run still report."""
        record = self._state.reader.worker(worker_id)
        allocation = self._allocation_of(record)
        group = self._state.registry.groups.get(allocation) if allocation else None
        kind = Kind(traits_of(record.profile, allocation))
        worker = Worker(worker_id, record, kind, group or Group("", allocation))
        worker.is_gone = True
        return worker
