"""Runs the tests in the installed Parsl that take an executor from `--config`."""

import os
import sys
from pathlib import Path

import pytest
from parsl.tests import conftest

TESTS = Path(conftest.__file__).parent

# These test Parsl's own executors, providers and sites, and take no `--config`.
ABOUT_PARSL_ITSELF = (
    *("integration", "manual_tests", "site_tests", "sites", "test_flux.py", "test_htex"),
    *("test_monitoring", "test_providers", "test_radical", "test_staging/test_staging_globus.py"),
)
LEFT_OUT = ["cleannet"]  # these download files from the internet
if os.geteuid() == 0:
    LEFT_OUT.append("unix_filesystem_permissions_required")  # root may write anywhere

# This hook has an argument that pytest 9.1 dropped. `--ignore` does its work.
del conftest.pytest_ignore_collect

sys.exit(
    pytest.main(
        [
            *(str(TESTS), "--config", str(Path(__file__).with_name("parsl_config.py"))),
            *(f"--ignore={TESTS / name}" for name in ABOUT_PARSL_ITSELF),
            *("-m", f"not ({' or '.join(LEFT_OUT)})"),
            *sys.argv[1:],
        ]
    )
)
