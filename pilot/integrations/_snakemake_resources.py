"""What a Snakemake job asks of pq.

The resources of Snakemake's Slurm plugin become the #SBATCH lines that the plugin would pass to
sbatch, so that they mean what they mean in a batch script. The others become keywords.
"""

import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pilot
from pilot.integrations._snakemake_given import PQ_S_PLACE, refuse_unread_gpus, resources_of

# Resources that stand for one option of sbatch, as they are.
_AS_THEY_ARE = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    "qos": "qos",
    "constraint": "constraint",
    "slurm_cluster": "clusters",
    "clusters": "clusters",
    "cluster": "clusters",
}
_OF_THE_SLURM_PLUGIN = frozenset((
    *_AS_THEY_ARE, "cpus_per_task", "cpus_per_gpu", "tasks_per_node", "tasks_per_gpu", "gres",
    "gpu_model", "mem_mb_per_cpu", "slurm_extra",
))  # fmt: skip
_LOOKS_LIKE_A_REQUEST = re.compile(r".*gpu.*|partition|queue|(slurm|pq)_.*")
_ASKS_FOR_GPUS = re.compile(r"-G|--gpus|(.*[=,/])?gpu(:|,|$)")
# What slurm_extra may not set, by sbatch's long and short name, with the way out.
_NOT_EXTRA = (
    ("--array", "-a", "Snakemake submits each job by itself, so leave it out"),
    ("--job-name", "-J", "A job has its rule's name, so leave it out"),
    ("--output", "-o", "Use the rule's `log:`"),
    ("--error", "-e", "Use the rule's `log:`"),
    ("--chdir", "-D", "Use `workdir:`"),
    ("--time", "-t", "Use the resource runtime"),
    ("--mem", None, "Use the resource mem_mb"),
    ("--mem-per-cpu", None, "Use the resource mem_mb_per_cpu"),
    ("--mem-per-gpu", None, "Use the resource mem_mb"),
)


