"""The keys of `hydra.launcher`, and what they mean to pq.

Hydra imports this whenever any application starts, so it does not load the client.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

import pilot


@dataclass
class LauncherOptions:
    """The options of `Client.submit` and `Client.executor`, whose values pq checks."""

    _target_: str = "hydra_plugins.pq_launcher.PqLauncher"

    alloc: Any = None
    tags: Any = None
    not_tags: Any = None
    nodes: Any = None
    cpus: Any = None
    gpus: Any = None
    mem: Any = None
    resources: Any = None
    ranks_per_node: Any = None
    alternatives: Any = None
    time: Any = None
    min_time: Any = None
    signal: Any = None
    grace: Any = None
    max_parallel: Any = None
    max_per_node: Any = None
    max_fails: Any = None
    retries: Any = None
    max_restarts: Any = None
    name: Any = None
    campaign: Any = None
    priority: Any = None
    cwd: Any = None
    env: Any = None
    clean_env: Any = None
    tmpdir: Any = None
    stdin: Any = None
    stdout: Any = None
    stderr: Any = None
    no_check: Any = None
    after: Any = None
    after_any: Any = None
    hold: Any = None
    begin: Any = None
    notify: Any = None
    key: Any = None
    initializer: Any = None
    initargs: Any = None
    each_rank: Any = None
    show_output: Any = None

    # These are here only to be refused with a reason.
    array: Any = None
    each_line: Any = None
    from_json: Any = None
    after_each: Any = None
    each_node: Any = None

    # An amount "per task" is for all of a run's nodes together.
    nodes_per_task: int | None = None
    cpus_per_task: int | None = None
    gpus_per_task: float | None = None
    mem_per_task: str | None = None
    resources_per_task: dict[str, float] = field(default_factory=dict)
    time_per_task: str | None = None
    retries_per_task: int | None = None
    max_tasks_per_node: int | None = None
    max_tasks_at_once: int | None = None


_PER_TASK = {
    "nodes_per_task": "nodes",  # first, since the amounts are spread over them
    "cpus_per_task": "cpus",
    "gpus_per_task": "gpus",
    "mem_per_task": "mem",
    "resources_per_task": "resources",
    "time_per_task": "time",
    "retries_per_task": "retries",
    "max_tasks_per_node": "max_per_node",
    "max_tasks_at_once": "max_parallel",
}
_SWEEP_INSTEAD = (
    "the sweep decides which runs there are. Sweep over a value, as in seed='range(8)'."
)
_REFUSED = {
    "array": _SWEEP_INSTEAD,
    "each_line": _SWEEP_INSTEAD,
    "from_json": _SWEEP_INSTEAD,
    "after_each": "runs are no array. Give each run its parent, as in after='12.${seed}'.",
    "each_node": "a run is a function call. Give each_rank=true and ranks_per_node=1.",
}
_WAITS = ("after", "after_any", "hold", "begin")


class Request(NamedTuple):
    options: dict[str, Any]  # of the executor
    waits: dict[str, Any]  # of `submit`: what must happen before the run may start
    stdin: str | None


def request_of(launcher: DictConfig) -> Request:
    given: Any = OmegaConf.to_container(launcher, resolve=True)
    options = {key: value for key, value in given.items() if value not in (None, {})}
    del options["_target_"]
    for key in options.keys() & _REFUSED.keys():
        if options.pop(key) is not False:
            raise pilot.Refused(f"hydra.launcher.{key} cannot apply: {_REFUSED[key]}")
    for key, keyword in _PER_TASK.items():
        if key in options:
            if keyword in options:
                raise pilot.Refused(f"hydra.launcher has both {key} and {keyword}. Give one.")
            options[keyword] = _per_node(keyword, options.pop(key), options.get("nodes", 1))
    if isinstance(options.get("initializer"), str):
        options["initializer"] = get_method(options["initializer"])
    stdin = options.pop("stdin", None)
    if stdin is not None and (stdin == "-" or re.search(r"\{\w+\}", str(stdin))):
        raise pilot.Refused(
            f"hydra.launcher.stdin cannot be {stdin}. Name a file, as in stdin='in.${{seed}}'."
        )
    waits = {key: options.pop(key) for key in _WAITS if key in options}
    waits = {key: value for key, value in waits.items() if value is not False and value != []}
    for key in waits.keys() & {"after", "after_any"}:
        parents = waits[key] if isinstance(waits[key], list) else [waits[key]]
        if any(isinstance(parent, float) for parent in parents):
            raise pilot.Refused(
                f"hydra.launcher.{key} was read as a number, in which .1 equals .10. "
                f"""Quote a task, as in "hydra.launcher.{key}='12.3'"."""
            )
    return Request(options, waits, None if stdin is None else str(stdin))


def _per_node(keyword: str, amount: Any, nodes: Any) -> Any:
    nodes = int(float(nodes)) if re.fullmatch(r"\d+(\.0)?", str(nodes)) else 1
    if nodes <= 1:
        return amount
    if keyword in ("cpus", "gpus"):
        if amount % nodes:
            raise pilot.Refused(
                f"{keyword}_per_task={amount:g} cannot be spread evenly over {nodes} nodes. "
                f"Give a multiple of {nodes}."
            )
        return amount // nodes
    if keyword == "mem":
        size = re.compile(r"(\d*\.?\d+)\s*([A-Za-z]+)")
        return size.sub(lambda found: f"{float(found[1]) / nodes:f}{found[2]}", amount)
    if keyword == "resources":
        return {name: each / nodes for name, each in amount.items()}
    return amount
