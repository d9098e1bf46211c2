"""What a step takes of its task: how many ranks on which nodes, with how many CPUs and GPUs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autoalloc.backends.system import host_list
from pilot.worker.wrappers.calling import Failure
from pilot.worker.wrappers.shares import Share
from pilot.worker.wrappers.srun_options import Options


class Step(NamedTuple):
    """Nodes are indexes into the task's shares."""

    required: list[int]  # in the user's order, with any repeats
    allowed: list[int]
    nodes: int
    ranks: int
    cpus_per_rank: int  # 0 if its ranks share out all that the task has on their node
    gpus_per_node: int | None  # None for all
    gpus_per_rank: int
    waits: bool  # until other steps have given back what it needs
    patience: float = math.inf  # for how long it waits, in seconds

    def ranks_on(self, position: int) -> int:
        """On the n-th of its nodes. Slurm gives the first ones any remainder."""
        return self.ranks // self.nodes + (position < self.ranks % self.nodes)

    def gpus_on(self, position: int) -> int | None:
        return self.ranks_on(position) * self.gpus_per_rank or self.gpus_per_node


def plan_step(options: Options, shares: Sequence[Share], is_of_script: bool) -> Step:
    """A batch script's step gets what Slurm would give it. Others may also overcommit CPUs."""
    required, allowed = _nodes_named(options, shares)
    nodes, ranks = _counts(options, shares, required, allowed, is_of_script)
    gpus = _gpus_per_node(options, nodes, only_typed=True)
    per_rank = 0 if gpus is not None else options.number("gpus-per-task") or 0
    most_ranks = math.ceil(ranks / nodes)
    most_gpus = max(len(shares[node].gpus) for node in allowed)
    if max(gpus or 0, per_rank * (most_ranks if is_of_script else 1)) > most_gpus:
        raise Failure(
            f"it asks for more GPUs than the task's {most_gpus} per node. Raise its --gpus."
        )
    is_exact = any(options.get(name) is not None for name in ("exact", "exclusive"))
    # Outside a batch script, pq has set SLURM_CPUS_PER_TASK unasked.
    cpus = options.number("cpus-per-task", only_typed=not (is_of_script or is_exact)) or 0
    if not cpus and (per_gpu := options.number("cpus-per-gpu")):
        cpus = per_gpu * (per_rank * most_ranks or gpus or most_gpus) // most_ranks
    cpus = cpus or int(is_exact)
    room = sum(sorted((shares[node].size // (cpus or 1) for node in allowed), reverse=True)[:nodes])
    if is_of_script and ranks > room and options.get("overcommit") is None:
        raise Failure(
            f"More processors requested than permitted: the task has room for {room} such ranks on "
            f"{nodes} of its nodes, not {ranks}."
        )
    is_sized = is_exact or bool(gpus or per_rank) or (is_of_script and bool(cpus))
    waits = is_sized and options.get("overlap") is None
    if is_of_script and gpus is None and not per_rank:
        gpus = _gpus_per_node(options, nodes, only_typed=False)  # it takes as many as the job did
    step = Step(required, allowed, nodes, ranks, cpus, gpus, per_rank, waits)
    if (seconds := options.typed.get("immediate")) is not None:
        return step._replace(patience=int(seconds) if seconds.isdecimal() else 1)
    return step


def _gpus_per_node(options: Options, nodes: int, only_typed: bool) -> int | None:
    per_node, total = (options.number(name, only_typed) for name in ("gpus-per-node", "gpus"))
    return math.ceil(total / nodes) if per_node is None and total is not None else per_node


def _nodes_named(options: Options, shares: Sequence[Share]) -> tuple[list[int], list[int]]:
    known = {share.host.partition(".")[0]: n for n, share in enumerate(shares)}
    known |= {name: n for n, share in enumerate(shares) for name in (share.host, share.node)}
    names = _names(options.typed.get("nodelist", ""))
    if not names and (path := options.get("nodefile")):
        names = _names(path if "/" in path else f"./{path}")
    if foreign := [name for name in names if name not in known]:
        own = ",".join(share.node for share in shares)
        raise Failure(f"{foreign[0]} is not one of the task's nodes, which are {own}.")
    required = [known[name] for name in names]
    excluded = {known.get(name) for name in _names(options.typed.get("exclude", ""))}
    first = options.number("relative") or 0
    allowed = [node for node in range(first, len(shares)) if node not in excluded]
    if not allowed or not set(required) <= set(allowed):
        raise Failure("--exclude or --relative leaves it none of the nodes that it needs.")
    return required or allowed[: "relative" in options.typed], allowed


def _names(text: str) -> list[str]:
    """The nodes in a list, or in the file that it names."""
    if "/" not in text:
        return host_list(text)
    try:
        with open(text) as file:
            return host_list(" ".join(line.partition("#")[0] for line in file))
    except OSError as error:
        raise Failure(f"cannot read {text}: {error.strerror}.") from None


def _counts(
    options: Options,
    shares: Sequence[Share],
    required: list[int],
    allowed: list[int],
    is_of_script: bool,
) -> tuple[int, int]:
    """The step's nodes and ranks, from the command line and else from the task's variables."""
    ranks, named = options.number("ntasks", only_typed=True), len(set(required))
    per_node = options.number("ntasks-per-node", only_typed=True)
    if "arbitrary" in (options.get("distribution") or "") and required:
        ranks = options.number("ntasks") or len(required)
        if ranks > len(required):
            raise Failure(f"its list of nodes has {len(required)} names for {ranks} ranks.")
        return len(set(required[:ranks])), ranks
    least, _, most = options.typed.get("nodes", "").partition("-")
    if "nodes" in options.typed and not (
        least.isdecimal() and (most or least).isdecimal() and int(least)
    ):
        raise Failure(f"--nodes needs a number, not '{options.typed['nodes']}'.")
    if least and int(least) > len(allowed):
        raise Failure(f"it asks for {least} nodes, and can have {len(allowed)} of the task's.")
    nodes = min(int(most or least or options.number("nodes") or len(allowed)), len(allowed))
    nodes = max(nodes, named if not least else 1)
    if ranks is None:
        ranks = _default_ranks(options, shares[allowed[0]], nodes, per_node, is_of_script)
    if not ranks:
        raise Failure("it would start no rank.")
    return min(nodes, ranks), ranks


def _default_ranks(
    options: Options, share: Share, nodes: int, per_node: int | None, is_of_script: bool
) -> int:
    if per_node:
        return per_node * nodes
    if per_gpu := options.number("ntasks-per-gpu", only_typed=True):
        each = options.number("gpus-per-node", only_typed=True) or len(share.gpus)
        return per_gpu * (options.number("gpus", only_typed=True) or each * nodes)
    ranks, per_node = options.number("ntasks"), options.number("ntasks-per-node")
    if per_node and ("nodes" in options.typed or not ranks):
        return per_node * nodes
    if ranks:
        return ranks
    cpus = options.number("cpus-per-task") if is_of_script else None
    return nodes * (max(share.size // cpus, 1) if cpus else 1)
