"""Why a task does not start on a worker that has pools."""

from pilot.model.units import counted, from_parts
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Worker
from pilot.server.queueing.eligibility import room_for


def hindrance_in_pools(task_class: TaskClass, worker: Worker, now: float) -> str | None:
    """None unless the cause lies in the task's pools."""
    if other := room_for(task_class, worker, now).kept_for:
        return f"what it could use there is kept for job {other.first_job}"
    assert worker.free.pools
    devices, found = task_class.request._replace(mem=0, resources=()), []
    for pool in worker.free.pools.open_to(devices):
        part = worker.free.within(pool)
        if not pool.name or part.fits(devices):
            return None
        cpus = f"{part.cpus} of {counted(part.total_cpus, 'CPU')}"
        gpus = f" and {from_parts(sum(part.gpus))} of {counted(len(part.gpus), 'GPU')}"
        found.append(f"pool {pool.name} has {cpus}{gpus if part.gpus else ''} free")
    return f"busy: {'; '.join(found)}"
