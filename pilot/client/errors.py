"""The errors that only Python callers meet."""

from pilot.model.errors import PilotError


class TimedOut(PilotError, TimeoutError):
    """A wait's `timeout` ran out. The jobs go on."""


class CallFailed(PilotError):
    """A function call ended without a value or an exception that could be brought back.

    `reason` is that of its task: `exit`, `launch`, `timeout`, `memory`, `walltime`,
    `worker_lost` or `dependency`.
    """

    def __init__(self, message: str, reason: str = "exit") -> None:
        super().__init__(message)
        self.reason = reason
