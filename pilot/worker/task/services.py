"""What a worker's runs have in common."""

from dataclasses import dataclass, field

from pilot.worker.environment.variables import Environments
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.peers import Peers
from pilot.worker.node.cores import FreeCores
from pilot.worker.process.limits import TaskLimits
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.task.interfaces import Progress
from pilot.worker.task.output_files import Outputs
from pilot.worker.task.shortages import ProcessLimit, StepLimit
from pilot.worker.task.visits import Visits


@dataclass(slots=True)
class Services:
    """The real `interfaces.Host`, and what `RunResources` needs beyond that."""

    loop: EventLoop
    supervisor: Supervisor
    cores: FreeCores
    environments: Environments
    outputs: Outputs
    peers: Peers
    limits: TaskLimits
    has_folders: bool  # whether the jobs' folders can be expected to exist here
    grace: float  # for a task without its own
    ends_at: float | None  # the worker's deadline, in seconds since the epoch
    cache_bytes: int = 0  # of values that it may keep in its scratch folder
    worker_timeout: float = 120.0
    visits: Visits = field(default_factory=Visits)
    progress: Progress = field(init=False)  # the runtime sets it
    process_limit: ProcessLimit = field(init=False)
    step_limit: StepLimit = field(init=False)

    def __post_init__(self) -> None:
        self.process_limit = ProcessLimit(self.loop)
        self.step_limit = StepLimit(self.loop, self.supervisor, self.environments.node)

    @property
    def name(self) -> str:
        return self.environments.node.host
