import pytest

from tests.support import Pq


@pytest.fixture(scope="session")
def _server_with_worker(tmp_path_factory):
    driver = Pq(tmp_path_factory.mktemp("shared"))
    try:
        driver.start()
        driver.worker(
            "--cpus", 8, "--gpus", 2, "--mem", "64G", "--tag", "fast", "--idle-timeout", "1d"
        )
        yield driver
    finally:
        driver.close()


@pytest.fixture
def shared(_server_with_worker, tmp_path):
    """A server with one idle worker of 8 CPUs, kept between tests; the working folder is new."""
    _server_with_worker.cwd = tmp_path
    yield _server_with_worker
    _server_with_worker.cancel_all()
