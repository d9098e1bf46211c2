"""How an attempt went or goes, as `pq tasks` and `pq show` have it."""

from pilot.protocol.messages import Measured
from pilot.protocol.views import OutcomeView, UseView
from pilot.server.store.records import Outcome

_UNMEASURED = Measured()


def outcome_view(outcome: Outcome, use: UseView | None = None) -> OutcomeView:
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
