import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Pq

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

# `&` and nohup ignore these, which the processes that tests signal would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
for _number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(_number, signal.SIG_DFL)


@pytest.fixture
def pq(tmp_path):
    """pq on loopback. No server runs until the test starts one."""
    driver = Pq(tmp_path)
    yield driver
    driver.close()
