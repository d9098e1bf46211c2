"""These run under `make test-engines`. Engines run in processes of their own, on the wheel."""

import pytest

from tests.cluster.conftest import lab  # noqa: F401
from tests.support import Pq

# The queues of examples/queues/slurm.yaml, but on the lab's two CPUs, and quick to let go.
QUEUES = """\
defaults: {backend: slurm, partition: cpu, cpus: 2, walltime: 20m, idle_timeout: 10s}
queues:
  cpu: {nodes: 1}
  mpi: {nodes: 2}
  gpu: {partition: gpu, nodes: 2, gpus: 4}
server: {poll_interval: 1s}
"""


@pytest.fixture
def cluster(lab, tmp_path):  # noqa: F811
    """pq on the login host of a Slurm cluster. No server runs until an engine needs one."""
    driver = Pq(tmp_path, lab)
    # The engines are installed without bytecode, which the lab's user cannot add to them.
    driver.env["PYTHONPYCACHEPREFIX"] = str(lab.home / "bytecode")
    driver.write_queues(QUEUES)
    yield driver
    lab("down")
    driver.end_children()
