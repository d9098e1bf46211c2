"""From the resource keys of Parsl's own executors to pq's options."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from parsl.executors.errors import InvalidResourceSpecification

from pilot.integrations._parsl_app import Setup

# Each key, and the one that is read in its place.
_SYNONYMS = {
    "cores": "cpus",
    "num_nodes": "nodes",
    "run_dir": "cwd",
    "environment": "env",
    "cores_per_rank": "cores_per_task",
    "gpus_per_rank": "gpus_per_task",
    "ngpus_per_process": "gpus_per_task",
    "mem_per_rank": "memory",
}
_IN_SECONDS = {"running_time_min": "min_time", "timeout": "time"}
_PER_PROCESS = ("num_tasks", "cores_per_task", "gpus_per_task")
_ONLY_ONE = ("ranks", "ppn", "nnodes")
_HINTS = ("category", "exec_mode")  # TaskVine's, which change no result

_ON_EACH_RANK = "To run the app on each of several ranks, give num_tasks, or each_rank=True."
_REASONS = {
    "name": "pq names the jobs after the label.",
    "cpu_affinity gpu_affinity slots": "pq chooses an app's cores and GPUs. Give cpus and gpus.",
    "use_mpi": f"pq passes no communicator to an app. {_ON_EACH_RANK}",
    "lfs_per_rank": "pq counts local disk only as one of a queue's `resources`. Ask for that.",
    "sandbox": "pq has no pilot's sandbox. Give cwd, or tmpdir=True.",
    "named_env": "Apps run in your Python environment. Start the program in the one they need.",
    "pre_launch pre_exec pre_exec_sync post_launch post_exec": (
        "pq runs nothing around an app. Put these lines in the app, or in the queue's `setup`."
    ),
    "input_staging output_staging stage_on_error cleanup": (
        "pq moves no files. Use Parsl's inputs and outputs, with storage_access."
    ),
    "pilot partition user_endpoint_config": "The queue file describes allocations. Give alloc.",
    "restartable": "Give max_restarts.",
    "startup_timeout": "pq limits only the time that an app runs. Give time.",
    "threading_type gpu_type": "pq sets OMP_NUM_THREADS and the GPUs' variable. Leave it out.",
    "cpu_processes cpu_process_type cpu_threads cpu_thread_type gpu_processes gpu_process_type "
    "gpu_threads gpu_thread_type lfs_per_process mem_per_process": (
        "RADICAL-Pilot has replaced it. Give num_tasks, cores_per_rank, gpus_per_rank or memory."
    ),
    "uid mode executable arguments info_pattern code function args kwargs command metadata "
    "services scheduler worker_file worker_class raptor_id raptor_file raptor_class": (
        "It says how RADICAL-Pilot starts a task, and pq calls the app itself. Leave it out."
    ),
}
_REFUSED = {key: reason for keys, reason in _REASONS.items() for key in keys.split()}

# Python and Parsl take about 60 MB before an app begins, so a small `memory` gets this on top.
# Large ones stay as they are, since they are chosen to fill a node.
_OWN_MEGABYTES, _LARGE_MEGABYTES = 128, 1024


class Request(NamedTuple):
    options: dict[str, Any]
    setup: Setup
    only_first_rank: bool  # the app runs on each rank, and its result is the first one's


def renamed(specification: Mapping[str, Any]) -> dict[str, Any]:
    """With one key for each meaning, so that an app's keys can override the executor's."""
    found: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for key, value in specification.items():
        if key in _REFUSED:
            raise InvalidResourceSpecification({key}, _REFUSED[key])
        keyword, value = _translated(key, value)
        if keyword in given_as:
            keys = {key, given_as[keyword]}
            raise InvalidResourceSpecification(keys, "They mean the same. Give one.")
        if keyword:
            found[keyword], given_as[keyword] = value, key
    return found


def _translated(key: str, value: Any) -> tuple[str, Any]:
    """The keyword is empty if the key asks for nothing."""
    keyword = _SYNONYMS.get(key, key)
    if key in _HINTS:
        return "", None
    if key in _ONLY_ONE:
        if value not in (None, 1):
            reason = f"pq takes only 1, as it starts ranks in another way. {_ON_EACH_RANK}"
            raise InvalidResourceSpecification({key}, reason)
        return "", None
    if key == "tags" and isinstance(value, Mapping):
        reason = "pq's tags are names that a node must have. It cannot keep apps together."
        raise InvalidResourceSpecification({key}, reason)
    if key in _IN_SECONDS:
        seconds = _amount(key, value)
        return _IN_SECONDS[key], f"{seconds:f}s" if seconds else None
    if keyword == "memory":
        size = _amount(key, value)
        size = size and max(size, min(size + _OWN_MEGABYTES, _LARGE_MEGABYTES))
        return "mem", f"{size:f}M" if size else None
    return keyword, value


def request_of(defaults: Mapping[str, Any], given: Mapping[str, Any], launcher: str) -> Request:
    """From the executor's `renamed` options and an app's own specification."""
    own = renamed(given)
    options = {key: value for key, value in {**defaults, **own}.items() if value is not None}
    only_first_rank = False
    if options.keys() & _PER_PROCESS:
        only_first_rank = _spread_processes(options, own)
    setup = Setup(
        variables={f"PARSL_{key.upper()}": str(value) for key, value in given.items()},
        kept=tuple(options.get("env") or ()),
        launcher=launcher,
        launcher_options=str(options.pop("launcher_options", "")),
        ranks=_spread_ranks(options, own),
        disk=_amount("disk", options.pop("disk", 0)),
        raises=bool(options.get("each_rank") or options.get("key")),
    )
    return Request(options, setup, only_first_rank)


def _ranks_per_node(options: Mapping[str, Any], own: Mapping[str, Any]) -> int:
    """From MPIExecutor's keys, of which the app's own win. 0 if there are none."""
    is_overruled = own.get("num_ranks") is not None and "ranks_per_node" not in own
    if options.get("ranks_per_node") and not is_overruled:
        return _count("ranks_per_node", options["ranks_per_node"])
    if "num_ranks" not in options:
        return 0
    nodes = _count("num_nodes", options.get("nodes", 1))
    return math.ceil(_count("num_ranks", options["num_ranks"]) / nodes)


def _spread_ranks(options: dict[str, Any], own: Mapping[str, Any]) -> int | None:
    """Replaces MPIExecutor's `num_ranks` by a shape that holds them, and returns it."""
    if "num_ranks" not in options:
        return None
    each = options["ranks_per_node"] = _ranks_per_node(options, own)
    ranks = _count("num_ranks", options.pop("num_ranks"))
    nodes = _count("num_nodes", options.get("nodes", 1))
    if ranks > nodes * each:
        reason = f"{ranks} ranks at {each} per node need num_nodes={math.ceil(ranks / each)}."
        raise InvalidResourceSpecification({"num_ranks", "ranks_per_node"}, reason)
    if options.get("each_rank") and ranks != nodes * each:
        reason = f"The app would run on all {nodes * each} ranks. Give that as num_ranks."
        raise InvalidResourceSpecification({"num_ranks", "each_rank"}, reason)
    return ranks


