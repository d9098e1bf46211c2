import os

import pytest

from tests.cluster.lab import Lab, why_unavailable
from tests.support import Pq


@pytest.fixture
def lab():
    """A fresh cluster for each test, which may do to it what it likes."""
    if reason := why_unavailable():
        message = (
            f"no Slurm cluster: {reason}. As root on Debian 12, run "
            "`tests/cluster/slurm-lab install`, then `make test`."
        )
        (pytest.fail if os.environ.get("PQ_TEST_REQUIRE_CLUSTER") else pytest.skip)(message)
    cluster = Lab(f"pq-lab-{os.getpid()}")
    try:
        cluster("up")
        yield cluster
    finally:
        cluster("down")


@pytest.fixture
def pq(lab, tmp_path):
    """pq on the lab's login host. Taking the lab down ends all that runs in it."""
    driver = Pq(tmp_path, lab)
    yield driver
    lab("down")
    driver.end_children()
