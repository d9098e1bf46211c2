"""The table of medians, and the ratios that pq is held to."""

from typing import NamedTuple

_NAMES = {"array": "pq with --array", "hyperqueue": "HyperQueue", "parsl": "Parsl", "dask": "Dask"}
_PEERS = ("hyperqueue", "parsl", "dask")


class Target(NamedTuple):
    """pq's figure over the best of `others`: systems, or other measures of pq."""

    others: tuple[str, ...]
    least: float | None = None
    most: float | None = None


def _near(other, factor=1.5):
    return [Target((other,), 1 / factor, factor)]


def _thrift(workload, title):
    peers = ("parsl", "dask")
    return {
        f"{workload} paid": (f"{title} on Slurm, paid node-s", [Target(peers, most=0.85)]),
        f"{workload} ideal": ("... of which the tasks need", []),
        f"{workload} finish": ("... s to finish", [Target(peers, most=1)]),
    }


ROWS = {
    "commands": (
        "10,000 x /bin/true, 16 slots, tasks/s",
        [Target(("hyperqueue",), least=1.6), Target(("xargs",), least=0.75)],
    ),
    "captured": ("the same with output captured, tasks/s", [Target(("commands",), least=0.8)]),
    "quick_files": ("2,000 x /bin/true with packed output, 64 slots, tasks/s", []),
    "slow_files": ("... with 20 ms for each lookup", [Target(("quick_files",), least=0.5)]),
    "quick_printing": ("the same with /bin/echo", []),
    "slow_printing": ("... with 20 ms for each lookup", [Target(("quick_printing",), least=0.5)]),
    "functions": ("no-op Python functions, calls/s", [Target(_PEERS, least=8)]),
    "sharing": ("1,000 calls that share 100 MB, s", [Target(("dask",), most=1)]),
    "implicit": ("the same without put, s", []),
    "carrying": ("50 calls of 20 MB each way, s", [Target(("dask",), most=1)]),
    "syncing": ("only writing and syncing those 2 GB, s", []),
    "chain": ("chain of 200 tasks, ms per link", [Target(_PEERS, most=1)]),
    "single": ("one task on an idle worker, ms", [Target(("hyperqueue",), most=1.25)]),
    # Three points, at the worst.
    "sleeps": ("64 slots of sleep 0.1, % efficiency", [Target(("xargs",), least=0.97)]),
    "uneven": ("tasks of 5 ms and 2 s, % of slot time idle while any waited", []),
    "array": ("submitting an array of 1,000,000, s", [Target(("hyperqueue",), most=0.05)]),
    "array_memory": ("the server's peak for it, MB", [Target(("hyperqueue",), most=0.05)]),
    "jobs": ("submitting 100,000 jobs, s", [Target(("hyperqueue",), most=2)]),
    "imports": ("importing click, zmq and msgpack, ms", []),
    "process": ("pq submit, whole process, ms", [Target(("imports",), most=1.5)]),
    "workers=10 us": ("server CPU per task, 10 workers, us", []),
    "workers=2000 us": ("... 2,000 workers", _near("workers=10 us")),
    "waiting=1000 us": ("... 1,000 waiting tasks", []),
    "waiting=1000000 us": ("... 1,000,000 waiting tasks", _near("waiting=1000 us")),
    "requests=1 us": ("... 1 request", []),
    "requests=1000 us": ("... 1,000 requests", _near("requests=1 us")),
    "workers=10 rate": ("tasks/s, 10 workers", []),
    "workers=2000 rate": ("tasks/s, 2,000 workers", []),
    "idle_percent": ("2,000 idle workers, % of a core (under 5)", []),
    "status_idle": ("pq status beside them, ms", []),
    "status_busy": ("... under full load", [Target(("status_idle",), most=2)]),
    "ended=100000 mb": ("server memory after 100,000 tasks, MB", []),
    "ended=1000000 mb": ("... after 1,000,000", [Target(("ended=100000 mb",))]),
    "ended=100000 restart": ("pq server restart after 100,000 tasks, s", []),
    "ended=1000000 restart": ("... after 1,000,000", [Target(("ended=100000 restart",))]),
    "short": ("200 short tasks on Slurm, s", [Target(("sbatch",))]),
    "mpi": ("20 two-node MPI tasks on Slurm, s", [Target(("sbatch",))]),
    **_thrift("burst", "a burst of uneven tasks"),
    **_thrift("pipeline", "a pipeline"),
    **_thrift("mixed", "mixed sizes"),
}


def table(medians):
    for measure, (title, targets) in ROWS.items():
        figures = {system: value for (name, system), value in medians.items() if name == measure}
        if figures:
            shown = (f"{_NAMES.get(system, system)} {_number(v)}" for system, v in figures.items())
            yield f"{title}: {', '.join(shown)}"
            yield from (_verdict(medians, figures, target) for target in targets)


def _verdict(medians, figures, target):
    others = {name: figures.get(name) or medians.get((name, "pq")) for name in target.others}
    best = (max if target.least else min)(filter(others.get, others), key=others.get)
    ratio = figures["pq"] / others[best]
    line = f"    {ratio:.3g} x {_NAMES.get(best, best)}"
    if target.least is None and target.most is None:
        return line
    bounds = [f"at least {target.least:.3g}"] if target.least else []
    bounds += [f"at most {target.most:.3g}"] if target.most else []
    is_met = (target.least or 0) <= ratio <= (target.most or ratio)
    return f"{line} ({', '.join(bounds)}): {'met' if is_met else 'MISSED'}"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
