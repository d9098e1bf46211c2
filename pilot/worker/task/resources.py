"""What one run holds on this node: CPUs, processes, a port and a temporary folder."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from autoalloc.backends.slurm.system import node_list_variables
from pilot.hardware.cpus import Core
from pilot.model.job import Template
from pilot.model.units import format_size
from pilot.output.paths import STDERR, STDOUT, STREAMS
from pilot.protocol.messages import Run
from pilot.worker.environment import mpi_variables
from pilot.worker.environment.variables import (
    Setting,
    arguments_for,
    carried_over,
    encoded,
    variables_for,
)
from pilot.worker.io import peer_messages
from pilot.worker.node.cores import thread_ids
from pilot.worker.node.ports import Port
from pilot.worker.node.scratch import remove_tree
from pilot.worker.process import procfs
from pilot.worker.process.child import ChildProcess
from pilot.worker.process.pipes import Pipe, open_pipes
from pilot.worker.process.spawn import Environment, Launch, LaunchError
from pilot.worker.task.interfaces import LaunchRequest, OnExit, OnOutput
from pilot.worker.task.output_files import Output
from pilot.worker.task.services import Services

_HANGING_LAUNCHERS = (b"mpiexec", b"mpirun", b"hydra")


class RunResources:
    """The real `interfaces.Resources`, which describes its methods. `release` must follow."""

    __slots__ = (
        *("_cores", "_cpus", "_holds_cores", "_hostfile", "_port", "_processes", "_run"),
        *("_services", "_setting", "_template", "_tmpdir", "_variables"),
    )

    def __init__(self, services: Services, run: Run, template: Template) -> None:
        self._services, self._run, self._template = services, run, template
        self._processes = services.supervisor.new_process_set()
        self._processes.mem_limit = template.request.mem
        self._cores: Sequence[Core] = ()
        self._holds_cores = False
        self._cpus: Sequence[int] = ()
        self._port: Port | None = None
        self._tmpdir: str | None = None
        self._setting: Setting | None = None
        self._hostfile = ""
        self._variables: Environment = {}

    @property
    def port(self) -> int:
        return self._port.number if self._port else 0

    @property
    def cpu_time(self) -> float:
        return self._processes.cpu_time

    @property
    def peak_mem(self) -> int:
        return self._processes.peak

    def take_cpus(self) -> None:
        """Takes cores for the run. A warm process gets its last ones again, or moves to others."""
        free = self._services.cores
        if not (self._cores and free.take_these(self._cores)):
            self._cores = free.take(self._run.cpus)
            self._cpus = thread_ids(self._cores) if self._cores else ()
            if self._cpus and self._processes.roots:
                procfs.pin(self._processes.scan(), self._cpus)
        self._holds_cores = bool(self._cores)

    def free_cpus(self) -> None:
        if self._holds_cores:
            self._holds_cores = False
            self._services.cores.give_back(self._cores)

    def watch(
        self,
        on_memory_exceeded: Callable[[str], object],
        on_launch_request: Callable[[LaunchRequest], object] | None = None,
    ) -> None:
        self._processes.on_memory_exceeded = lambda: on_memory_exceeded(self._memory_message())
        self._processes.on_launch_request = on_launch_request

    def prepare(self) -> None:
        services, run, template = self._services, self._run, self._template
        try:
            setting = self._setting = services.environments.setting(run, template)
            self._hostfile = setting.files.hostfile
            self._variables = variables_for(run, template, setting)
            if setting.needs_port and not run.node_rank:
                self._port = Port()
                self.set_port(self._port.number)
            if template.tmpdir:
                self._tmpdir = f"{services.environments.node.scratch}/t{run.id}"
                os.makedirs(self._tmpdir, 0o700)
                self._variables[b"TMPDIR"] = os.fsencode(self._tmpdir)
        except OSError as error:
            raise LaunchError(f"prepare {error.filename or 'the task'}", error) from None
        if services.supervisor.steps:
            self.set_srun_lines([self.srun_line()])

    def set_port(self, port: int) -> None:
        given = dict(self._template.env)
        text = given.get("MASTER_PORT", str(port))
        self._variables |= encoded(
            {"MASTER_PORT": text, "PET_MASTER_PORT": given.get("PET_MASTER_PORT", text)}
        )

    def srun_line(self, rank: int | None = None) -> str:
        supervisor, here = self._services.supervisor, self._services.environments.node
        if rank is not None:
            node = self._run.nodes[rank]
            return mpi_variables.srun_share(node.host, here.gpu_variable, node.gpus, (), "")
        mark_file = f"{supervisor.steps}/{self._processes.mark}"
        name = here.own.get("SLURMD_NODENAME", here.host)
        cpus = tuple(self._cpus) or supervisor.spawner.affinity
        line = mpi_variables.srun_share(name, here.gpu_variable, self._run.gpus, cpus, mark_file)
        return f"{line}|{self._tmpdir or ''}"

    def set_srun_lines(self, lines: Sequence[str]) -> None:
        if not self._services.supervisor.steps:
            return  # not under Slurm
        self._variables[b"SLURM_PQ_SHARES"] = os.fsencode(";".join(lines))
        if len(lines) > 1:
            names = [line.partition("|")[0] for line in lines]
            self._variables |= encoded(node_list_variables(names))

    def start_command(
        self,
        on_output: OnOutput,
        on_exit: OnExit,
        output: Output | None = None,
        descriptors: Sequence[int] = (),
    ) -> ChildProcess:
        argv = arguments_for(self._run, self._hostfile)
        pipes, streams = self._open_streams(output, on_output)
        launch = Launch(argv, self._variables, self._template.cwd, (*streams, *descriptors))
        return self._spawn(launch, pipes, on_exit)

    def start_for_launcher(
        self, launch: peer_messages.Launch, on_output: OnOutput, on_exit: OnExit
    ) -> ChildProcess:
        environment = carried_over(launch.environment, self._variables, self._template.tmpdir)
        # Open MPI's helper insists on finding the agent that its arguments name.
        code = launch.code.replace(launch.agent, self._services.environments.node.agent)
        cwd = launch.cwd if os.path.isdir(launch.cwd) else self._template.cwd
        pipes, streams = self._open_streams(None, on_output)
        return self._spawn(
            Launch(["/bin/sh", "-c", code], environment, cwd, streams), pipes, on_exit
        )

    def has_hanging_launcher(self, pid: int) -> bool:
        found = procfs.describe(pid)
        if not found or found.is_zombie or not found.name.startswith(_HANGING_LAUNCHERS):
            return False
        return self._services.supervisor.process_set_of(pid) is self._processes

    def spare_srun(self, is_spared: bool) -> None:
        self._processes.is_ending_elsewhere = is_spared

    def release(self, then: Callable[[], object], gently: bool = False) -> None:
        self._processes.end(partial(self._give_back, then), gently)

    def _open_streams(
        self, output: Output | None, on_output: OnOutput
    ) -> tuple[list[Pipe], list[int]]:
        """Descriptors for stdout and stderr: the output's own files if it has them, else pipes."""
        null = self._services.supervisor.spawner.null
        out = err = None
        piped: Sequence[int] = STREAMS
        if output:
            out, err = output.descriptor(STDOUT, null), output.descriptor(STDERR, null)
            if out is not None and err is not None:
                return [], [out, err]
            piped = [STDOUT] if out is None else []
            piped += [STDERR] if err is None and not output.is_merged else []
        pipes = open_pipes(self._services.loop, piped, on_output)
        out = pipes[0].inlet if out is None else out
        err = pipes[-1].inlet if err is None else err
        return pipes, [out, err]

    def _spawn(self, launch: Launch, pipes: Sequence[Pipe], on_exit: OnExit) -> ChildProcess:
        services = self._services
        if not services.has_folders and not os.path.isdir(launch.cwd):
            home = os.path.expanduser("~")
            launch = launch._replace(cwd=home if os.path.isdir(home) else "/")
            launch.environment[b"PWD"] = os.fsencode(launch.cwd)
        try:
            pid = services.supervisor.spawn(
                self._processes, launch, self._run.job, self._cpus, on_exit
            )
        except LaunchError:
            for pipe in pipes:
                pipe.close()
            raise
        return ChildProcess(pid, pipes)

    def _memory_message(self) -> str:
        return (
            f"It used {format_size(self.peak_mem)} of memory on {self._services.name}; "
            f"--mem allows {format_size(self._processes.mem_limit)}."
        )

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
