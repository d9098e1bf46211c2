"""What a worker's runs have in common."""

from dataclasses import dataclass

from pilot.worker.environment.variables import Environments
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.peers import Peers
from pilot.worker.node.cores import FreeCores
from pilot.worker.process.limits import TaskLimits
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.task.output_files import Outputs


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
    worker_timeout: float = 120.0

    @property
    def name(self) -> str:
        return self.environments.node.host
