"""What every batch system in the registry must provide."""

import importlib
import subprocess
import sys

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.queue import BATCH_BACKENDS
from pilot.client.environment import capture
from pilot.directives import BATCH_MARKS
from pilot.directives.header import Header

each_system = pytest.mark.parametrize("system", BATCH_SYSTEMS.values(), ids=BATCH_SYSTEMS)

# Prints the modules loaded when a worker has started, then those that a batch system adds later.
AS_A_WORKER = """
import sys
import pilot.worker.main
from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import JobShape, Period
from pilot.worker.environment.hostfiles import Part

at_start = set(sys.modules)
for system in BATCH_SYSTEMS.values():
    system.grant({}), system.counts_threads({}), system.seconds_left("7", {}, lambda *_: "")
    system.job_variables(JobShape([Part("a", 1, (), 1)], 0, 0, "/", "/hosts"))
    system.array_variables(1, (0, 1, 2, 1))
    system.script_variables(system.task_id(7, None), 2, Period(0.0, 1.0))
    system.id_prefixes("7", {}, None)
print(*at_start)
print(*sys.modules.keys() - at_start)
"""


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_queue_file_and_directives_know_the_same_systems():
    assert tuple(BATCH_SYSTEMS) == BATCH_BACKENDS == tuple(BATCH_MARKS)


@each_system
def test_its_directives_name_the_submit_folder_in_a_variable_of_its_own(system):
    needs = importlib.import_module(f"pilot.directives.{system.name}").read_needs(Header("s"), {})
    assert needs.submit_folder.startswith(system.variables.job_prefixes)


@each_system
def test_a_client_inside_its_job_passes_on_the_settings_but_not_the_job(system):
    names = system.variables
    job = dict.fromkeys([names.job_id, names.job_name, *names.job_others, *names.per_node], "7")
    settings = dict.fromkeys(names.kept_for_tasks, "kept")
    assert capture(job | settings).decode() == "\0".join(f"{n}=kept" for n in sorted(settings))


def test_a_worker_has_all_it_needs_of_them_from_its_start():
    at_start, later = printed_by(AS_A_WORKER).splitlines()
    assert not {"asyncio", "asyncssh"} & set(at_start.split())
    assert later == ""


def test_a_client_inside_a_job_loads_nothing_slow_of_them():
    loaded = printed_by("import sys, autoalloc.backends.environment; print(*sys.modules)").split()
    assert "autoalloc.backends.registry" in loaded
    assert not {"asyncio", "dataclasses", "subprocess"} & set(loaded)
