"""What a class may take of a worker with pools, once some is kept for other waiting tasks.

A group's one reservation would protect one pool's task, and stop all pools for it. So here the
first task of each `--alloc` that does not fit keeps devices of its own pools from those behind it.
It gathers GPUs, then resources, memory and CPUs, and keeps none of a later sort while it lacks an
earlier one. So a task that waits for a card leaves the cores to the tasks of other cards.
As with a reservation, a task whose `--time` ends soon enough may use what is kept.

All classes stand in one order, in which only the group's reserved task moves up if it is wide.
So no two of them can keep each other waiting.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pilot.model.matching import Pool, Request
from pilot.server.entities.capacity import Capacity, Share
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import Worker

_CLASSES_TRIED = 8  # of each `--alloc`

_Obstacle = Callable[[TaskClass, Worker, float], object]


class Room(NamedTuple):
    free: Capacity
    kept_for: TaskClass | None = None  # if the class would fit but for what this one keeps


def find_room(task_class: TaskClass, worker: Worker, now: float, obstacle: _Obstacle) -> Room:
    """`obstacle` says what keeps a class from starting on a worker, apart from room."""
    request, reserved = task_class.request, _reserved(worker)
    if not worker.free.fits(request):
        return Room(worker.free)
    free, served = worker.free.copy(), set()
    for other in _ahead_of(task_class, worker, now):
        fits = free.fits(other.request)
        if other is not reserved and (fits or other.request.allocs in served):
            continue
        if obstacle(other, worker, now):
            continue
        served.add(other.request.allocs)
        if request.time and now + request.time <= worker.ready_at(other.request, now) < math.inf:
            continue
        if fits:
            free.take(other.request)
        else:
            _gather(free, other.request)
        if not free.fits(request):
            return Room(free, other)
    if not (request.gpus or task_class.is_wide or task_class is reserved):
        for other in _for_gpus(worker, task_class.priority):
            if not obstacle(other, worker, now):
                _keep_for_idle_gpus(free, other)
                if not free.fits(request):
                    return Room(free, other)
    return Room(free)


def _reserved(worker: Worker) -> TaskClass | None:
    reservation = worker.group.reservation
    return reservation.task_class if reservation and worker in reservation.workers else None


def _ahead_of(task_class: TaskClass, worker: Worker, now: float) -> list[TaskClass]:
    """The classes that may keep devices from this one, in order."""
    reservation, reserved = worker.group.reservation, _reserved(worker)

    def position(each: TaskClass) -> tuple[float, int]:
        if each.standing.get(worker.kind) is not Standing.OWN:
            return math.inf, 0
        return -each.priority, 0 if each is reserved and each.is_wide else each.first_job

    # A task for several nodes keeps devices only where it has reserved them all.
    found = [
        other
        for line in worker.kind.own.by_allocs()
        for other in (entry.task_class for entry in line[:_CLASSES_TRIED])
        if other is not reserved
        and other.request.nodes == 1
        and other.headroom > len(other.reserved)
    ]
    if reserved and reservation and not reservation.lets_slip_in(task_class, now):
        found += [reserved] if reserved.waiting else []
    own = position(task_class)
    rivals = (other for other in found if other.first is not task_class.first)
    return sorted((other for other in rivals if position(other) < own), key=position)


def _for_gpus(worker: Worker, priority: int) -> Iterator[TaskClass]:
    for line in worker.kind.for_gpus.by_allocs():
        for other in (entry.task_class for entry in line[:_CLASSES_TRIED]):
            if other.priority >= priority and not other.avoid and other.first is other:
                yield other


def _gather(free: Capacity, request: Request) -> None:
    """Takes out of `free` what there is already for a request that does not fit."""
    assert free.pools
    for pool in free.pools.open_to(request):
        if _gather_in(pool, free, request):
            return


def _gather_in(pool: Pool, free: Capacity, request: Request) -> bool:
    """Returns whether this pool has the GPUs, so that the request need not wait for another."""
    assert free.pools
    gpus_alone = Request(cpus=0, gpus=request.gpus, all_gpus=request.all_gpus)
    if not free.within(pool).fits(gpus_alone):
        for place in free.pools.emptiest_gpus(request, pool, free.gpus):
            free.gpus[place] = 0
        return False
    gpus = free.pools.choose_gpus(request, pool, free.gpus)
    free.adjust(gpus_alone, Share(0, gpus), -1)
    for name, amount in request.resources:
        had, free.resources[name] = free.resources[name], max(free.resources[name] - amount, 0)
        if had < amount:
            return True
    had_mem, free.mem = free.mem, max(free.mem - request.mem, 0)
    if had_mem >= request.mem:
        count = free.pools.offer.cpus_in(pool) if request.all_cpus else request.cpus
        zones = free.pools.choose_cpus(count, pool, gpus, free.zones)
        free.adjust(Request(), Share(sum(zones), (), None, zones), -1)
    return True


def _keep_for_idle_gpus(free: Capacity, task_class: TaskClass) -> None:
    """Takes out of `free` the room for those of the class's tasks that could start now."""
    for _ in range(task_class.headroom):
        if not free.fits(task_class.request):
            return
        free.take(task_class.request)
