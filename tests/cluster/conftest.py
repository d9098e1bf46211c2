import pytest

from tests.cluster.lab import Lab
from tests.cluster.mounts import disk
from tests.support import Pq

__all__ = ["disk"]


@pytest.fixture
def lab(request, tmp_path):
    """A fresh cluster for each test, which may do to it what it likes."""
    options = {"eight_cpus": bool(request.node.get_closest_marker("eight_cpus"))}
    if marker := request.node.get_closest_marker("lab"):
        options |= marker.kwargs
    with Lab(tmp_path, **options) as cluster:
        yield cluster


@pytest.fixture
def pq(lab, tmp_path):
    """pq on the lab's login host. Taking the lab down ends all that runs in it."""
    driver = Pq(tmp_path, lab)
    yield driver
    lab("down")
    driver.end_children()
