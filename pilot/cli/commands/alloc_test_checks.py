"""What `pq alloc test` tries of a first real job's needs, in an allocation that runs tasks."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from autoalloc.backends.scratch import SCRATCH_VARIABLES
from pilot.cli.commands import alloc_test_scripts as scripts
from pilot.hardware import gpus, nvidia
from pilot.model.units import counted
from pilot.protocol.views import TestedAllocation, TestedNode

_SHOWN_LINES = 8


class Verdict(NamedTuple):
    outcome: Literal["ok", "failed", "not tried"]
    detail: str


class Ran(NamedTuple):
    """What became of a probe, which is a task that runs one of `scripts`."""

    output: str
    fault: str | None = None  # how it ended, if not well

    def reports(self, kind: str) -> list[list[str]]:
        """The words of the lines `@KIND WORD...`. Login files and launchers may print others."""
        return [rest.split(" ") for rest in re.findall(rf"@{kind} (.*)", self.output)]

    def explained(self, advice: str) -> str:
        others = [x for x in self.output.splitlines() if "@" not in x[:1] and x.strip(" -=")]
        return "\n".join([advice, *others[:_SHOWN_LINES]])


class Prober(Protocol):
    def run(self, script: str, *arguments: str, **options: Any) -> Ran:
        """Runs a task to its end. It has one CPU on every node, unless `options` say otherwise."""

    def side_by_side(self, script: str, options: Sequence[dict[str, Any]]) -> list[Ran]:
        """Runs a task for each item on every node, and keeps all until all have run the script."""


def check_gpus(prober: Prober, tested: TestedAllocation) -> Verdict:
    nodes, declared = tested["nodes"], tested["gpus"]
    poorest = min(nodes, key=lambda node: node["gpus"])
    count = poorest["gpus"]
    if count < declared:
        return Verdict(
            "failed",
            f"{poorest['host']} offers {count} of the {counted(declared, 'GPU')} declared. "
            "Correct `gpus`, or what limits them in `extra_args` or `setup`.",
        )
    if not count:
        return Verdict("not tried", "the queue has no `gpus`")
    is_split = count > 1 and all(node["cpus"] > 1 for node in nodes)
    shares = (count // 2, count - count // 2) if is_split else (count,)
    runs = prober.side_by_side(scripts.GPUS, [{"gpus": share} for share in shares])
    tools = set()
    for node in nodes:
        taken: list[str] = []
        for share, ran in zip(shares, runs, strict=True):
            own = _of_node(ran, "gpus", node)
            if ran.fault or not own:
                return _not_run(ran, f"a task with {counted(share, 'GPU')}")
            variable, listed, tool = own[0]
            ids = listed.split(",") if listed else []
            if len(ids) != share or set(ids) & set(taken):
                return Verdict(
                    "failed",
                    f"on {node['host']}, a task that asked for {share} has {variable}={listed}"
                    + (f", beside one with {','.join(taken)}" if taken else "")
                    + ". Keep the site's and your start-up files from setting it.",
                )
            taken += ids
            listing = "\n".join(" ".join(words) for words in _of_node(ran, "tool", node))
            if tool and not _shows(variable, listing, ids):
                advice = (
                    f"on {node['host']}, {tool} does not show all of {variable}={listed}. "
                    "Correct `gpus` and `partition`, or load the driver's module in `setup`."
                )
                return Verdict("failed", Ran(listing).explained(advice))
            tools.add(tool)
    detail = f"{count} on each node" + (", and two tasks got different ones" if is_split else "")
    if "" in tools:
        return Verdict("ok", f"{detail}; no driver's tool was found to confirm that they exist")
    return Verdict("ok", f"{detail}; confirmed by {', '.join(sorted(tools))}")


def _shows(variable: str, listing: str, ids: Sequence[str]) -> bool:
    """nvidia-smi lists all that the job may open. The other two obey the task's variable."""
    if variable == gpus.NVIDIA:
        numbers = re.findall(r"^GPU (\d+):", listing, re.MULTILINE)
        known = {*numbers, *nvidia.parse_smi(listing)}
        # A UUID may be shortened, and older drivers name a MIG device by its GPU's.
        return all(gpu in known or (not gpu.isdecimal() and gpu in listing) for gpu in ids)
    device = r"Device Type:\s+GPU" if variable == gpus.AMD else r"level_zero:gpu"
    return len(re.findall(device, listing)) >= len(ids)


def check_binding(prober: Prober, tested: TestedAllocation) -> Verdict:
    pinning = [node for node in tested["nodes"] if node["pins"]]
    if not pinning:
        return Verdict("not tried", "pq binds only where a worker knows which cores are its own")
    if any(node["cpus"] < 2 for node in tested["nodes"]):
        return Verdict("not tried", "a node has only one CPU")
    runs = prober.side_by_side(scripts.CORES, [{}, {}])
    for node in pinning:
        lists = []
        for ran in runs:
            own = _of_node(ran, "cores", node)
            if ran.fault or not own:
                return _not_run(ran, "one of two tasks side by side")
            lists.append(own[0][0])
        if _cpu_ids(lists[0]) & _cpu_ids(lists[1]):
            return Verdict(
                "failed",
                f"on {node['host']}, two tasks of one CPU run on CPUs {lists[0]} and {lists[1]}. "
                "Take whatever binds them anew out of `setup` and your environment.",
            )
    return Verdict("ok", f"two tasks got different cores on {counted(len(pinning), 'node')}")


