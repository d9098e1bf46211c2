"""Times pq beside its peers, interleaved, and prints medians and ratios: `make bench`.

`run.py [--rounds N] [--thrift-rounds N] [peers] [data] [scale] [cluster] [thrift]`.
See docs/performance.md.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version

import targets
import thrift

HERE = os.path.dirname(os.path.abspath(__file__))
MOST_STOLEN = 0.03
PEERS = {
    "commands": ("pq", "xargs", "hyperqueue", "parsl", "dask"),
    "captured": ("pq",),
    "slow_files": ("pq",),
    "functions": ("pq", "parsl", "dask"),
    "chain": ("pq", "hyperqueue", "parsl", "dask"),
    "single": ("pq", "hyperqueue"),
    "sleeps": ("pq", "xargs", "hyperqueue"),
    "uneven": ("pq", "xargs"),
    "big_node": ("pq", "xargs"),
    "stages": ("pq",),
    "array": ("pq", "hyperqueue"),
    "jobs": ("pq", "hyperqueue"),
    "process": ("pq",),
}
DATA = {
    "sharing": ("pq", "dask"),
    "implicit": ("pq",),
    "carrying": ("pq", "dask"),
    "syncing": ("disk",),
}
SCALE = (
    *("workers=10", "workers=10000", "waiting=1000", "waiting=1000000"),
    *("requests=1", "requests=1000", "crowd=2000", "crowd=10000"),
    *("bulk", "ended=100000", "ended=1000000"),
)
# Every system gets the same, about as large as a login shell's.
ENVIRONMENT = {
    "PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin:/usr/sbin:/sbin",
    "HOME": os.environ.get("HOME", "/"),
    **{name: os.environ[name] for name in ("TMPDIR", "LAB_CACHE") if name in os.environ},
    **{f"BENCH_VARIABLE_{n}": "x" * 40 for n in range(98)},
}
# HyperQueue listens on every address, so each driver gets a network of its own.
ISOLATED = (
    *("unshare", "-nu" if os.geteuid() == 0 else "-rnu", "sh", "-c"),
    *('ip link set lo up && hostname localhost && exec "$@"', "sh"),
)


def plan(part):
    """Each measure with its system, driver and the driver's further arguments."""
    if part == "data":
        return [(m, system, "data.py", (system,)) for m, all in DATA.items() for system in all]
    if part == "scale":
        return [(measure, "pq", "scale.py", ()) for measure in SCALE]
    if part == "thrift":
        return [(w, tool, "thrift.py", (tool,)) for w in thrift.WORKLOADS for tool in thrift.TOOLS]
    if part == "cluster":
        pairs = [(m, system) for m in ("short", "mpi") for system in ("pq", "sbatch")]
        pairs += [("short", "array"), ("short", "stand_in")]
        return [(measure, system, "cluster.py", (system,)) for measure, system in pairs]
    return [
        (measure, system, "with_futures.py", (system,))
        if system in ("parsl", "dask")
        else (measure, system, f"with_{system}.py", ())
        for measure, systems in PEERS.items()
        for system in systems
    ]


def cpu_ticks():
    """Those that a hypervisor gave to others, and all."""
    with open("/proc/stat") as file:
        ticks = [int(word) for word in file.readline().split()[1:9]]
    return ticks[7], sum(ticks)


def take_undisturbed(*what):
    """On a virtual machine, a sample from which CPU time was stolen is taken once more."""
    tries = []
    while len(tries) < 2 and all(stolen > MOST_STOLEN for stolen, _ in tries):
        before, values, after = cpu_ticks(), take(*what), cpu_ticks()
        tries.append(((after[0] - before[0]) / (after[1] - before[1]), values))
    return min(tries, key=lambda each: each[0])


def take(measure, driver, arguments):
    command = [sys.executable, f"{HERE}/{driver}", measure, *arguments]
    done = subprocess.run(
        command if driver in ("cluster.py", "thrift.py") else [*ISOLATED, *command],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{driver} {measure} failed:\n{done.stderr}")
    value = json.loads(done.stdout.splitlines()[-1])
    if not isinstance(value, dict):
        return {measure: value}
    return {f"{measure} {name}" if "=" in measure else name: v for name, v in value.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "data", "scale"], metavar="PART")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--thrift-rounds", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"peers", "data", "scale", "cluster", "thrift"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    packages = ("pilotq", "hyperqueue", "parsl", "distributed", "dask-jobqueue")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="; ")
    print(f"Python {sys.version.split()[0]}, {len(os.sched_getaffinity(0))} CPUs", flush=True)
    samples = defaultdict(list)
    rounds = {p: options.thrift_rounds if p == "thrift" else options.rounds for p in options.parts}
    for number in range(1, max(rounds.values()) + 1):
        due = (each for part in rounds if number <= rounds[part] for each in plan(part))
        for measure, system, driver, arguments in due:
            stolen, values = take_undisturbed(measure, driver, arguments)
            for name, value in values.items():
                samples[name, system].append(value)
                note = f"round {number}: {name}, {system}: {value:.5g} ({stolen:.0%} stolen)"
                print(note, file=sys.stderr, flush=True)
    medians = {key: statistics.median(values) for key, values in samples.items()}
    print("\n".join(targets.table(medians)))


if __name__ == "__main__":
    main()
