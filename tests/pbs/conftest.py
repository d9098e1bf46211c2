import os

import pytest

from tests.pbs.lab import PbsLab, PbsPq

# No OpenPBS comes with Debian, so these run only where PBS_EXEC names an install.
collect_ignore_glob = [] if os.environ.get("PBS_EXEC") else ["test_*.py"]


@pytest.fixture
def lab(request, tmp_path):
    """A fresh cluster for each test."""
    options = {"eight_cpus": bool(request.node.get_closest_marker("eight_cpus"))}
    if marker := request.node.get_closest_marker("lab"):
        options |= marker.kwargs
    with PbsLab(tmp_path, **options) as cluster:
        yield cluster


@pytest.fixture
def pq(lab, tmp_path):
    driver = PbsPq(tmp_path, lab)
    yield driver
    lab("down")
    driver.end_children()
