"""pq knows every option and variable in the manuals of the Slurm that the tests run on."""

import gzip
import re

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from pilot.directives.slurm import options as sbatch
from pilot.worker.wrappers import srun_options as srun
from tests.cluster.lab import CACHE, SLURM, require_lab
from tests.parity.table import read_table
from tests.support import REPOSITORY


def manual(command, section):
    require_lab()
    with gzip.open(f"{CACHE}/slurm-{SLURM}/usr/share/man/man1/{command}.1.gz", "rt") as file:
        text = re.sub(r"\\f[BIRP]", "", file.read()).replace("\\-", "-")
    return re.split(r'\n\.SH "?', text.partition(f'.SH "{section}"')[2])[0]


def options_of(command):
    """Each long option's letter, and whether it needs a value."""
    found = re.findall(r"^\.TP\n(?:-(\w), )?--([a-z0-9-]+)(=?)", manual(command, "OPTIONS"), re.M)
    assert len(found) > 90
    return {name: (letter, bool(equals)) for letter, name, equals in reversed(found)}


def variables_of(command, direction):
    section = manual(command, f"{direction} ENVIRONMENT VARIABLES")
    names = re.findall(r"^\.TP(?: \d+)?\n(S[A-Z_]+)(?: or \w+)?$", section, re.M)
    assert len(names) > 30
    return {name: section.partition(f"\n{name}")[2].split("\n")[1] for name in names}


def doc(name):
    return (REPOSITORY / "docs" / name).read_text()


def test_sbatch_s_options():
    for name, (letter, needs_value) in options_of("sbatch").items():
        assert sbatch.name_of(f"--{name}") == name
        assert not letter or sbatch.name_of(f"-{letter}") == name
        assert (name not in sbatch.FLAGS) == needs_value, name
    assert [name for name in sbatch.LONG if f"`--{name}`" not in doc("batch-scripts.md")] == []


def test_srun_s_options():
    for name, (letter, needs_value) in options_of("srun").items():
        assert name in srun.LONG
        for spelling in filter("-".__ne__, (f"--{name}", f"-{letter}")):
            if name not in srun.REFUSED:
                command = srun.read_options([spelling, "1", "app"], {}).command
                assert command == (["app"] if needs_value else ["1", "app"]), spelling
    assert [name for name in (*srun.OWN, *srun.REFUSED) if f"`--{name}`" not in doc("mpi.md")] == []


@pytest.mark.parametrize(
    ("command", "known", "matters"),
    [
        ("sbatch", {f"SBATCH_{n}" for n in sbatch.VARIABLES}, sbatch.LONG - sbatch.IGNORED.keys()),
        ("srun", srun.VARIABLES, srun.OWN - {"jobid", "mem-per-cpu", "mem-per-gpu"}),
    ],
)
def test_the_variables_that_stand_for_options(command, known, matters):
    for name, text in variables_of(command, "INPUT").items():
        if (option := re.match(r"Same as (?:-\w, )?--([a-z-]+)", text)) and option[1] in matters:
            assert name in known


@pytest.mark.parametrize("command", ["sbatch", "srun"])
def test_no_variable_of_slurm_s_is_taken_for_the_site_s(command):
    names = BATCH_SYSTEMS["slurm"].variables
    unknown = variables_of(command, "OUTPUT").keys() - set(names.inherited)
    assert [name for name in sorted(unknown) if not re.fullmatch(names.own, name)] == []


def test_each_variable_that_sbatch_sets_is_set_or_documented():
    folders = (REPOSITORY / "pilot/directives/slurm", REPOSITORY / "autoalloc/backends/slurm")
    known = "".join(path.read_text() for folder in folders for path in folder.glob("*.py"))
    known += doc("batch-scripts.md") + "".join(case.text for case in read_table("sbatch.txt"))
    names = (re.sub("^SLURM_(ARRAY_)?", "", name) for name in variables_of("sbatch", "OUTPUT"))
    assert [name for name in names if not re.search(rf"(\b|_){name}\b", known)] == []


def test_the_readme_s_count_of_scripts():
    same = [c for c in read_table("sbatch.txt") if not c.notes.keys() & {"refused", "differs"}]
    assert len(same) > int(
        re.search(r"Over (\d+) batch", (REPOSITORY / "README.md").read_text())[1]
    )
