"""The conformance suites in Hydra's and Parsl's packages, each in a pytest of its own."""

import re
from pathlib import Path

import pytest

from tests.engines.helpers import run, write

SUITES = Path(__file__).with_name("suites")

pytestmark = pytest.mark.slow


def passed(pq, *command):
    """How many tests passed. None may fail or be skipped."""
    pq.start()
    pq.worker("--cpus", 4)
    settings = "-c", write(pq, "pytest.ini", "[pytest]"), "--basetemp", pq.cwd / "temporary"
    output, _ = run(pq, "python", *command, *settings, "-q", "-rs", "-p", "no:cacheprovider")
    summary = output.splitlines()[-1]
    assert "skipped" not in summary, output
    assert pq.json("jobs")
    return int(re.search(r"(\d+) passed", summary)[1])


def test_hydra_s_suites_for_launchers(pq):
    assert passed(pq, "-m", "pytest", SUITES / "hydra_suites.py") >= 21


def test_parsl_s_suite_for_executors(pq):
    assert passed(pq, SUITES / "run_parsl.py") >= 100
