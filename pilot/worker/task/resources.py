"""What one run holds on this node: CPUs, processes, a port and a temporary folder."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from autoalloc.backends.slurm.system import node_list_variables
from pilot.hardware.cpus import Core
from pilot.model.job import Template
from pilot.model.units import format_size
from pilot.protocol.messages import Run
from pilot.worker.environment import mpi_variables
from pilot.worker.environment.variables import Setting, encoded, variables_for
from pilot.worker.node.cores import thread_ids
from pilot.worker.node.ports import Port
from pilot.worker.node.scratch import remove_tree
from pilot.worker.process.spawn import Environment, Launch, LaunchError
from pilot.worker.task.services import Services


class RunResources:
    """Once it is made, `release` must follow."""

    __slots__ = (
        *("_cores", "_port", "_run", "_setting", "_services", "_template", "_tmpdir", "cpus"),
        *("_holds_cores", "processes", "hostfile", "variables"),
    )

    def __init__(self, services: Services, run: Run, template: Template) -> None:
        self._services, self._run, self._template = services, run, template
        self.processes = services.supervisor.new_process_set()
        self.processes.mem_limit = template.request.mem
        self._cores: Sequence[Core] = ()
        self._holds_cores = False
        self.cpus: Sequence[int] = ()
        self._port: Port | None = None
        self._tmpdir: str | None = None
        self._setting: Setting | None = None
        self.hostfile = ""
        self.variables: Environment = {}

    def take_cpus(self) -> None:
        """The same as the last time, if those are free."""
        free = self._services.cores
        if not (self._cores and free.take_these(self._cores)):
            self._cores = free.take(self._run.cpus)
            self.cpus = thread_ids(self._cores) if self._cores else ()
        self._holds_cores = bool(self._cores)

    def free_cpus(self) -> None:
        if self._holds_cores:
            self._holds_cores = False
            self._services.cores.give_back(self._cores)

    def prepare(self) -> None:
        """Sets `variables` and `hostfile`, or raises `LaunchError`."""
        services, run, template = self._services, self._run, self._template
        try:
            setting = self._setting = services.environments.setting(run, template)
            self.hostfile = setting.files.hostfile
            self.variables = variables_for(run, template, setting)
            if setting.needs_port and not run.node_rank:
                self._port = Port()
                self.set_port(self._port.number)
            if template.tmpdir:
                self._tmpdir = f"{services.environments.node.scratch}/t{run.id}"
                os.makedirs(self._tmpdir, 0o700)
                self.variables[b"TMPDIR"] = os.fsencode(self._tmpdir)
        except OSError as error:
            raise LaunchError(f"prepare {error.filename or 'the task'}", error) from None
        if services.supervisor.steps:
            self.set_srun_lines([self.srun_line()])

    @property
    def port(self) -> int:
        return self._port.number if self._port else 0

    def set_port(self, port: int) -> None:
        given = dict(self._template.env)
        text = given.get("MASTER_PORT", str(port))
        self.variables |= encoded(
            {"MASTER_PORT": text, "PET_MASTER_PORT": given.get("PET_MASTER_PORT", text)}
        )

    def srun_line(self) -> str:
        services = self._services
        here, mark_file = (
            services.environments.node,
            f"{services.supervisor.steps}/{self.processes.mark}",
        )
        name = here.own.get("SLURMD_NODENAME", here.host)
        cpus = tuple(self.cpus) or services.supervisor.spawner.affinity
        line = mpi_variables.srun_share(name, here.gpu_variable, self._run.gpus, cpus, mark_file)
        return f"{line}|{self._tmpdir or ''}"

    def set_srun_lines(self, lines: Sequence[str]) -> None:
        """Of all nodes, in their order."""
        self.variables[b"SLURM_PQ_SHARES"] = os.fsencode(";".join(lines))
        if len(lines) > 1:
            names = [line.partition("|")[0] for line in lines]
            self.variables |= encoded(node_list_variables(names))

    def spawn(
        self,
        argv: Sequence[str],
        descriptors: Sequence[int],
        on_exit: Callable[[int], object],
        environment: Environment | None = None,
        cwd: str | None = None,
    ) -> int:
        """With the run's own environment and folder, unless others are given."""
        environment = self.variables if environment is None else environment
        cwd = cwd or self._template.cwd
        if not self._services.has_folders and not os.path.isdir(cwd):
            home = os.path.expanduser("~")
            cwd = home if os.path.isdir(home) else "/"
            environment[b"PWD"] = os.fsencode(cwd)
        launch = Launch(argv, environment, cwd, descriptors)
        return self._services.supervisor.spawn(
            self.processes, launch, self._run.job, self.cpus, on_exit
        )

    def describe_memory_excess(self) -> str:
        return (
            f"It used {format_size(self.processes.peak)} of memory on "
            f"{self._services.environments.node.host}; "
            f"--mem allows {format_size(self.processes.mem_limit)}."
        )

    def release(self, then: Callable[[], object], gently: bool = False) -> None:
        """Ends all its processes. Only then is the rest given back."""
        self.processes.end(partial(self._give_back, then), gently)

    def _give_back(self, then: Callable[[], object]) -> None:
        self.free_cpus()
        if self._port:
            self._port.release()
        if self._run.nodes and self._setting:
            self._services.environments.discard(self._setting)
        if self._tmpdir:
            self._services.loop.in_thread(partial(remove_tree, self._tmpdir), lambda _: then())
        else:
            then()
