import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.releases import RELEASES, Installation, build_wheel
from tests.support import Pq

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# `&` and nohup ignore these, which the processes that tests signal would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
for _number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(_number, signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:  # before `-m` chooses
        if "lab" in item.fixturenames:
            item.add_marker("cluster")
    yield
    # A long test that starts last leaves the other processes idle.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture
def pq(tmp_path):
    """pq on loopback. No server runs until the test starts one."""
    driver = Pq(tmp_path)
    yield driver
    driver.close()


@pytest.fixture(scope="session")
def latest_wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("latest"))


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """An earlier release's version and its wheel."""
    return request.param, build_wheel(tmp_path_factory.mktemp("release"), RELEASES[request.param])


@pytest.fixture
def installed(pq, release, latest_wheel):
    """Makes `pq` an earlier release, until `upgrade` is called."""
    installation = Installation(pq, release[1], latest_wheel)
    assert pq("--version").stdout == f"pq {release[0]}\n"
    return installation
