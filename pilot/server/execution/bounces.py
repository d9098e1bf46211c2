"""Bounds the runs that go back and forth between the server and a worker without starting.

A run *bounces* if it comes back unstarted although nobody asked for it and its worker is staying.
Once may be a lost message. A worker that keeps doing it is set aside for ever longer, so that
other workers get the tasks, and a task that keeps coming back fails.
"""

from pilot.model.units import counted, format_duration
from pilot.protocol import messages as m
from pilot.server.entities.job import Task
from pilot.server.entities.run import Run
from pilot.server.entities.worker import Worker
from pilot.server.execution.worker_registry import WorkerRegistry

MOST_BOUNCES = 10  # of one task, in a row

_HARMLESS_ROUNDS = 2
_LONGEST_PAUSE = 3600.0
_LONGEST_DOUBT = 60.0


def bounced_from(run: Run) -> Worker | None:
    """For a run that was returned: the worker that should have started it, if there is one."""
    if run.started is None or run.is_revoked:
        return None
    for slot in run.slots:
        worker, report = slot.worker, run.reports.get(slot.worker.id)
        if report is None or report.reason == m.RETURNED:
            return None if worker.is_gone or worker.leaving or worker.stop_reason else worker
    return None


def has_run_out_of_time(worker: Worker, run: Run, now: float) -> bool:
    """Whether the worker's walltime explains the return. If so, its deadline is corrected.

    The server's figure is too late by as long as it took to read the worker's `Hello`.
    """
    if worker.deadline is None or not run.request.time_needed:
        return False
    doubt = min((worker.deadline - worker.joined) / 10, _LONGEST_DOUBT)
    if worker.has_time(run.request, now + doubt):
        return False
    worker.deadline = min(worker.deadline, now + run.request.time_needed)
    return True


def note_bounce(registry: WorkerRegistry, worker: Worker, run: Run, now: float) -> None:
    """Runs that were sent before the worker's last bounce belong to the same round."""
    if run.assigned < worker.last_bounce:
        return
    worker.last_bounce = now
    worker.bounce_rounds += 1
    if worker.bounce_rounds > _HARMLESS_ROUNDS and not worker.set_aside:
        seconds = min(4.0 ** min(worker.bounce_rounds - _HARMLESS_ROUNDS - 1, 10), _LONGEST_PAUSE)
        reason = (
            f"it handed its tasks back unstarted {worker.bounce_rounds} times in a row; "
            f"it is tried again after {format_duration(seconds)}"
        )
        registry.set_aside(worker, reason, now, until=now + seconds)


def described(task: Task) -> str:
    return f"was handed back unstarted {counted(task.bounces, 'time')} in a row"
