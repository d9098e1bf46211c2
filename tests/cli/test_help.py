import re
import shlex
import subprocess

import pytest

from pilot.cli.job_options import SECTIONS
from pilot.model.options import JOB_OPTIONS, TEMPLATE_OPTIONS
from pilot.version import __version__
from tests.cli import reference

CONTEXTS = {context.command_path: context for context in reference.contexts()}


def test_the_reference_is_the_help():
    assert reference.PAGE.read_text().split() == reference.page().split(), (
        "docs/commands.md is out of date: run `python -m tests.cli.reference`"
    )


@pytest.mark.parametrize("path", CONTEXTS)
def test_every_command_has_examples_that_parse(path):
    _, examples = re.split(r"Examples?:\n", CONTEXTS[path].get_help())
    found = re.findall(r"\bpq [^|>)\n#]*", examples)
    assert any(example.startswith(path) for example in found)
    for example in found:
        name = max((n for n in CONTEXTS if f"{example} ".startswith(f"{n} ")), key=len)
        with CONTEXTS[name].command.make_context(name, shlex.split(example[len(name) :])) as parsed:
            assert not parsed.args


def test_submit_has_every_option_of_the_model():
    keywords = [row[0] for section in SECTIONS.values() for row in section]
    assert sorted(keywords) == sorted(TEMPLATE_OPTIONS | JOB_OPTIONS)


@pytest.mark.parametrize("args", [[], ["alloc"]])
def test_a_missing_command_is_bad_input(pq, args):
    done = pq(*args, code=2)
    assert (done.stdout, done.stderr[:9]) == ("", "Usage: pq")


def test_version(pq):
    assert pq("--version").stdout == f"pq {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("pq su", "submit"), ("pq alloc pa", "pause"), ("pq submit --max-pa", "--max-parallel")],
)
def test_bash_completes(pq, typed, expected):
    script = f"""
        eval "$(pq completion bash)"
        COMP_WORDS=({typed}) COMP_CWORD={typed.count(" ")}
        $(complete -p pq | sed 's/.*-F //; s/ pq$//') pq
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(["bash", "-c", script], env=pq.env, capture_output=True, text=True)
    assert done.stdout.split() == [expected]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["sumbit"], "'submit'"),
        (["submit"], "no command"),
        (["submit", "--node", "2", "true"], "--nodes"),
        (["submit", "-p", "gpu", "true"], "`--alloc`"),
        (["submit", "--time", "10:00", "true"], "10h0m"),
        (["submit", "--mem", "4", "true"], "ambiguous"),
        (["submit", "--after", "first", "true"], "--after: 'first' is not a job"),
        (["submit", "--each-line", "missing.txt", "true"], "missing.txt"),
        (["submit", "--file", "missing.yaml"], "missing.yaml"),
        (["submit", "--file", "flow.yaml", "true"], "--file holds the commands"),
        (["run", "--file", "flow.yaml"], "pq submit --file"),
        (["submit", "--begin", "01:30:00", "true"], "ambiguous"),
        (["run", "--array", "5-1", "true"], "Count upwards"),
        (["wait", "1", "--timeout", "5"], "ambiguous"),
        (["jobs", "--state", "runing"], "'running'"),
        (["logs", "1.x"], "JOB.TASK"),
        (["modify", "1"], "--priority"),
        (["alloc", "load", "missing.yaml"], "missing.yaml"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_server(pq, args, said):
    done = pq(*args, code=2)
    (line,) = done.stderr.splitlines()
    assert said in line
    assert done.stdout == ""
    assert not pq.dir.exists()


def test_submit_imports_nothing_heavy(shared):
    done = shared("submit", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pilot.client.bare_socket" in imported
    heavy = {"asyncio", "yaml", "rich", "asyncssh", "psutil", "sqlite3", "autoalloc.backends"}
    heavy |= {"click", "zmq", "dataclasses", "inspect", "logging", "subprocess"}
    assert not imported & heavy
