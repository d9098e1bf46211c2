"""What one tool pays Slurm for one workload, and when it finishes. Needs root and the Slurm lab."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from thrift_work import CORES, TASK, stages

WORKLOADS, TOOLS = ("burst", "pipeline", "mixed"), ("pq", "parsl", "dask")
_HERE = Path(__file__).absolute().parent
_SITE = f"sed -i s/CoresPerSocket=8/CoresPerSocket={CORES}/ slurm.conf"
_SACCT = (
    *("env", "SLURM_TIME_FORMAT=%s", "sacct", "--allocations", "--duplicates", "-nP"),
    *("--starttime=now-1hour", "--format=JobID,Submit,Start,End,NNodes,NodeList"),
)


class Allocation(NamedTuple):
    id: str
    submitted: int
    start: int
    end: int
    nodes: int
    host: str


class Run(NamedTuple):
    stage: str
    cores: int
    host: str
    start: float
    end: float


def lab(*arguments, **options):
    command = [_HERE.parent / "cluster/slurm-lab", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def allocations():
    """Those that started, once Slurm's database has the end of every job."""
    for _ in range(30):
        rows = [line.split("|") for line in lab("run", *_SACCT).splitlines()]
        if rows and all(row[3].isdigit() for row in rows):
            started = (row for row in rows if not row[5].startswith("None"))
            return [Allocation(row[0], *map(int, row[1:5]), row[5]) for row in started]
        time.sleep(1)
    sys.exit(f"Slurm's records are incomplete: {rows}")


def checked_runs(work, bought):
    """Each task must have run once, in full and in order, on cores that were paid for and free."""
    wanted = {f"{s.name}.{i}": (s, each) for s in work for i, each in enumerate(s.seconds)}
    notes = []
    for file in ("started", "ended"):
        rows = [line.split() for line in Path(file).read_text().splitlines()]
        assert sorted(row[0] for row in rows) == sorted(wanted), f"not every task {file} once"
        notes.append({name: (host, float(moment)) for name, host, moment in rows})
    runs = []
    for name, (stage, seconds) in wanted.items():
        (host, start), (_, end) = notes[0][name], notes[1][name]
        assert end - start >= seconds, f"{name} was cut short"
        before = [run.end for run in runs if run.stage == stage.after]
        assert start >= max(before, default=0), f"{name} started early"
        runs.append(Run(stage.name, stage.cores, host, start, end))
    for run in runs:
        beside = (o for o in runs if o.host == run.host and o.start <= run.start < o.end)
        assert sum(other.cores for other in beside) <= CORES, f"{run.host} was overfull"
        assert any(is_inside(run, each) for each in bought), f"{run} is in no allocation"
    return runs


def is_inside(run, allocation):
    middle = (run.start + run.end) / 2
    return run.host == allocation.host and allocation.start <= middle <= allocation.end + 1


def trace(work, bought, runs, began):
    yield "job  node  size  submitted  start  first task  last task    end  tasks  used  paid"
    for each in bought:
        own = [run for run in runs if is_inside(run, each)]
        first = min((run.start - began for run in own), default=float("nan"))
        last = max((run.end - began for run in own), default=float("nan"))
        used = sum((run.end - run.start) * run.cores for run in own) / CORES
        yield (
            f"{each.id:>3}  {each.host:4}  {each.nodes:4}  {each.submitted - began:9.0f}  "
            f"{each.start - began:5.0f}  {first:10.1f}  {last:9.1f}  {each.end - began:5.0f}  "
            f"{len(own):5}  {used:4.0f}  {(each.end - each.start) * each.nodes:4}"
        )
    for stage in work:
        own = [run for run in runs if run.stage == stage.name]
        starts, last = [run.start - began for run in own], max(run.end for run in own) - began
        yield f"{stage.name}: starts from {min(starts):.1f} to {max(starts):.1f}, ends {last:.1f}"


def measure(options):
    Path("task.sh").write_text(TASK)
    Path("site.sh").write_text(_SITE)
    os.environ["LAB_DIR"] = f"/tmp/pq-bench-lab-{os.getpid()}"
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    site = {"LAB_SLURM": "24.11", "LAB_ACCT": "1", "LAB_HOOK": "site.sh"}
    driver = (sys.executable, _HERE / "thrift_tools.py", options.workload, options.tool)
    try:
        lab("up", env=os.environ | site)
        lab("run", *driver, options.seed, timeout=600)
        bought = allocations()
    finally:
        lab("down")
    work = stages(options.workload, options.seed)
    runs = checked_runs(work, bought)
    began, finished = json.loads(Path("times").read_text())
    if options.trace:
        print("\n".join(trace(work, bought, runs, began)))
    return {
        "paid": sum((each.end - each.start) * each.nodes for each in bought),
        "finish": round(finished - began, 1),
        "ideal": round(sum(sum(stage.seconds) * stage.cores for stage in work) / CORES, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("--seed", type=int, default=1, help="draws the tasks' durations")
    parser.add_argument("--trace", action="store_true", help="list each allocation and stage")
    parser.add_argument("--keep", metavar="FOLDER", help="run in this new folder, and keep it")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the lab is taken down
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        if options.keep:
            os.mkdir(folder := options.keep)
        os.chdir(folder)
        figures = measure(options)
    print(json.dumps({f"{options.workload} {name}": value for name, value in figures.items()}))


if __name__ == "__main__":
    main()
