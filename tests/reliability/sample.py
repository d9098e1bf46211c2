"""Writes the sample of the current store format: `python -m tests.reliability.sample`.

Run it once for each new format version. A sample never changes afterwards.
"""

import contextlib
import json
import sqlite3
from pathlib import Path
from unittest import mock

from pilot.model.job import Interpreter, JobSpec, Labels, Template
from pilot.model.matching import Request
from pilot.model.script import Script, Spread
from pilot.protocol.calls import Packed, StoredValue
from pilot.protocol.messages import Measured
from pilot.protocol.report import Question
from pilot.server.store.format import FORMAT_VERSION
from tests.simulation.nodes import Node
from tests.simulation.user import User, world_with

QUEUES = """
defaults: {backend: slurm, cpus: 4, walltime: 1h, idle_timeout: 5s, budget: 500}
queues:
  cpu: {resources: {licence: 2}, tags: plain, setup: module load app}
  wide: {nodes: [2, 4]}
  gpu: {gpus: 2}
server: {poll_interval: 5s, resources: {seat: 1}}
"""
KEYED = (
    [Template(Request(), "/data/run", b"HOME=/data\0LANG=C", (("MODE", "fast"),), priority=3)],
    [JobSpec(0, ("solve", "é \udc80"), "keyed", key="first")],
)
# These are of the moment, rather than stored.
_PASSING = {"workers", "time_left", "waits_for", "run_time", "use"}


def views(call):
    jobs = call("jobs", ["all"], (), 0)["rows"]
    calls = next(job["id"] for job in jobs if job["name"] == "calls")
    costs = call("full_report", Question(by="job"))["rows"]
    return {
        "jobs": jobs,
        "tasks": [call("tasks", str(job["id"]), None, (), 0)["rows"] for job in jobs],
        "details": [call("show", str(job["id"]), None) for job in jobs],
        "outputs": [call("output", str(job["id"])) for job in jobs],
        "results": [row[:3] for row in call("watch_calls", calls, (0, 1))],
        "fleet": [(w["id"], w["host"], w["cpus"], w["tags"]) for w in call("workers", True)],
        "queues": call("queues", True),
        "paid": [queue["node_hours"]["paid"] for queue in call("report")["queues"]],
        "forgotten": [row["core_hours"] for row in costs if row["kind"] == "forgotten"],
        "events": call("events", 0, False)["rows"][:60],
    }


def holds(found, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def world_from(database, time):
    """A simulated site whose server has just started on this store."""
    world = world_with(QUEUES)
    world.now, world.server.machine, world.server.database = time, None, database
    world.server.start()
    return world


def _stored(value):
    if isinstance(value, dict):
        return {key: _stored(each) for key, each in value.items() if key not in _PASSING}
    return [_stored(each) for each in value] if isinstance(value, list | tuple) else value


def _with_use(node, ended, report=Node._report):
    report(node, ended._replace(cpu_time=0.5, measured=Measured(1.5, 0.25, 7, 80)))


def _add_executor(call):
    """Two jobs. The second is still open, and has a call that waits for another."""
    for lease in "a1", "b2":
        call("take_leases", [lease])
    python = Interpreter("python", "3.11", (), "a1", "e1", 1, Packed(b"i").to_bytes(), True, True)
    first = Template(Request(), "/data", interpreter=python, max_parallel=2)
    keyed = Packed(b"f", (StoredValue("a1", b"hash", 9),), (), b"identity").to_bytes()
    (job,) = call("submit", "a1", [first], [JobSpec(0, (), "executor", entries=(keyed,))])["jobs"]
    call("end_leases", ["a1"], False)
    second = first._replace(request=Request(gpus=5000), interpreter=python._replace(lease="b2"))
    children = tuple(Packed(b"g", (), (each,)).to_bytes() for each in ((job, 0), (job + 1, 0)))
    call("submit", "b2", [second], [JobSpec(0, (), "executor", entries=children[:1], check=False)])
    call("add_calls", [(job + 1, 1, children[1:])])


def _fill(world):
    user, call = User(world), world.server.call
    world.scripts |= {name: lambda _: (2, 0) for name in ("keyed", "calls", "entries", "executor")}
    call("submit", "first", *KEYED)
    user.submit(code=3, retries=1)
    user.submit(tasks=12, code=lambda run: run.task, max_fails=2)
    functions = Template(Request(), "/data", interpreter=Interpreter("python", "3.11", ()))
    call("submit", "calls", [functions], [JobSpec(0, (), "calls", entries=(b"f", b"g"))])
    forgotten = user.submit()
    user.submit(
        pty=True, max_restarts=0, stdout="none", stderr="none", seconds=999
    )  # nobody attends it
    world.run_for(120)
    call("forget", [str(forgotten)])
    call("pause_queue", "gpu")
    wide = user.submit(seconds=999, nodes=2, all_cpus=True, time=1000.0)
    user.submit(after=(wide,))
    user.submit(seconds=lambda run: 1 if run.task < 3 else 999, tasks=30, max_parallel=4)
    entries = JobSpec(0, ("train", "{entry}"), "entries", entries=("alpha", "beta"))
    call("submit", "entries", [Template(Request(gpus=5000), "/data")], [entries])
    script = Script("./job.sh", b"#SBATCH -N1\ntrue\n", 1, spread=Spread(ranks=1))
    stored = Template(Request(), "/data/{task}", dialect="slurm", script=script, placeholders=True)
    stored = stored._replace(input=b"text", grace=30.0, umask=0o077, limits=((3, -1),))
    call("submit", "script", [stored], [JobSpec(0, ("./job.sh",), "entries", array=((1, 6, 2),))])
    labelled = stored._replace(as_slurm=Labels("cpu", "proj", "normal", "a comment"))
    call("submit", "sbatch", [labelled], [JobSpec(0, ("./job.sh",), "entries", begin=300.0)])
    stage = user.submit(
        tasks=4, seconds=lambda run: 999 if run.task else 1, cpus=2, campaign="scan"
    )
    growing = {"mem": 10, "more_mem": (20,), "uses": lambda _: 15, "resources": (("seat", 10000),)}
    user.submit(tasks=4, after_each=(stage,), campaign="scan", seconds=4, **growing)
    user.submit(after_tasks=((stage, 3),), gpus=1, alternatives=(Request(alternative=1),))
    user.submit(begin=200.0, notify=True)
    _add_executor(call)
    world.run_for(60)
    world.batch.waits["wide"] = (999, 999)
    user.submit(nodes=4)
    world.run_for(10)


if __name__ == "__main__":
    site = world_with(QUEUES)
    with mock.patch.object(Node, "_report", _with_use):
        _fill(site)
    stem = Path(__file__).parent / "samples" / f"version-{FORMAT_VERSION}"
    with stem.with_suffix(".json").open("x") as file:
        shown = _stored(views(site.server.call))
        json.dump({"time": site.now, "views": shown}, file, separators=(",", ":"))
    with contextlib.closing(sqlite3.connect(stem.with_suffix(".db"))) as copy:
        site.server.database.backup(copy)
