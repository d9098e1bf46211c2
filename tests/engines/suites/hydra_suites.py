"""The tests that the installed Hydra has for any launcher. None is left out."""

import pytest
from hydra.test_utils import launcher_common_tests as common


@pytest.mark.parametrize(("launcher_name", "overrides"), [("pq", [])])
class TestLauncher(common.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("pq", ["hydra.sweeper.max_batch_size=2"])]
)
class TestBatches(common.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=pq"])])
class TestIntegration(common.IntegrationTestSuite):
    pass
