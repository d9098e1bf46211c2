"""The table of medians, and the ratios that pq is held to. It is Markdown, for the docs."""

import math
from typing import NamedTuple

from spans import NODE_LENGTHS

_NAMES = {
    **{"xargs": "xargs", "sbatch": "sbatch", "disk": "the disk"},
    **{"hyperqueue": "HyperQueue", "parsl": "Parsl", "dask": "Dask"},
}
_PEERS = ("hyperqueue", "parsl", "dask")


class Target(NamedTuple):
    """pq's figure over the best of `others`: systems, or one other measure of pq.

    Without `others`, the bounds are for the figure itself.
    """

    others: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None


class Row(NamedTuple):
    measure: str
    title: str
    targets: tuple[Target, ...] = ()
    system: str = "pq"


def _row(measure, title, *others, least=None, most=None, system="pq"):
    has_target = others or least or most
    return Row(measure, title, (Target(others, least, most),) if has_target else (), system)


def _thrift(workload):
    return (
        _row(f"{workload} paid", f"`{workload}`, paid node-seconds", "parsl", "dask", most=0.85),
        _row(f"{workload} ideal", "The ideal"),
        _row(f"{workload} finish", "Seconds to finish", "parsl", "dask", most=1),
    )


_SECTIONS = {
    "Commands": (
        Row(
            "commands",
            "10,000 of `/bin/true` on 16 slots, tasks/s",
            (Target(("hyperqueue",), least=1.93), Target(("xargs",), least=0.98)),
        ),
        _row("captured", "The same with output captured", "commands", least=0.8),
        _row("plain_arrays", "Three such arrays, tasks/s"),
        _row("stages", "The same, joined by `--after-each`", "plain_arrays", least=0.8),
        _row("chain", "A chain of 200 tasks, ms per link", *_PEERS, most=0.6),
        _row("single", "One task on an idle worker, ms", "hyperqueue", most=1.1),
        _row("sleeps", "64 slots of `sleep 0.1`, % efficiency", "xargs", least=0.97),
        _row("uneven", "Tasks of 5 ms and 2 s on four slots, % idle"),
    ),
    "One worker with 256 slots": (
        _row("launches", "`/bin/true`, tasks/s", "xargs"),
        *(_row(f"busy {length}", f"Tasks of {length} s, % busy") for length in NODE_LENGTHS),
    ),
    "A slow file system": (
        _row("quick_files", "2,000 of `/bin/true` with packed output, tasks/s"),
        _row("slow_files", "The same with 20 ms for each lookup", "quick_files", least=0.5),
        _row("quick_printing", "2,000 of `/bin/echo`, tasks/s"),
        _row("slow_printing", "The same with 20 ms for each lookup", "quick_printing", least=0.5),
    ),
    "Functions": (
        _row("functions", "No-op calls on two slots, calls/s", *_PEERS, least=16),
        _row("sharing", "1,000 calls that share 100 MB, s", "dask", most=1),
        _row("implicit", "The same without `put`"),
        _row("carrying", "50 calls of 20 MB each way, s", "dask", most=1),
        _row("syncing", "Only writing and syncing those 2 GB, s"),
    ),
    "Submitting": (
        _row("array", "An array of 1,000,000, s", "hyperqueue", most=0.05),
        _row("array_memory", "The server's peak memory for it, MB", "hyperqueue", most=0.05),
        _row("jobs", "100,000 jobs through `submit_many`, s", "hyperqueue", most=1),
        _row("imports", "Python with click, zmq and msgpack imported, ms"),
        _row("process", "All of `pq submit`, ms", "imports", most=1.5),
    ),
    "At scale": (
        _row("workers=10 us", "Server CPU per task with 10 workers, µs"),
        _row("workers=10000 us", "The same with 10,000", "workers=10 us", most=1.5),
        _row("waiting=1000 us", "With 1,000 waiting tasks"),
        _row("waiting=1000000 us", "The same with 1,000,000", "waiting=1000 us", most=1.5),
        _row("requests=1 us", "With one distinct request"),
        _row("requests=1000 us", "The same with 1,000", "requests=1 us", most=1.5),
        _row("workers=10 rate", "Tasks/s with 10 workers"),
        _row("workers=10000 rate", "The same with 10,000"),
        _row("crowd=10000 idle", "The server with 10,000 idle workers, % of a core", most=5),
        _row("crowd=2000 status", "`pq status` with 2,000 idle workers, ms"),
        _row("crowd=2000 busy", "The same under full load", "crowd=2000 status", most=2),
        _row("crowd=10000 status", "`pq status` with 10,000 idle workers, ms"),
        _row("crowd=10000 busy", "The same under full load", "crowd=10000 status"),
        _row("ended=100000 mb", "Server memory after 100,000 tasks, MB"),
        _row("ended=1000000 mb", "The same after 1,000,000", "ended=100000 mb"),
        _row("ended=100000 restart", "`pq server restart` after 100,000 tasks, s"),
        _row("ended=1000000 restart", "The same after 1,000,000", "ended=100000 restart"),
    ),
    "Another client's longest wait, s": (
        _row("bulk submit", "During `submit_many` of 100,000 jobs"),
        *(_row(f"bulk {n}", f"`pq {n} all`") for n in ("modify", "cancel", "retry", "forget")),
    ),
    "On Slurm": (
        _row("short", "200 of `sleep 1`, a `pq submit` each, s", "sbatch", most=1.3),
        _row("short", "The same by the stand-in `sbatch`", "sbatch", most=1.3, system="stand_in"),
        _row("short", "The same as one array", "sbatch", most=1, system="array"),
        _row("mpi", "20 two-node MPI tasks, s", "sbatch"),
    ),
    "Thrift": (*_thrift("burst"), *_thrift("pipeline"), *_thrift("mixed")),
}


def table(medians):
    yield "| Measure | pq | Others | Ratio | Target |"
    yield "|---|---|---|---|---|"
    for section, rows in _SECTIONS.items():
        taken = [row for row in rows if any(name == row.measure for name, _ in medians)]
        if taken:
            yield f"| **{section}** | | | | |"
        for row in taken:
            yield "|" + "".join(f" {cell} |" if cell else " |" for cell in _cells(medians, row))


def _cells(medians, row):
    figures = {system: value for (name, system), value in medians.items() if name == row.measure}
    own = figures.get(row.system)
    others = (f"{_NAMES[n]} {_number(v)}" for n, v in figures.items() if n in _NAMES and v != own)
    verdicts = [_verdict(medians, figures, own, target) for target in row.targets]
    ratios, bounds = ("; ".join(filter(None, (each[n] for each in verdicts))) for n in (0, 1))
    return row.title, "" if own is None else _number(own), ", ".join(others), ratios, bounds


def _verdict(medians, figures, own, target):
    """The ratio, and the bound with whether it holds."""
    value, ratio = own, ""
    if target.others:
        others = {name: figures.get(name) or medians.get((name, "pq")) for name in target.others}
        best = (max if target.least else min)(filter(others.get, others), key=others.get)
        value = own / others[best]
        ratio = f"{value:.3g}" + (f" of {_NAMES[best]}" if best in _NAMES else "")
    if target.least is None and target.most is None:
        return ratio, ""
    bound = f"at least {target.least}" if target.least else f"at most {target.most}"
    is_met = (target.least or 0) <= value <= (target.most or math.inf)
    return ratio, bound if is_met else f"{bound}: **missed**"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
