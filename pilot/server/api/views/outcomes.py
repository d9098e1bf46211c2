"""How an attempt went or goes, as `pq tasks` and `pq show` have it."""

from pilot.model.job import RUNNING
from pilot.protocol.messages import Measured, Present
from pilot.protocol.views import OutcomeView, UseView
from pilot.server.entities.job import Job, Task
from pilot.server.store.records import Outcome

_UNMEASURED = Measured()
_MOST_SUMMED = 10_000  # tasks, so that a listing stays quick


def use_view(use: Present) -> UseView:
    cpus, mem, gpu, gpu_mem = use
    return {
        "cpus": cpus and round(cpus, 2),
        "mem": mem,
        "gpu": gpu and round(gpu, 2),
        "gpu_mem": gpu_mem,
    }


def use_of_task(task: Task | None) -> UseView | None:
    return use_view(task.run.use()) if task and task.run and task.state == RUNNING else None


def use_of_job(job: Job) -> UseView | None:
    if not job.running:
        return None
    tasks = job.tasks.values() if len(job.tasks) <= _MOST_SUMMED else ()
    return use_view(Present.sum_of_known(task.run.use() for task in tasks if task.run))


def outcome_view(outcome: Outcome, use: UseView | None) -> OutcomeView:
    measured = outcome.measured or _UNMEASURED
    return {
        "state": outcome.state,
        "reason": outcome.reason,
        "exit_code": outcome.exit_code,
        "signal": outcome.signal,
        "attempt": outcome.attempt,
        "alloc": outcome.alloc,
        "batch_id": outcome.batch_id,
        "nodes": outcome.nodes,
        "started": outcome.started,
        "ended": outcome.ended,
        "cpu_time": outcome.cpu_time,
        "peak_mem": outcome.peak_mem,
        "message": outcome.message,
        "cpus": outcome.cpus,
        "gpus": outcome.gpus,
        "gpu_time": measured.gpu_time,
        "peak_gpu_mem": measured.peak_gpu_mem,
        "use": use,
    }
