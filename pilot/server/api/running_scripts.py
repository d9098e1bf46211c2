"""What `scancel --signal` and `scontrol requeue` do to running tasks. Nothing of it is stored."""

from collections.abc import Sequence
from signal import NSIG

from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import RUNNING
from pilot.model.script import TO_SHELL
from pilot.protocol import features
from pilot.protocol import messages as m
from pilot.protocol.rpc import Attempt
from pilot.server.entities.run import Run
from pilot.server.state import State


def signal(state: State, attempts: Sequence[Attempt], number: int, to: str) -> int:
    if not 0 < number < NSIG:
        raise Refused(f"{number} is not a signal.")
    runs = _runs(state, attempts)
    for run in runs:
        for slot in run.slots[:1] if to == TO_SHELL else run.slots:
            state.registry.send(slot.worker, m.Signal(run.id, number, to))
    return len(runs)


def requeue(state: State, attempts: Sequence[Attempt]) -> int:
    runs = _runs(state, attempts)
    for run in runs:
        state.registry.send(run.slots[0].worker, m.Requeue(run.id))
    return len(runs)


def _runs(state: State, attempts: Sequence[Attempt]) -> list[Run]:
    """Those that still run. It refuses them all if a message could not reach one of them."""
    runs = []
    for job_id, task_id, attempt in attempts:
        job = state.lookup.unended.get(job_id)
        task = job and job.tasks.get(task_id)
        if task and task.state == RUNNING and task.run and task.run.attempt == attempt:
            runs.append(task.run)
    for worker in (slot.worker for run in runs for slot in run.slots):
        if features.SIGNALS not in worker.features:
            raise Refused(f"The worker on {worker.profile.host} is too old for this.")
        if worker.peer is None:
            raise ServerUnavailable(f"The worker on {worker.profile.host} is away. Try again.")
    return runs