@dataclass
class Request:
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `submit`
    # The words of each #SBATCH line, after the name of the resource that it comes from.
    lines: list[tuple[str, list[str]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [word for _, line in self.lines for word in line]

    def add(self, resource: str, option: str, value: object) -> None:
        if value:
            self.lines.append((resource, [f"--{option}={value}"]))


def request_of(job: Any, wrapper_mb: int) -> Request:
    """`wrapper_mb` is added to a limit on memory. Raises `Refused`."""
    given = resources_of(job)
    request = Request({"alloc": given.get("pq_alloc"), "tags": given.get("pq_tags")})
    if runtime := given.get("runtime"):
        request.options["time"] = f"{runtime}m"
    if not given.get("mem_mb_per_cpu") and (mem := _megabytes(given, "mem_mb", "mem_mib")):
        request.options["mem"] = f"{mem + wrapper_mb}M"
    threads = max(job.threads, 1)
    nodes, tasks = _whole(given, "nodes"), _whole(given, "tasks")
    if given.keys() & _OF_THE_SLURM_PLUGIN or (tasks > 1 and not nodes):
        _add_lines(request, given, threads, job.is_group(), wrapper_mb)
    else:
        gpus = given.get("gpu")
        # Without a number of ranks, pq would count one for each of the threads.
        ranks = math.ceil(tasks / (nodes or 1)) or (1 if nodes and not gpus else None)
        counts = {"nodes": nodes or None, "ranks_per_node": ranks, "cpus": threads * (ranks or 1)}
        request.options |= counts | {"gpus": gpus}
    if not (request.options.get("gpus") or any(map(_ASKS_FOR_GPUS.match, request.words))):
        refuse_unread_gpus(given)
    request.notes += _notes(given)
    return request


def _has_slurm_s_counts(given: dict[str, Any]) -> bool:
    """True if `gpu` counts over all nodes, and `tasks` for each GPU, as in the Slurm plugin.

    For rules that are written for pq, `gpu` counts for each node, and `tasks` over all.
    """
    return bool(given.keys() & _OF_THE_SLURM_PLUGIN) and not given.keys() & PQ_S_PLACE


def _notes(given: dict[str, Any]) -> Iterator[str]:
    for name in filter(_LOOKS_LIKE_A_REQUEST.fullmatch, given):
        if name not in {"gpu", *_OF_THE_SLURM_PLUGIN, *PQ_S_PLACE}:
            yield f"The resource {name} has no effect on pq. It takes gpu, pq_alloc and pq_tags."
    if given.get("gpu") and _whole(given, "nodes") > 1:
        scope = "over all nodes" if _has_slurm_s_counts(given) else "for each node"
        yield f'The resource gpu counts {scope} here. gres="gpu:N" always counts for each node.'


def _add_lines(
    request: Request, given: dict[str, Any], threads: int, is_group: bool, wrapper_mb: int
) -> None:
    for resource, option in _AS_THEY_ARE.items():
        request.add(resource, option, given.get(resource))
    nodes, per_node = _whole(given, "nodes"), _whole(given, "tasks_per_node")
    request.add("nodes", "nodes", nodes)
    request.add("tasks_per_node", "ntasks-per-node", per_node)
    extra = _extra_words(str(given.get("slurm_extra", "")))
    has_gpus = _add_gpus(request, given) or any(re.match(r"(--gres=)?gpu\b", w) for w in extra)

    tasks, per_gpu = _whole(given, "tasks"), _whole(given, "tasks_per_gpu")
    if has_gpus and not request.options.get("gpus"):
        if _has_slurm_s_counts(given) and not (given.get("mpi") or per_node):
            tasks, per_gpu = 0, per_gpu if "tasks_per_gpu" in given else tasks
        request.add("tasks_per_gpu", "ntasks-per-gpu", per_gpu)
    elif has_gpus:  # a share of one
        tasks = tasks or per_gpu * (nodes or 1)
    request.add("tasks", "ntasks", tasks)

    cpus = _whole(given, "cpus_per_task")
    if has_gpus and not cpus and (cpus := _whole(given, "cpus_per_gpu")):
        request.add("cpus_per_gpu", "cpus-per-gpu", cpus)
    else:
        # A group's cpus_per_task leaves out its rules that have only threads.
        cpus = max(cpus, threads) if is_group else cpus or threads
        request.add("cpus_per_task", "cpus-per-task", cpus)
        cpus *= per_node or tasks // (nodes or 1) or 1
    if per_cpu := _megabytes(given, "mem_mb_per_cpu"):
        request.add("mem_mb_per_cpu", "mem-per-cpu", per_cpu + math.ceil(wrapper_mb / cpus))
    if extra:
        request.lines.append(("slurm_extra", extra))


def _add_gpus(request: Request, given: dict[str, Any]) -> bool:
    """Adds gres, gpu and gpu_model. True if they ask for GPUs."""
    gpus, gres = given.get("gpu"), str(given.get("gres", ""))
    model = f"{given['gpu_model']}:" if given.get("gpu_model") else ""
    in_gres = bool(re.search(r"\bgpu\b(?!:0\b)", gres))
    if model and in_gres and not gpus:
        gres = re.sub(r"\bgpu(?::(\d+))?(?=,|$)", lambda m: f"gpu:{model}{m[1] or 1}", gres)
    elif model and not gpus:
        gpus = 1
    request.add("gres", "gres", gres)
    if gpus and not str(gpus).isdecimal():  # sbatch has no share of a GPU
        request.options["gpus"] = gpus
        request.add("gpu_model", "gpus-per-node", model and f"{model}1")
    elif gpus:
        is_total = _has_slurm_s_counts(given) or not _whole(given, "nodes")
        request.add("gpu", "gpus" if is_total else "gpus-per-node", f"{model}{gpus}")
    return bool(gpus) or in_gres


def _extra_words(text: str) -> list[str]:
    try:
        words = shlex.split(text)
        if len(words) == 1 and text[0] in "'\"":  # profiles often quote the whole of it again
            words = shlex.split(words[0])
    except ValueError:
        raise pilot.Refused("slurm_extra: a quote is left open. Close it.") from None
    for word in words:
        start = word.partition("=")[0].lower().replace("_", "-")
        for option, short, way_out in _NOT_EXTRA:
            # sbatch takes the start of an option's name too.
            if word[:2] == short or (len(start) > 3 and option.startswith(start)):
                raise pilot.Refused(f"slurm_extra may not set {option}. {way_out}.")
    return words


def _whole(given: dict[str, Any], name: str) -> int:
    """0 if it is not given. In the Slurm plugin, a negative count says so too."""
    try:
        return max(int(given.get(name, 0)), 0)
    except ValueError:
        raise pilot.Refused(f"The resource {name}={given[name]} is not a whole number.") from None


def _megabytes(given: dict[str, Any], *names: str) -> int:
    for name in names:
        if name in given:
            if not re.fullmatch(r"\d+(\.\d*)?", str(given[name])):
                raise pilot.Refused(f"The resource {name}={given[name]} is not a number of MB.")
            return math.ceil(float(given[name]))
    return 0
