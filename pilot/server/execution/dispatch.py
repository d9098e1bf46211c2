"""Gives tasks to workers, and frees their slots once every node has reported."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from autoalloc.allocator import Allocator
from pilot.model.job import WAITING
from pilot.model.matching import Request
from pilot.model.script import SERIALS
from pilot.protocol import features, legacy
from pilot.protocol import messages as m
from pilot.server.entities.capacity import Share
from pilot.server.entities.job import SharedTemplate, Task
from pilot.server.entities.run import Run, Slot, queue_name
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.task_states import ASSIGNED
from pilot.server.entities.worker import Worker, count_in
from pilot.server.execution.outcomes import Outcomes, joint_report
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.eligibility import room_for
from pilot.server.store.event_log import EventLog, TaskStarted
from pilot.server.store.records import LostRun, RunRecord

_WORTH_SAVING = 10.0  # seconds; a shorter run's use is stored with the allocation's next change
_MOST_DEFINED = 256  # templates that a worker keeps


class RunDispatcher:
    def __init__(
        self,
        lookup: JobLookup,
        lifecycle: Lifecycle,
        backlog: Backlog,
        registry: WorkerRegistry,
        allocator: Allocator,
        outcomes: Outcomes,
        events: EventLog,
        last_run: int,
    ) -> None:
        self.last_run = last_run
        self.advanced: dict[Slot, None] = {}  # slots that may need more prefetched runs
        self.prefetching: dict[TaskClass, None] = {}
        self.lost: dict[int, Task] = {}  # by their `lost_run`
        self._lookup = lookup
        self._lifecycle = lifecycle
        self._backlog = backlog
        self._registry = registry
        self._allocator = allocator
        self._outcomes = outcomes
        self._events = events

    def start(self, task_class: TaskClass, workers: Sequence[Worker], now: float) -> None:
        """Give the class's next task a new slot on each of these workers."""
        slots = []
        if len(workers) > 1:  # srun puts rank 0 on the first in the batch job's order
            workers = sorted(workers, key=lambda worker: worker.profile.place)
        for worker in workers:
            room = room_for(task_class, worker, now).free if worker.free.pools else None
            share = worker.free.take(task_class.request, room)
            is_guest = task_class.standing[worker.kind] is not Standing.OWN
            slots.append(Slot(self.last_run + 1, worker, task_class, share, is_guest))
        self._open_slots(slots)
        self._begin(self._assign(task_class.take(), tuple(slots), now), now)
        if task_class.may_prefetch:
            self.advanced[slots[0]] = None

    def prefetch(self, slot: Slot, now: float) -> None:
        self._assign(slot.task_class.take(), (slot,), now)

    def resume(self, task: Task, record: RunRecord, worker_with: Callable[[int], Worker]) -> None:
        """Takes on a run that its workers hold already. Those of one slot must come in order."""
        workers = [worker_with(stored.worker) for stored in record.slots]
        known = workers[0].slots.get(record.slots[0].id)
        slots = [known] if known else []
        if not known:
            task_class = self._backlog.class_of(task.job, task, record.request)
            for worker, stored in zip(workers, record.slots, strict=True):
                share = Share.of(stored)
                worker.free.adjust(task_class.request, share, -1)
                slots.append(Slot(stored.id, worker, task_class, share, stored.is_guest))
        run = Run(record.id, task, tuple(slots), record.assigned)
        run.request, run.has_new_time = record.request, record.has_new_time
        run.reports = {report.worker: report.ended for report in record.reports}
        self.last_run = max(self.last_run, run.id)
        self._attach(run)
        for slot in slots if record.counted else ():  # its end will count all of its time
            self._count_use(slot, -record.counted)
        if not known:
            self._open_slots(slots)
            self._lifecycle.start(run, record.assigned)

    def _open_slots(self, slots: Sequence[Slot]) -> None:
        """Registers one run's slots, whose capacity has been reserved already."""
        task_class = slots[0].task_class
        task_class.slots[slots[0]] = None
        if task_class.limited or task_class.request.resources or task_class.counters:
            self._count(slots, 1)
        for slot in slots:
            worker, group = slot.worker, slot.worker.group
            worker.slots[slot.id], worker.idle_since = slot, None
            worker.review_open()
            group.slots += 1
            group.own_slots += not slot.is_guest
            if group.slots == 1 and group.allocation:
                self._allocator.became_busy(group.allocation)
            if group.allocation and not slot.is_guest:
                group.allocation.spare_since = None

    def _count(self, slots: Sequence[Slot], sign: int) -> None:
        """What one run's slots take of the limits that span workers."""
        task_class = slots[0].task_class
        if task_class.request.resources or task_class.counters:
            self._backlog.count_run(task_class.request, sign)
        if (job := task_class.limited) and job.template.value.max_per_node:
            job.on_hosts = Counter() if job.on_hosts is None else job.on_hosts
            for node in {slot.worker.node for slot in slots}:
                count_in(job.on_hosts, node, sign)

    def _attach(self, run: Run) -> None:
        run.task.run = run
        self._lifecycle.move(run.task, ASSIGNED)
        run.task.job.count_active(1)
        for slot in run.slots:
            slot.runs.append(run)
            if slot.worker.id not in run.reports:
                slot.worker.runs[run.id] = run
            if len(slot.runs) == 2:
                slot.task_class.chains[slot] = self.prefetching[slot.task_class] = None

    def send(self, run: Run, rank: int) -> None:
        task, slot = run.task, run.slots[rank]
        job, worker, template = task.job, slot.worker, task.job.template
        if template.id not in worker.defined:
            self._define(worker, template)
        nodes: tuple[m.Node, ...] = ()
        if len(run.slots) > 1:
            nodes = tuple(map(_node, run.slots))
        array = (job.id_at(0), job.id_at(job.count - 1), job.count) if job.is_array else None
        own_request = None if run.request == template.value.request else run.request
        array_step = spans[0][2] if (spans := job.record.array) and len(spans) == 1 else 1
        serial = (job.record.serial + task.position) % SERIALS if template.value.script else 0
        message = m.Run(
            run.id,
            slot.id,
            template.id,
            job.id,
            task.id,
            run.attempt,
            job.record.name,
            job.record.command,
            self._lookup.entry(job, task.position),
            array,
            queue_name(run),
            slot.share.cpus,
            slot.gpu_ids,
            nodes,
            rank,
            task.may_linger,
            own_request,
            array_step,
            serial,
            job.record.serial,
            job.throttle.full_folder if job.throttle else None,
            slot.share.pool,
            slot.share.zones,
        )
        self._registry.send(worker, message)

    def change_time(self, run: Run, request: Request) -> None:
        """Gives the run the time limits of this request."""
        run.request = run.request._replace(time=request.time, more_time=request.more_time)
        run.has_new_time = True
        self._lifecycle.touch(run.task)
        for slot in run.slots:
            self.send_time(run, slot.worker)

    def send_time(self, run: Run, worker: Worker) -> None:
        if run.request.time is not None and run.id in worker.runs:
            self._registry.send(worker, m.ChangeTime(run.id, run.request.time))

    def has_counters_for(self, request: Request) -> bool:
        return all(self._backlog.counters.free(name) >= n for name, n in request.counters)

    def kill_voided(self) -> None:
        """Tells workers to end the runs whose tasks were canceled."""
        for run in self._lifecycle.voided:
            self._send_kills(run)
        self._lifecycle.voided.clear()

    def revoke(self, runs: Iterable[Run]) -> None:
        """Ask for prefetched runs of one worker back. They are reassigned once it has answered."""
        asked = [run for run in runs if not run.is_revoked]
        for run in asked:
            run.is_revoked = True
        if asked:
            self._registry.send(asked[0].slots[0].worker, m.Revoke(tuple(run.id for run in asked)))

    def report(self, worker: Worker, ended: m.Ended, now: float) -> None:
        run = worker.runs.pop(ended.run, None)
        if run is None or run.is_void:
            self._lifecycle.run_is_gone(worker.id, ended.run)
        if run is None:
            if ended.run in worker.strays:
                worker.strays.remove(ended.run)
                self._registry.review(worker)
        elif len(run.slots) == 1:
            self._close(run, ended, now)
        else:
            was_being_killed = run.is_being_killed
            run.reports[worker.id] = ended
            if len(run.reports) == len(run.slots):
                self._close(run, joint_report(run), now)
                return
            if not was_being_killed and run.ends_all((worker.id, ended)):
                self._send_kills(run)
            if not run.is_void:
                self._lifecycle.touch(run.task)

    def _define(self, worker: Worker, template: SharedTemplate) -> None:
        value, environment = template.value, template.value.environment
        sharer = worker.environments.get(environment)
        if sharer is not None:
            value = value._replace(environment=b"")
        if forget := len(worker.defined) >= _MOST_DEFINED:
            worker.defined.clear()
            worker.environments.clear()
        worker.defined.add(template.id)
        if features.SHARED_ENVIRONMENTS in worker.features:
            worker.environments[environment] = template.id
        self._registry.send(worker, m.Define(template.id, value, forget, sharer))

    def _assign(self, task: Task, slots: tuple[Slot, ...], now: float) -> Run:
        self.last_run += 1
        task.attempt += 1
        task.lost_run, task.goes_last = None, False
        run = Run(self.last_run, task, slots, now)
        self._attach(run)
        self._lifecycle.touch(task)
        for rank in range(len(slots) - 1, -1, -1):  # the first node last, as it dials the others
            self.send(run, rank)
        return run

    def _begin(self, run: Run, now: float) -> None:
        self._lifecycle.start(run, now)
        if not run.is_void:
            task, worker = run.task, run.slots[0].worker
            self._events.add(now, TaskStarted(task.job.id, task.id, run.attempt, worker.id))

    def _send_kills(self, run: Run) -> None:
        for slot in run.slots:
            if run.id in slot.worker.runs:
                self._registry.send(slot.worker, m.Kill(run.id))

    def _close(self, run: Run, ended: m.Ended, now: float) -> None:
        first = run.slots[0]
        task_class = first.task_class
        run.task.job.count_active(-1)
        if task_class.limited or run.task.job.template.value.max_parallel:
            self._wake_limited(run)
        if run.started is None and ended.reason != m.RETURNED:
            self._begin(run, now)  # its report has overtaken that of the run before it
        for slot in run.slots:
            slot.runs.remove(run)
            self._count_use(slot, ended.duration)
            if not slot.runs:
                self._close_slot(slot, now)
        if first.runs:
            if len(first.runs) == 1:
                del task_class.chains[first]
            if first.runs[0].started is None and not first.worker.is_gone:
                self._begin(first.runs[0], now)
            self.advanced[first] = None
        else:
            del task_class.slots[first]
            if task_class.limited or task_class.request.resources or task_class.counters:
                self._count(run.slots, -1)
        if not task_class.needs <= first.worker.features and legacy.has_loaded_calls(ended):
            self._registry.add_features(first.worker, task_class.needs & {features.CALLS})
        if run.is_void:
            return
        task, restarts = run.task, run.task.restarts
        if ended.shortage and first.runs:
            self.revoke(islice(first.runs, 1, None))
        self._outcomes.settle(run, ended, now)
        if run.losses == len(run.slots) and task.state == WAITING:
            record = run.record()._replace(reports=(), counted=ended.duration)
            task.lost_run = LostRun(record, restarts)
            self.lost[run.id] = task

    def _count_use(self, slot: Slot, seconds: float) -> None:
        if allocation := slot.worker.group.allocation:
            allocation.usage.node_seconds += seconds * slot.node_share
            allocation.usage.gpu_seconds += seconds * slot.gpus
            if abs(seconds) > _WORTH_SAVING:
                self._allocator.changed[allocation] = None

    def _close_slot(self, slot: Slot, now: float) -> None:
        worker, group = slot.worker, slot.worker.group
        worker.free.adjust(slot.task_class.request, slot.share, 1)
        del worker.slots[slot.id]
        worker.review_open()
        self._registry.freed[worker] = None
        group.slots -= 1
        group.own_slots -= not slot.is_guest
        if (allocation := group.allocation) and not group.own_slots:
            if not (slot.is_guest and slot.task_class.is_smaller_than(worker.kind)):
                allocation.spare_since, group.outlook = now, None
            if not group.slots:
                allocation.idle_since = allocation.spare_since or now

    def _wake_limited(self, run: Run) -> None:
        """A run under --max-parallel has ended, so the job's next task may start anywhere."""
        job = run.task.job
        others = [c for c in job.shared_runs.classes if c.waiting] if job.shared_runs else []
        for task_class in filter(None, (run.slots[0].task_class, job.task_class, *others)):
            self._backlog.woken.update(dict.fromkeys(task_class.ways))


def _node(slot: Slot) -> m.Node:
    worker = slot.worker
    return m.Node(
        worker=worker.id,
        host=worker.profile.host,
        contact=worker.profile.contact,
        cpus=slot.share.cpus,
        gpus=slot.gpu_ids,
    )
