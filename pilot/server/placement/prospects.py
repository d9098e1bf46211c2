"""Whether anything in a long lane could start on a worker, told from the lane's shapes alone."""

from itertools import islice

from pilot.model.matching import Request
from pilot.server.entities.lane import Lane, LaneEntry
from pilot.server.entities.task_class import ClassKey, TaskClass
from pilot.server.entities.worker import Worker


def has_time_for_any(lane: Lane, worker: Worker, now: float) -> bool:
    return any(worker.has_time(floor, now) for floor in lane.floors())


def has_prospect(lane: Lane, index: int, worker: Worker, now: float, must_start: bool) -> bool:
    """False only if no class from `index` on fits the worker and its walltime.

    With `must_start`, one must also get past the reservation, and find enough other nodes.
    """
    for number, floor in enumerate(lane.floors()):
        if number > index:
            return True  # asking so many shapes costs more than walking on
        fits = worker.free.fits(floor) and worker.has_time(floor, now)
        if fits and (not must_start or _could_start(floor, lane[index], worker, now)):
            return True
    return False


def _could_start(floor: Request, first: LaneEntry, worker: Worker, now: float) -> bool:
    reservation = worker.group.reservation
    if reservation and not reservation.admits(_best_case(floor, first), worker, now):
        return False
    fitting = (other for other in worker.group.open.values() if other.free.fits(floor))
    return floor.nodes == 1 or len(list(islice(fitting, floor.nodes))) == floor.nodes


def _best_case(floor: Request, first: LaneEntry) -> TaskClass:
    """A made-up class that is ahead of `first`, and so of all behind it."""
    best = TaskClass(ClassKey(floor, -first.rank, None, None, False, frozenset()), 0)
    best.first_job = first.first_job - 1
    return best
