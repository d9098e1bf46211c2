"""A limit on how many runs a job or a worker has at once, for as long as something is wrong."""

from dataclasses import dataclass, field


@dataclass
class Throttle:
    reason: str  # a sentence
    since: float
    most: int = 0
    next_raise: float = 0.0
    raises: int = 0  # since the last trouble
    is_gradual: bool = False  # the trouble hit tasks that had started, so trying again has a price
    has_run: bool = False  # a run has ended without a shortage since the last raise
    full_folder: str | None = None
    troubled: set[int] = field(default_factory=set)  # the workers that lacked its job's files
