"""A Hydra launcher: each run of a sweep is one task.

Hydra imports this whenever any application starts, so the client is loaded only for a sweep.
"""

import logging
import os
import sys
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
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
from pilot.integrations._executors import Executors, failure_of
from pilot.integrations._hydra_options import LauncherOptions, Request, request_of

__all__ = ["LauncherOptions", "TaskLauncher"]

log = logging.getLogger(__name__)

# What the job that waits for a run shares with it, so that both start in the same allocation.
_PLACE = (
    *("alloc", "tags", "not_tags", "nodes", "cpus", "gpus", "mem", "resources", "ranks_per_node"),
    *("time", "min_time", "alternatives", "priority", "campaign", "no_check"),
)


class TaskLauncher(Launcher):
    def __init__(self, **_options: Any) -> None:
        """Ignores the options: each run's config gives them, as they may use swept values."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context = hydra_context
        self._function = task_function
        self._config = config
        self._waited_for: set[str] = set()  # later batches do not wait for the same again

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
            if config.hydra.launcher.get("cwd") is not None:
                config.hydra.sweep.dir = os.path.abspath(config.hydra.sweep.dir)
        return config

    def _run_all(self, configs: list[DictConfig], output: str) -> list[JobReturn]:
        files = {"stdout": f"{output}.out", "stderr": f"{output}.err"}
        requests = [request_of(config.hydra.launcher) for config in configs]
        for request, config in zip(requests, configs, strict=True):
            if "key" in request.options:
                _forget_time(config)
        function = partial(_run, Singleton.get_state(), self._context, self._function)
        name = self._config.hydra.job.name
        futures: dict[int, Future[Any]] = {}
        with (
            pilot.Client() as client,
            closing(Executors(client, name)) as executors,
            closing(self._as_ready(client, requests)) as ready,
        ):
            for index, error in ready:
                if error:
                    futures[index] = Future()
                    futures[index].set_exception(error)
                else:
                    options, _, stdin = requests[index]
                    futures[index] = executors.submit(
                        files | options, function, configs[index], stdin
                    )
            return [_result(futures[index], config) for index, config in enumerate(configs)]

    def _as_ready(
        self, client: "pilot.Client", requests: list[Request]
    ) -> Generator[tuple[int, Exception | None], None, None]:
        """Yields each run's index once it may start, or with the reason why it never will.

        An executor takes no `after`, `hold` or `begin`, so a job that does nothing waits instead.
        """
        waiting: dict[str, list[int]] = {}
        ready = []
        for index, request in enumerate(requests):
            if request.waits and repr(request.waits) not in self._waited_for:
                waiting.setdefault(repr(request.waits), []).append(index)
            else:
                ready.append(index)
        name = f"{self._config.hydra.job.name}-start"
        descriptions = [_gate(requests[indexes[0]]) for indexes in waiting.values()]
        jobs = client.submit_many(descriptions, name=name, stdout="none", stderr="none")
        gates = dict(zip(jobs, waiting, strict=True))
        try:
            for job, waits in gates.items():
                log.info(
                    "%d runs start after job %d, which has %s", len(waiting[waits]), job.id, waits
                )
            yield from ((index, None) for index in ready)
            for job in client.as_completed(jobs):
                waits, error = gates.pop(job), None
                if job.state == "finished":
                    self._waited_for.add(waits)
                else:
                    error = pilot.PilotError(f"The run did not start.\n{job.why()}")
                yield from ((index, error) for index in waiting[waits])
        finally:
            with suppress(pilot.ServerUnavailable):
                for job in gates:
                    job.cancel()


def _forget_time(config: DictConfig) -> None:
    """A config remembers when its sweep began, so it would never equal that of an earlier sweep."""
    values: Any = OmegaConf.to_container(config, resolve=False)
    del values["hydra"]["run"]  # a sweep does not use it
    if "${now:" in str(values):
        raise pilot.Refused(
            "With hydra.launcher.key, runs must be the same in each sweep, but the config holds "
            "${now:...}, as hydra.sweep.dir does by default. Give values that stay, as in "
            "hydra.sweep.dir=scan."
        )
    OmegaConf.get_cache(config).pop("now", None)


def _gate(request: Request) -> dict[str, Any]:
    place = {key: request.options[key] for key in _PLACE if key in request.options}
    return {"command": ["true"], **place, **request.waits}


def _run(
    singletons: Any,
    context: HydraContext,
    function: TaskFunction,
    config: DictConfig,
    stdin: str | None = None,
) -> JobReturn:
    """Runs one configuration of the sweep, on a worker. Stored calls name this function."""
    Singleton.set_state(singletons)
    setup_globals()
    with _input_from(stdin) if stdin else nullcontext():
        result = run_job(
            task_function=function,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=context,
        )
    result.return_value  # noqa: B018  Raises if the run failed, so that its task fails too.
    return result


@contextmanager
def _input_from(path: str) -> Iterator[None]:
    """For the run and the programs that it starts."""
    with open(path) as file:
        before, descriptor = sys.stdin, os.dup(0)
        os.dup2(file.fileno(), 0)
        sys.stdin = file
        try:
            yield
        finally:
            sys.stdin = before
            os.dup2(descriptor, 0)
            os.close(descriptor)


def _result(future: Future[Any], config: DictConfig) -> JobReturn:
    """A run's result. A failure is returned, not raised, so that the sweeper can judge it."""
    if (error := failure_of(future)) is None:
        found = future.result()
        first: JobReturn = found[0] if isinstance(found, list) else found  # with `each_rank`
        return first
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
