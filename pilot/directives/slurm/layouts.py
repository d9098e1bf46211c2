"""From sbatch's counts, which are over the whole job, to pq's amounts per node."""

import math
from collections.abc import Mapping
from typing import Any

from pilot.directives.header import Option
from pilot.directives.needs import Layout, Needs, Wish, node_counts
from pilot.directives.slurm.extras import gres_extra, plain_gres
from pilot.directives.slurm.options import COUNTS, GPU_COUNTS, SIZES
from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.options import read_option
from pilot.model.script import Spread
from pilot.model.units import counted, parse_size

_MOST_SIZES = 1000  # of a range of node counts


class Amounts:
    """A script's counts and sizes, by option. `overrides` are pq's own options, which win."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.given: dict[str, int] = {}
        self._sizes: list[int] = []  # the node counts that will do
        self._overrides = overrides

    def read(self, option: Option, needs: Needs) -> None:
        name, value = option.name or "", option.value
        if name == "nodes":
            self._sizes = _sizes(value)
            self.given[name] = self._sizes[0]
        elif name in COUNTS:
            self.given[name] = values.whole(value)
        elif name in SIZES:
            self.given[name] = parse_size(f"{value}M" if value[-1:].isdigit() else value)
        elif name in GPU_COUNTS:
            self.given[name] = _gpu_count(option, value, needs)
        elif name in ("gres", "tres-per-task"):
            for item in value.split(","):
                self._read_item(option, item, needs)
        else:
            self.given[name] = 1

    @property
    def counts_cpus(self) -> bool:
        """Whether anything says how much of a node the script uses."""
        return bool(self.given.keys() & {*COUNTS, *GPU_COUNTS, *SIZES})

    def layouts(self, whole: bool, threads: int) -> list[Layout]:
        """The ways to spread the job, the fewest nodes first."""
        if not self.given:
            return []
        get, tasks, ranks, gpus = self.given.get, *self._totals()
        if nodes := self._override("nodes"):
            counts = [nodes]
        elif self._sizes:
            counts = list(dict.fromkeys(min(size, tasks or size) for size in self._sizes))
        elif tasks and ranks:
            counts = [math.ceil(tasks / ranks)]
        elif gpus and (per_node := get("gpus-per-node")):
            counts = [math.ceil(gpus / per_node)]
        else:
            counts = node_counts(max(tasks, gpus, 1), min(tasks or gpus or 1, gpus or tasks or 1))
        if ranks and tasks > ranks * counts[-1] and not nodes:
            raise Refused(
                f"{tasks} tasks do not fit on {counted(counts[-1], 'node')} at {ranks} each. "
                "Change the counts."
            )
        counts = [count for count in counts if nodes or not ranks or tasks <= ranks * count]
        whole = (whole or "exclusive" in self.given) and "cpus" not in self._overrides
        return [self._layout(count, whole, threads) for count in counts]

    def variables(self) -> dict[str, str | None]:
        """What sbatch sets for these options, and leaves unset without them."""
        given, overrides = self.given, self._overrides
        found: dict[str, str | None] = {}
        has_ranks = any(self._totals()[:2])
        if not has_ranks and (given or not overrides.keys() & {"nodes", "gpus"}):
            found |= {"SLURM_NTASKS": None, "SLURM_NPROCS": None}
        ranks = self._override("ranks_per_node") or given.get("ntasks-per-node")
        found["SLURM_NTASKS_PER_NODE"] = str(ranks) if ranks else None
        if "cpus" not in overrides:
            found["SLURM_CPUS_PER_TASK"] = None  # the job's `env` has it if it is given
        per_task = [
            f"{kind}={given[name]}"
            for kind, name in (("cpu", "cpus-per-task"), ("gres/gpu", "gpus-per-task"))
            if given.get(name) and name[:4] not in overrides
        ]
        found["SLURM_TRES_PER_TASK"] = ",".join(per_task) or None
        if given.get("gpus-per-node") and "gpus" not in overrides:
            found["SLURM_PQ_GRES"] = f"gpu:{given['gpus-per-node']}"  # for the srun wrapper
        for name in ("cpus-per-gpu", "ntasks-per-gpu", "overcommit"):
            if name in given:
                found[_variable(name)] = str(given[name])
        ways = read_option("alternatives", overrides.get("alternatives")) or ()
        if not any("mem" in each for each in (overrides, *ways)):
            for name in ("mem-per-cpu", "mem-per-gpu"):
                if given.get(name) and not given.get("mem"):
                    found |= {"SLURM_MEM_PER_NODE": None, _variable(name): _megabytes(given[name])}
        return found

    def _read_item(self, option: Option, item: str, needs: Needs) -> None:
        """Reads `gpu:a100:2` of --gres, or `gres/gpu=1` or `cpu=4` of --tres-per-task."""
        kind, _, rest = plain_gres(item).partition(":")
        per_task = option.name == "tres-per-task"
        if kind.lower() == "gpu":
            name = "gpus-per-task" if per_task else "gpus-per-node"
            self.given[name] = _gpu_count(option, rest, needs)
        elif kind.lower() == "cpu" and per_task:
            self.given["cpus-per-task"] = values.whole(rest)
        elif kind.lower() != "none":
            needs.extras.append(gres_extra(option, item))

    def _override(self, keyword: str) -> int:
        number: int = read_option(keyword, self._overrides.get(keyword)) or 0
        return number

    def _totals(self) -> tuple[int, int, int]:
        """The job's ranks, its ranks per node, and its GPUs. Each is 0 if nothing says."""
        get = self.given.get
        gpus = 0 if "gpus" in self._overrides else get("gpus", 0)
        if ranks := self._override("ranks_per_node"):
            return 0, ranks, gpus
        tasks, ranks = get("ntasks", 0), get("ntasks-per-node", 0)
        if per_gpu := get("ntasks-per-gpu"):
            if per_node := get("gpus-per-node"):
                ranks = ranks or per_node * per_gpu
            elif gpus:
                tasks = tasks or gpus * per_gpu
            elif tasks:
                gpus = math.ceil(tasks / per_gpu)
            else:
                raise Refused("--ntasks-per-gpu needs a number of GPUs or of tasks. Add one.")
        if (per_task := get("gpus-per-task")) and not (tasks or ranks):
            tasks, ranks = gpus // per_task, get("gpus-per-node", 0) // per_task
        return tasks, ranks, gpus

    def _layout(self, nodes: int, whole: bool, threads: int) -> Layout:
        get, tasks, per_node, all_gpus = self.given.get, *self._totals()
        ranks = math.ceil(tasks / nodes) or per_node or 1
        per_rank = 0 if get("gpus-per-node") or all_gpus else get("gpus-per-task", 0)
        gpus = get("gpus-per-node") or math.ceil(all_gpus / nodes) or per_rank * ranks
        for_ranks = (1 if get("overcommit") else ranks) * get("cpus-per-task", 1)
        cpus = max(for_ranks, gpus * get("cpus-per-gpu", 0), get("mincpus", 0))
        cpus = self._override("cpus") or cpus
        mem = get("mem") or get("mem-per-gpu", 0) * gpus
        if not (mem or whole):  # a whole node's CPUs are not known yet
            mem = get("mem-per-cpu", 0) * cpus
        cores = math.ceil(cpus / threads)
        is_own = not self._overrides.keys() & {"cpus", "gpus"}
        spread = Spread(
            ranks=tasks or per_node * nodes,
            fills=not (tasks or per_node or "cpus" in self._overrides),
            cpus_per_rank=0 if "cpus" in self._overrides else get("cpus-per-task", 0),
            trims_cpus=is_own and not whole and cpus == ranks * get("cpus-per-task", 1),
            gpus=all_gpus if is_own and not whole else 0,
            gpus_per_rank=per_rank if is_own and not whole else 0,
            threads=threads,
        )
        options = {
            "nodes": nodes,
            "ranks_per_node": min(ranks, cores),
            "cpus": None if whole else cores,
            "gpus": gpus or None,
            "mem": f"{mem}B" if mem else None,
        }
        return Layout(options, spread, cores, all_gpus="gpus" not in self._overrides)


def _sizes(text: str) -> list[int]:
    """The node counts in `2`, `2-4`, `2,4,8` or `2-8:2`."""
    found: list[int] = []
    for part in text.split(","):
        span, _, step = part.partition(":")
        least, _, most = span.partition("-")
        first = values.whole(least)
        last = values.whole(most or least, first)
        found += range(first, last + 1, values.whole(step or 1))[:_MOST_SIZES]
    return sorted(set(found))


def _gpu_count(option: Option, text: str, needs: Needs) -> int:
    """The GPUs in `2`, `a100:2`, `a100` or an empty text. Any type goes into `needs`."""
    if "," in text:
        raise Refused("pq gives a task one type of GPU. Name only one.")
    model, _, count = text.rpartition(":")
    if not model and not count[:1].isdigit():
        model, count = count, "1"
    if model:
        needs.gpu_type = Wish(option.line, f"the GPU type {model}", (model,))
    return values.count(count)


def _variable(option: str) -> str:
    return f"SLURM_{option.upper().replace('-', '_')}"


def _megabytes(size: int) -> str:
    return str(-(-size >> 20))