def _spread_processes(options: dict[str, Any], own: Mapping[str, Any]) -> bool:
    """Replaces Flux's amounts per process by amounts per node. True if there are several."""
    replaced = {"cpus": "cores_per_task", "gpus": "gpus_per_task", "ranks_per_node": "num_tasks"}
    for keyword, key in (*replaced.items(), ("num_ranks", "num_tasks")):
        if keyword in own and key in own:
            raise InvalidResourceSpecification({keyword, key}, "They overlap. Give one.")
    if "nodes" in options and not options["nodes"]:  # Flux's way to leave it open
        del options["nodes"]
    given = {key: options.pop(key) for key in _PER_PROCESS if key in options}
    nodes = _count("num_nodes", options.get("nodes", 1))
    ranks = None if "num_tasks" in given else _ranks_per_node(options, own)
    processes = nodes * ranks if ranks else _count("num_tasks", given.get("num_tasks", 1))
    each, rest = divmod(processes, nodes)
    if rest:
        reason = f"pq starts equally many on each node. Give a multiple of {nodes} as num_tasks."
        raise InvalidResourceSpecification({"num_tasks", "num_nodes"}, reason)
    if "cpus" not in own and ("cores_per_task" in given or "cpus" not in options):
        options["cpus"] = each * _count("cores_per_task", given.get("cores_per_task", 1))
    if "gpus" not in own and "gpus_per_task" in given:
        options["gpus"] = each * _amount("gpus_per_task", given["gpus_per_task"])
    if ranks or processes == 1:  # an MPI app starts its ranks by itself
        return False
    only_first_rank = not options.get("each_rank")
    options.update(ranks_per_node=each, each_rank=True)
    return only_first_rank


def number(key: str, value: Any) -> float:
    try:
        found = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if math.isnan(found):
        raise InvalidResourceSpecification({key}, f"{value!r} is not a number.")
    return found


def _amount(key: str, value: Any) -> float:
    found = 0 if value is None else number(key, value)
    if not 0 <= found < math.inf:
        raise InvalidResourceSpecification({key}, f"{value!r} is not an amount. Give 0 or more.")
    return found


def _count(key: str, value: Any) -> int:
    found = number(key, value)
    if found < 1 or not found.is_integer():
        raise InvalidResourceSpecification({key}, f"{value!r} is not a whole number from 1 up.")
    return int(found)
