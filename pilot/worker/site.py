"""What a worker's runs have in common."""

from dataclasses import dataclass

from pilot.worker.cores import CorePool
from pilot.worker.environment import Environments
from pilot.worker.family import Supervisor
from pilot.worker.loop import Loop
from pilot.worker.outputs import Outputs
from pilot.worker.peers import Peers


@dataclass(slots=True)
class Site:
    loop: Loop
    supervisor: Supervisor
    cores: CorePool
    environments: Environments
    outputs: Outputs
    peers: Peers
    has_folders: bool  # whether the jobs' folders can be expected to exist here
    worker_timeout: float = 120.0
