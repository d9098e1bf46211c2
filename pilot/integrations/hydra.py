"""A Hydra launcher: each run of a sweep is one task.

Hydra imports this whenever any application starts, so the client is loaded only for a sweep.
"""

import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import (
    JobReturn,
    JobStatus,
    configure_log,
    filter_overrides,
    run_job,
    setup_globals,
)
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

import pilot

log = logging.getLogger(__name__)


@dataclass
class LauncherOptions:
    """The keys of `hydra.launcher`. An amount "per task" is for all of a run's nodes together."""

    _target_: str = "hydra_plugins.pq_launcher.PqLauncher"
    alloc: Any = None  # a name or a list, like `tags` and `not_tags`
    tags: Any = None
    not_tags: Any = None
    nodes_per_task: int | None = None
    cpus_per_task: int | None = None
    gpus_per_task: float | None = None
    mem_per_task: str | None = None
    resources_per_task: dict[str, float] = field(default_factory=dict)
    time_per_task: str | None = None
    retries_per_task: int | None = None
    max_tasks_per_node: int | None = None
    max_tasks_at_once: int | None = None


class TaskLauncher(Launcher):
    def __init__(self, **_options: Any) -> None:
        """Ignores the options: each run's config gives them, as they may use swept values."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context = hydra_context
        self._function = task_function
        self._config = config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        """Returns when every run has ended, with the results in the order given."""
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        sweep_dir = os.path.abspath(self._config.hydra.sweep.dir)
        os.makedirs(sweep_dir, exist_ok=True)
        log.info("Launching %d runs with pq, in %s", len(job_overrides), sweep_dir)
        configs = [self._config_of(*run) for run in enumerate(job_overrides, initial_job_idx)]
        try:
            return self._run_all(configs, f"{sweep_dir}/.pq/{{job}}.{{task}}")
        except pilot.PilotError as error:
            raise CompactHydraException(f"pq: {error}") from None

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        log.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _run_all(self, configs: list[DictConfig], output: str) -> list[JobReturn]:
        from pilot.integrations._executors import Executors

        files = {"stdout": f"{output}.out", "stderr": f"{output}.err"}
        requests = [_options_of(config.hydra.launcher) | files for config in configs]
        run = partial(_run, Singleton.get_state(), self._context, self._function)
        name = self._config.hydra.job.name
        with pilot.Client() as client, closing(Executors(client, name)) as executors:
            futures = [
                executors.submit(options, partial(run, config))
                for options, config in zip(requests, configs, strict=True)
            ]
            return list(map(_result, futures, configs))


def _options_of(launcher: DictConfig) -> dict[str, Any]:
    """The launcher's options as `Client.executor` takes them, with amounts per node."""
    given: Any = OmegaConf.to_container(launcher, resolve=True)
    nodes = given["nodes_per_task"]
    options = {
        "alloc": given["alloc"],
        "tags": given["tags"],
        "not_tags": given["not_tags"],
        "cpus": given["cpus_per_task"],
        "gpus": given["gpus_per_task"],
        "mem": given["mem_per_task"],
        "resources": given["resources_per_task"],
        "time": given["time_per_task"],
        "retries": given["retries_per_task"],
        "max_per_node": given["max_tasks_per_node"],
        "max_parallel": given["max_tasks_at_once"],
        "nodes": nodes,
    }
    if nodes is None or nodes <= 1:
        return options
    for keyword in ("cpus", "gpus"):
        if amount := options[keyword]:
            if amount % nodes:
                raise pilot.Refused(
                    f"{keyword}_per_task={amount:g} cannot be spread evenly over "
                    f"nodes_per_task={nodes}. Give a multiple of {nodes}."
                )
            options[keyword] = amount // nodes
    if size := re.fullmatch(r"(\d*\.?\d+)\s*([A-Za-z]+)", (options["mem"] or "").strip()):
        options["mem"] = f"{float(size[1]) / nodes:f}{size[2]}"
    options["resources"] = {name: each / nodes for name, each in options["resources"].items()}
    return options


def _run(
    singletons: Any, context: HydraContext, function: TaskFunction, config: DictConfig
) -> JobReturn:
    """Runs one configuration of the sweep, on a worker."""
    Singleton.set_state(singletons)
    setup_globals()
    result = run_job(
        task_function=function,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    result.return_value  # noqa: B018  Raises if the run failed, so that its task fails too.
    return result


def _result(future: Future[JobReturn], config: DictConfig) -> JobReturn:
    """A run's result. A failure is returned, not raised, so that the sweeper can judge it."""
    try:
        return future.result()
    except CancelledError:
        error: Exception = pilot.PilotError(f"Run #{config.hydra.job.num} was canceled.")
    except Exception as raised:
        error = raised
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)
    result = JobReturn(
        overrides=overrides,
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    result.return_value = error
    return result