def _cpu_ids(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}


def check_scratch(prober: Prober, tested: TestedAllocation) -> Verdict:
    names = dict.fromkeys([*SCRATCH_VARIABLES, *tested["scratch"]])
    ran = prober.run(scripts.SCRATCH, *names, each_node=True)
    writable: dict[str, None] = {}
    for node in tested["nodes"]:
        own = _of_node(ran, "scratch", node)
        if ran.fault or len(own) != len(names):
            return _not_run(ran, "a task that writes there")
        for name, state, *path in own:
            if state == "unwritable":
                return Verdict(
                    "failed",
                    f"on {node['host']}, {name}={' '.join(path)} is no folder that you can write "
                    "to. Make it in `setup`, or set the variable there to one that is.",
                )
            if state == "unset" and name in tested["scratch"]:
                return Verdict(
                    "failed",
                    f"{name} is not set on {node['host']}. Correct `scratch`, or ask for the "
                    "site's scratch space with `constraint` or `extra_args`.",
                )
            if state == "writable":
                writable[name] = None
    if not writable:
        return Verdict("not tried", f"none of {', '.join(names)} is set")
    return Verdict("ok", f"tasks can write to {', '.join(writable)}")


def check_srun(prober: Prober, tested: TestedAllocation) -> Verdict:
    if tested["backend"] != "slurm":
        return Verdict("not tried", "this is no Slurm queue")
    nodes = len(tested["nodes"])
    ran = prober.run(scripts.SRUN, ranks_per_node=1)
    hosts = [words[0] for words in ran.reports("rank")]
    if fault := ran.fault or _misplaced(hosts, nodes, tested):
        advice = "Put Slurm's commands on PATH, and set what the site's srun needs, in `setup`."
        return Verdict("failed", ran.explained(f"`srun` {fault}. {advice}"))
    return Verdict("ok", f"a step ran on {counted(nodes, 'node')}")


def check_mpi(prober: Prober, tested: TestedAllocation) -> Verdict:
    if len(tested["nodes"]) < 2:
        return Verdict("not tried", "the allocation has one node")
    ran = prober.run(scripts.MPI, scripts.MPI_BUILD, scripts.MPI_RANK, nodes=2, ranks_per_node=1)
    if not (found := ran.reports("launcher")):
        return _not_run(ran, "a task on two nodes")
    program, launcher = found[0][0], " ".join(found[0][1:])
    if not launcher:
        return Verdict("not tried", "tasks find no mpirun or mpiexec; `setup` can load one")
    if ran.fault and "attempt to run as root" in ran.output:
        return Verdict("not tried", f"{launcher} refuses to run as root")
    ranks = ran.reports("rank")
    if fault := ran.fault or _misplaced([words[0] for words in ranks], 2, tested):
        advice = "Load the site's MPI in `setup`, and see that the nodes can reach each other."
        return Verdict("failed", ran.explained(f"{launcher} {fault}. {advice}"))
    if program != "built":
        lack = "there is no mpicc" if program == "none" else "mpicc makes no program that runs"
        detail = f"{launcher} started a rank on each of 2 nodes; no MPI call was made, as {lack}"
        return Verdict("ok", ran.explained(detail))
    if any(words[1:] != ["2"] for words in ranks):
        return Verdict(
            "failed",
            f"the ranks that {launcher} started did not find each other, as when mpicc is of "
            "another MPI. Load just one in `setup`.",
        )
    return Verdict("ok", f"{launcher} ran an MPI program across 2 nodes")


def _misplaced(hosts: Sequence[str], wanted: int, tested: TestedAllocation) -> str | None:
    """For a launcher that was to start a rank on each node. Workers may share a host."""
    if len(hosts) != wanted:
        return f"started {counted(len(hosts), 'rank')} in place of {wanted}"
    is_apart = len({node["host"] for node in tested["nodes"]}) == len(tested["nodes"])
    if is_apart and tested["backend"] != "local" and len(set(hosts)) < wanted:
        return f"started its ranks on {', '.join(hosts)}, and not one on each node"
    return None


def _of_node(ran: Ran, kind: str, node: TestedNode) -> list[list[str]]:
    return [words[1:] for words in ran.reports(kind) if words[0] == str(node["worker"])]


def _not_run(ran: Ran, what: str) -> Verdict:
    fault = ran.fault or "did not report from every node"
    return Verdict("failed", ran.explained(f"{what} {fault}. Try the like with `pq run`."))


CHECKS: dict[str, Callable[[Prober, TestedAllocation], Verdict]] = {
    "GPUs": check_gpus,
    "binding": check_binding,
    "scratch": check_scratch,
    "srun": check_srun,
    "MPI": check_mpi,
}
