"""Today's processes meet those of made-up later releases, which are edited copies of this one."""

import shutil
import subprocess
import sys

import pytest

from tests.releases import until_connected
from tests.support import REPOSITORY, until

_COMPILED = shutil.ignore_patterns("__pycache__")


def later_release(pq, *edits):
    """The environment in which `pq` is a copy with these edits, as `change` takes them."""
    folder = pq.cwd.parent / "later"
    for package in ("pilot", "autoalloc"):
        shutil.copytree(REPOSITORY / package, folder / package, ignore=_COMPILED)
    for edit in edits:
        change(folder, *edit)
    return {"PYTHONPATH": str(folder)}


def change(folder, file, old, new):
    text = (folder / file).read_text()
    assert old in text, (file, old)
    (folder / file).write_text(text.replace(old, new, 1))


def python(pq, code, env):
    command = [sys.executable, "-c", f"from pilot import Client; {code}"]
    return subprocess.run(command, env=pq.env | env, cwd=pq.cwd, capture_output=True, text=True)


def test_a_new_option_is_never_dropped_in_silence(pq):
    later = later_release(
        pq,
        ("pilot/model/job.py", "\n\nclass JobSpec", "    colour: int = 0\n\n\nclass JobSpec"),
        ("pilot/model/options.py", '"cpus": values.whole,', '"cpus": values.whole, "colour": int,'),
        ("pilot/model/options.py", '"env", "priority"', '"colour", "env", "priority"'),
    )
    pq.start()
    pq.worker("--cpus", 1)
    pq("run", "true", env=later)
    told = python(pq, "Client().submit(['true'], colour=1)", later).stderr
    assert "does not know the option colour" in told and "pq server restart" in told

    pq("server", "restart", env=later)
    assert until_connected(pq, 1)[0]["outdated"]
    for env in (later, {}):
        pq("run", "true", env=env)
    job = int(python(pq, "print(Client().submit(['true'], colour=1).id)", later).stdout)
    assert "cannot take the option colour" in pq("why", job).stdout
    pq.worker("--cpus", 1, env=later)
    pq("wait", job)
    assert pq("events").stdout.count("task_started") == 4


def test_a_restart_works_across_protocol_versions(pq):
    later = later_release(pq, ("pilot/protocol/wire.py", "VERSION = ", "VERSION = 1 + "))
    pq.start()
    job, port = pq.submit("true"), pq.json("server", "status")["port"]
    assert "pq server restart" in pq("jobs", env=later, code=2).stderr
    pq("server", "restart", env=later)
    assert pq.json("server", "status", env=later)["port"] == port
    assert pq.json("jobs", env=later)[0]["id"] == job
    pq("server", "restart")


@pytest.mark.parametrize(
    "edit, complaint",
    [
        (("pilot/server/state.py", "import os", "import os, missing"), "did not start"),
        (("pilot/server/store/format.py", "FORMAT_VERSION = ", "FORMAT_VERSION = 1 + "), "format"),
        (("pilot/server/store/reader.py", "FROM accounts", "FROM missing"), "cannot read"),
        (("autoalloc/backends/local/backend.py", "import os", "import missing"), "backend"),
    ],
    ids=["import", "format", "store", "backend"],
)
def test_a_release_that_cannot_start_leaves_the_old_server_running(pq, edit, complaint):
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    before = pq.json("server", "status")
    done = pq("server", "restart", env=later_release(pq, edit), code=None)
    assert done.returncode in (2, 3) and complaint in done.stderr and "runs on" in done.stderr
    assert pq.json("server", "status") == before


def test_a_driver_has_loaded_what_it_needs_or_hears_of_the_upgrade(pq):
    env = later_release(pq)
    pq.start()
    pq.worker("--cpus", 1)
    code = f"""import glob, os, pilot
client = Client()
for path in glob.glob({env["PYTHONPATH"]!r} + "/**/*.py", recursive=True):
    if not path.endswith("asynchronous.py"):
        open(path, "w").write("raise SystemExit('imported late')")
os.environ["SLURM_JOB_ID"] = "1"
job = client.submit(["echo", "{{entry}}"], each_line=["word"])
client.load_queues({{"queues": {{}}}})
print(job.wait(), job.logs(), end="")
pilot.AsyncClient
"""
    done = python(pq, code, env)
    assert done.stdout == "finished word\n" and "pq was upgraded" in done.stderr, done.stderr


def test_a_server_that_is_yet_to_be_restarted_loads_no_backend_of_the_new_release(pq):
    env = later_release(pq)
    pq.write_queues("queues: {here: {backend: local, cpus: 1}}")
    pq("server", "start", env=env)
    change(pq.cwd.parent / "later", "pilot/version.py", '= "', '= "9')
    job = pq.submit("true")
    until(lambda: "pq server restart" in pq("why", job).stdout, what="the advice")
    pq("server", "restart", env=env)
    pq("wait", job)
