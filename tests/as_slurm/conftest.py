import pytest

from tests.as_slurm.laptop import without_slurm
from tests.support import Pq


@pytest.fixture(scope="session")
def _laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    driver = without_slurm(Pq(folder), folder / "bin")
    yield driver
    driver.close()


@pytest.fixture
def laptop(_laptop, tmp_path):
    """Its server is started by the first sbatch, and kept. The working folder is new."""
    _laptop.cwd = tmp_path
    yield _laptop
    _laptop("cancel", "all", code=None)
