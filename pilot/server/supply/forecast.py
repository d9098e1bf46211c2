"""The tasks that cannot run yet, but will need an allocation soon. `buy_ahead` buys for these."""

import math
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import NamedTuple

from pilot.server.entities.capacity import Capacity
from pilot.server.entities.job import Job
from pilot.server.entities.run import Slot
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Group
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.eligibility import can_serve
from pilot.server.supply.packing import Nodes, pack

_SAMPLED = 256  # slots of a class, or tasks of a job
_MOST_DEPENDENTS = 1000


class Need(NamedTuple):
    task_class: TaskClass
    tasks: float
    when: float
    may_take_all: bool = False  # nothing tells its length, except that it is long


class _End(NamedTuple):
    when: float
    job: int
    is_guess: bool  # it is only the end of an allocation
    groups: tuple[Group, ...]  # where its last tasks run


def forecast(backlog: Backlog, lifecycle: Lifecycle, until: float, now: float) -> list[Need]:
    """The earliest first."""
    needs: list[Need] = []
    jobs: dict[Job, None] = {}
    for task_class in list(backlog.classes.values()):
        sample = list(islice(task_class.slots, _SAMPLED))
        for slot in sample:
            jobs[slot.runs[0].task.job] = None
            if (need := _successor(slot, now)) and need.when <= until:
                needs.append(need._replace(tasks=len(task_class.slots) / len(sample)))
    ends = [end for job in jobs if lifecycle.dependents(job.id) and (end := _end_of(job, now))]
    needs += _dependents(ends, backlog, lifecycle, until)
    return sorted(needs, key=lambda need: need.when)


def _successor(slot: Slot, now: float) -> Need | None:
    """What will be left of the slot's work when its allocation has no more time for that."""
    run, worker = slot.runs[0], slot.worker
    job, request, deadline = run.task.job, run.request, worker.deadline
    if deadline is None or run.is_void:
        return None
    if job.template.value.signal is not None:
        return Need(slot.task_class, 1, max(_last_checkpoint(slot, deadline, now), now))
    if _will_restart(slot, now):
        return Need(slot.task_class, 1, max(deadline, now), may_take_all=True)
    line, end = job.task_class, slot.expected_end(now)
    if line and line.headroom <= 0 and end and (length := line.expected_length):
        # Its waiting tasks are held by --max-parallel, and so are no demand yet.
        last_start = deadline - max(request.time_needed, length)
        rounds = max((last_start - end) // length + 1, 0)
        if rounds * job.active < line.waiting:
            return Need(line, 1, end + rounds * length)
    return None


def _last_checkpoint(slot: Slot, deadline: float, now: float) -> float:
    run = slot.runs[0]
    request, started = run.request, run.started or now
    latest, attempt = deadline - request.signal_lead, (request.time or 0.0) - request.signal_lead
    if attempt <= 0:
        return latest
    attempts = max((deadline - request.time_needed - started) // attempt, 0) + 1
    return min(started + attempts * attempt, latest)


def _will_restart(slot: Slot, now: float) -> bool:
    """True if the walltime may cut its task short, which would then run again."""
    run, deadline = slot.runs[0], slot.worker.deadline
    if deadline is None or (slot.expected_end(now) or math.inf) <= deadline:
        return False
    has_restarts = run.task.restarts < run.task.job.template.value.max_restarts
    return has_restarts and not slot.has_it_all(deadline - (run.started or now))


def _end_of(job: Job, now: float) -> _End | None:
    """None while tasks of it have yet to start, or may have to start again."""
    if job.waiting or job.template.value.signal is not None:
        return None
    latest = islice(reversed(job.tasks.values()), _SAMPLED)
    slots = [task.run.slots[0] for task in latest if task.run]
    if not slots or any(_will_restart(slot, now) for slot in slots):
        return None
    known = [slot.expected_end(now) for slot in slots]
    limits = [slot.worker.deadline or math.inf for slot in slots]
    when = max(min(end or math.inf, limit) for end, limit in zip(known, limits, strict=True))
    groups = tuple(dict.fromkeys(slot.worker.group for slot in slots))
    return _End(max(when, now), job.id, None in known, groups)


def _dependents(
    ends: list[_End], backlog: Backlog, lifecycle: Lifecycle, until: float
) -> Iterator[Need]:
    """Follows each chain for as long as its steps fit the allocations that it is in."""
    heapify(ends)
    blockers: dict[Job, int] = {}
    while ends and ends[0].when <= until and len(blockers) < _MOST_DEPENDENTS:
        end = heappop(ends)
        room: dict[Group, Nodes] = {}
        for job, _ in islice(lifecycle.dependents(end.job), _MOST_DEPENDENTS):
            blockers[job] = blockers.get(job, job.blockers) - 1
            if blockers[job] or job.ended is not None:
                continue
            task_class = backlog.class_of(job)
            length = task_class.expected_length
            tasks = min(job.waiting, job.template.value.max_parallel or job.waiting)
            for group in end.groups:
                tasks -= _fit(task_class, tasks, group, end.when, room)
            if tasks and not any(kind.traits.route is None for kind in task_class.standing):
                yield Need(task_class, tasks, end.when, end.is_guess and length is None)
            elif length is not None and job.waiting <= (
                job.template.value.max_parallel or math.inf
            ):
                heappush(ends, end._replace(when=end.when + length, job=job.id))


def _fit(
    task_class: TaskClass, tasks: int, group: Group, when: float, room: dict[Group, Nodes]
) -> int:
    """How many of these tasks the group will take, once it is empty."""
    worker = next(iter(group.workers.values()), None)
    if worker is None or not can_serve(task_class, worker, when):
        return 0
    soon = group.allocation.queue.idle_timeout if group.allocation else math.inf
    length, standing = task_class.expected_length, task_class.standing.get(worker.kind)
    if not (standing is Standing.OWN or (standing is Standing.SMALLER and (length or 0) <= soon)):
        return 0
    if group not in room:
        room[group] = [(Capacity(worker.kind.traits.offer), len(group.workers))]
    at_once = pack(room[group], task_class.request, tasks, tasks)
    return min(tasks, at_once * max(int(min(soon / length, tasks)), 1)) if length else at_once
