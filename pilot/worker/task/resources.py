"""What one run holds on this node: CPUs, processes, a port and folders."""

from __future__ import annotations  # or each task would evaluate those of inner functions

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autoalloc.backends.slurm.system import node_list_variables
from autoalloc.backends.system import Period
from pilot.hardware.cpus import Core
from pilot.model import placeholders
from pilot.model.errors import Refused
from pilot.model.job import Template
from pilot.model.scratch import unset_scratch_warning
from pilot.model.script import TO_ALL, TO_GROUP, TO_SHELL, TO_STEPS
from pilot.output.paths import STDERR
from pilot.protocol.interactive import Terminal
from pilot.protocol.messages import Run
from pilot.worker.environment import mpi_variables
from pilot.worker.environment.hostfiles import parts_of
from pilot.worker.environment.login_shell import with_prelude
from pilot.worker.environment.script_start import start_for
from pilot.worker.environment.variables import Setting, arguments_for, carried_over, encoded
from pilot.worker.io import peer_messages
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch
from pilot.worker.node.cores import thread_ids
from pilot.worker.node.ports import Port
from pilot.worker.process import procfs
from pilot.worker.process.attached import AttachedProcess
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.process.spawn import Environment, Launch
from pilot.worker.task.agent_server import AgentRequest, launcher_s_limits
from pilot.worker.task.children import ChildLaunch, start_attached, start_child
from pilot.worker.task.files import RunFiles, make_job_id_folders
from pilot.worker.task.interfaces import (
    Child,
    Done,
    LaunchRequest,
    OnExit,
    OnOutput,
    OnTrouble,
    Started,
)
from pilot.worker.task.output import Output
from pilot.worker.task.output_files import path_for
from pilot.worker.task.own_requests import OwnRequests
from pilot.worker.task.services import Services
from pilot.worker.wrappers.shares import ELSEWHERE, UNDER_SLURM, Share

_HANGING_LAUNCHERS = (b"mpiexec", b"mpirun", b"hydra")


class RunResources:
    """The real `interfaces.Resources`, which describes its methods. `release` must follow."""

    __slots__ = (
        *("_began", "_command", "_cores", "_cpus", "_cwd", "_files", "_holds_cores", "_is_near"),
        *("_moves", "_port", "_processes", "_run", "_services", "_setting", "_template"),
        *("_find_command", "_steps", "_tmpdir", "_variables", "_waiter", "_waits"),
    )

    def __init__(
        self,
        services: Services,
        run: Run,
        template: Template,
        moves: bool = False,
        find_command: Callable[[], tuple[str, ...]] | None = None,
    ) -> None:
        """`moves` is for a warm process, which may get other CPUs for each of its runs.

        `find_command` takes the place of the run's own command, and may block.
        """
        self._find_command, self._waits = find_command, services.supervisor.waits
        self._waiter = run.id  # under which its waits go
        self._steps: Counter[str] | None = None  # see `OwnRequests.steps`
        self._services, self._run, self._template, self._moves = services, run, template, moves
        processes = self._processes = services.supervisor.new_process_set(run)
        processes.mem_limit, processes.cpus = template.request.mem, run.cpus
        processes.gpu_parts = template.request.gpus
        processes.grace = services.grace if template.grace is None else template.grace
        self._cwd = template.cwd
        if template.placeholders:
            self._cwd = placeholders.folder(template.cwd, run.task, run.entry)
        self._began = time.time()
        self._cores: Sequence[Core] = ()
        self._holds_cores = self._is_near = False
        self._cpus: tuple[int, ...] = ()
        self._port: Port | None = None
        self._tmpdir = ""
        self._files = RunFiles(services.environments.node.scratch, run.id)
        self._setting: Setting | None = None
        self._variables: Environment = {}
        self._command: Child | None = None

    @property
    def processes(self) -> ProcessSet:
        return self._processes

    @property
    def port(self) -> int:
        return self._port.number if self._port else 0

    @property
    def cpu_time(self) -> float:
        return self._processes.cpu_time

    @property
    def peak_mem(self) -> int:
        return self._processes.peak

    @property
    def grace(self) -> float:
        return self._processes.grace

    def take_cpus(self) -> None:
        """Takes cores for the run. A warm process gets its last ones again, or moves to others."""
        free, run = self._services.cores, self._run
        if not (self._cores and free.take_these(self._cores, run.zones)):
            count, gpus = run.cpus, run.gpus
            if script := self._template.script:  # this node may have fewer ranks than the first
                own = parts_of(run, self._template, "")[run.node_rank]
                count, gpus = -(-own.cpus // script.spread.threads), own.gpus
            near = self._services.environments.cpus_near(gpus) if gpus else ()
            self._cores, self._is_near = free.take(count, near, run.zones), bool(near)
            self._cpus = (
                tuple(thread_ids(free.in_pool(self._cores, run.pool))) if self._cores else ()
            )
            if self._cpus and self._processes.roots:
                procfs.pin(self._processes.scan(), self._cpus)
        self._holds_cores = bool(self._cores)

    def free_cpus(self) -> None:
        if self._holds_cores:
            self._holds_cores = False
            self._services.cores.give_back(self._cores)

    def outlive_run(self) -> None:
        """For a warm process that has started: its release is to drop no wait of its calls."""
        self._waiter = -self._run.id

    def watch(
        self,
        on_trouble: OnTrouble,
        on_output: OnOutput,
        on_launch_request: Callable[[LaunchRequest], object] | None = None,
    ) -> None:
        self._processes.on_trouble = on_trouble
        self._processes.on_request = partial(
            self._requested, on_trouble, on_output, on_launch_request
        )

    def prepare(self, then: Done) -> None:
        self._waits.work(self._waiter, self._prepare, then, self._clean_up_late)

    def make_folders(self, then: Done) -> None:
        def made(error: LaunchError | None) -> None:
            if not error:
                self._services.visits.open_runs[self._run.id] = self
            then(error)

        self._waits.work(self._waiter, self._make_folders, made, self._clean_up_late)

    def set_port(self, port: int) -> None:
        given = dict(self._template.env)
        text = given.get("MASTER_PORT", str(port))
        self._variables |= encoded(
            {"MASTER_PORT": text, "PET_MASTER_PORT": given.get("PET_MASTER_PORT", text)}
        )

    def share_line(self, rank: int | None = None) -> str:
        assert self._setting
        supervisor, here = self._services.supervisor, self._services.environments.node
        part = self._setting.parts[self._run.node_rank if rank is None else rank]
        share = Share(
            node=part.host,
            gpu_variable=here.gpus.variable,
            gpus=part.gpus,
            host=part.host,
            ranks=part.ranks,
            size=part.cpus,
            no_gpus=here.no_gpus,
        )
        if rank is not None:
            return share.line()
        threads = self._template.script.spread.threads if self._template.script else 1
        own = self._services.cores.in_pool(self._cores, self._run.pool)
        cores = tuple(cpu for core in own for cpu in (core.threads * threads)[:threads])
        return share._replace(
            node=here.own.get("SLURMD_NODENAME", here.host) if supervisor.steps else here.host,
            cpus=self._cpus or supervisor.spawner.affinity,
            mark_file=self._mark_file(),
            tmpdir=self._tmpdir,
            cores=cores[: part.cpus],
            threads=threads,
            is_near=self._is_near,
            moves=self._moves and bool(cores),
        ).line()

    def set_share_lines(self, lines: Sequence[str]) -> None:
        has_srun = self._services.supervisor.steps
        self._variables |= encoded({UNDER_SLURM if has_srun else ELSEWHERE: ";".join(lines)})
        if len(lines) == 1 and len(self._cores) < 2:
            return  # there is nothing to share out
        shares = list(map(Share.read, lines))
        if has_srun and len(lines) > 1:
            self._variables |= encoded(node_list_variables([share.node for share in shares]))
        if len(lines) == (len(self._run.nodes) or 1):
            self._add_defaults(
                mpi_variables.for_binding(shares, self._services.environments.node.agent)
            )

    def start_command(
        self,
        on_output: OnOutput,
        on_exit: OnExit,
        then: Started,
        output: Output | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        template = self._template
        limits = self._services.limits.plan(template.limits, template.shared_limits)
        if output and (limits.warnings or template.scratch_used):
            self._warn(on_output)

        def start(streams: Sequence[int]) -> int:
            argv, stdin = self._arguments(), self._open_input()
            try:
                given = (*streams, *descriptors)
                umask = template.umask
                return self._spawn(
                    Launch(argv, self._variables, self._cwd, given, stdin, umask, limits)
                )
            finally:
                if stdin is not None:
                    os.close(stdin)

        started = partial(self._command_started, then)
        if output and (limits.warnings or template.scratch_used):  # these are to come first
            output.when_written(partial(self._start, start, output, on_output, on_exit, started))
        else:
            self._start(start, output, on_output, on_exit, started)

    def start_on_terminal(
        self,
        process: AttachedProcess,
        terminal: Terminal | None,
        on_output: OnOutput,
        on_exit: OnExit,
        then: Callable[[AttachedProcess | LaunchError], object],
    ) -> None:
        """`start_command`, for a task with `--pty`."""
        self._warn(on_output)
        variables = self.variables_on(terminal) | encoded(
            {name: value for name, value in self._template.env if name == "TERM"}
        )

        def start(_: Sequence[int]) -> int:
            return self.spawn_attached(process, variables, None, self._processes)

        launch = ChildLaunch(self._waiter, self._processes, start, self._clean_up_late)
        started = partial(self._command_started, then)
        start_attached(self._services, launch, process, on_exit, started)

    def variables_on(self, terminal: Terminal | None) -> Environment:
        """A copy of the run's variables, for a process on this terminal."""
        stale = (b"LINES", b"COLUMNS") if terminal else ()
        found = {name: value for name, value in self._variables.items() if name not in stale}
        return found | encoded(terminal.variables if terminal else {})

    def spawn_attached(
        self,
        process: AttachedProcess,
        variables: Environment,
        argv: Sequence[str] | None,
        processes: ProcessSet,
    ) -> int:
        """Starts `argv`, or else the run's command, where the run is. It may block."""
        assert self._setting
        template, prelude = self._template, self._setting.prelude
        if argv is None:
            argv = self._arguments()
        elif prelude:
            argv = with_prelude(argv, self._cwd, prelude)
        limits = self._services.limits.plan(template.limits, template.shared_limits)
        launch = Launch(argv, variables, self._cwd, (), None, template.umask, limits)
        return self._spawn(process.given_to(launch), processes)

    def start_for_launcher(
        self, launch: peer_messages.Launch, on_output: OnOutput, on_exit: OnExit, then: Started
    ) -> None:
        assert self._setting
        template = self._template
        environment = carried_over(
            launch.environment, self._variables, template.tmpdir, self._setting.of_the_site
        )
        umask, limits = launcher_s_limits(environment) or (template.umask, ())
        shared = () if limits else template.shared_limits
        plan = self._services.limits.plan(limits or template.limits, shared)
        # Open MPI's helper insists on finding the agent that its arguments name.
        code = launch.code.replace(launch.agent, self._services.environments.node.agent)
        # Unlike some other shells, bash passes exported functions on.
        argv = ["/bin/bash", "-p", "-c", code]

        def start(streams: Sequence[int]) -> int:
            touch(launch.cwd)
            cwd = launch.cwd if os.path.isdir(launch.cwd) else self._cwd
            return self._spawn(Launch(argv, environment, cwd, streams, None, umask, plan))

        self._start(start, None, on_output, on_exit, then)

    def find_shortage(self, status: int, stderr_tail: str, then: Done) -> None:
        services, steps = self._services, self._steps

        def check_processes(found: LaunchError | None = None) -> None:
            if found or not status:
                then(found)
            else:
                services.process_limit.check(stderr_tail, then)

        if steps and (steps["here"] > steps["begun"] or (status and steps["elsewhere"])):
            services.step_limit.check(self._variables, check_processes)
        else:
            check_processes()

    def signal(self, number: int, to: str | None = None) -> None:
        script = self._template.script
        to = to or (script.signal_to if script else TO_GROUP)
        if to == TO_ALL:
            self._processes.signal_all(number)
        elif to == TO_STEPS:
            self._processes.signal_steps(number)
        elif self._command:
            self._command.signal(number, alone=to == TO_SHELL)

    def has_hanging_launcher(self, pid: int) -> bool:
        found = procfs.describe(pid)
        if not found or found.is_zombie or not found.name.startswith(_HANGING_LAUNCHERS):
            return False
        return self._services.supervisor.process_set_of(pid) is self._processes

    def spare_srun(self, is_spared: bool) -> None:
        self._processes.is_ending_elsewhere = is_spared

    def release(self, then: Callable[[], object], gently: bool = False) -> None:
        self._waits.drop(self._waiter)
        visits, released = self._services.visits, partial(self._give_back, then)
        visits.open_runs.pop(self._run.id, None)
        if self._run.id in visits.by_run:  # at once, since a debugger may be holding the task
            visits.end(self._run.id)
            released = partial(visits.when_gone, self._run.id, released)
        self._processes.end(released, gently)

    def remove_files(self, then: Callable[[], object]) -> None:
        self._files.remove(self._waits, self._waiter, then)

    def _prepare(self) -> None:
        services, run, template = self._services, self._run, self._template
        environments = services.environments
        try:
            setting = self._setting = environments.setting(run, template)
            if run.nodes:
                self._files.adopt(set(setting.files))
            self._variables = environments.variables_for(run, template, setting, self._period())
            if setting.needs_port and not run.node_rank:
                self._port = Port()
                self.set_port(self._port.number)
            if self._cpus and not self._moves:
                touch(environments.node.scratch)
                self._add_defaults(environments.topologies.variables(self._cpus))
        except OSError as error:
            raise LaunchError(f"prepare {error.filename or 'the task'}", error) from None
        if template.tmpdir:
            self._tmpdir = f"{environments.node.scratch}/t{run.id}"
            self._variables[b"TMPDIR"] = os.fsencode(self._tmpdir)
        if services.supervisor.steps or len(self._cores) > 1 or template.as_slurm:
            self.set_share_lines([self.share_line()])
        if not run.node_rank:
            self._make_folders()

    def _make_folders(self) -> None:
        assert self._setting
        environments, script = self._services.environments, self._template.script
        for folder in self._setting.scratch_folders:
            path = os.path.join(folder, environments.scratch_name(self._run))
            self._files.make_folder(path, may_exist=bool(self._run.node_rank))
        if self._tmpdir:
            self._files.make_folder(self._tmpdir)
        if self._template.as_slurm and not self._services.supervisor.steps:
            self._files.make_folder(f"{self._mark_file()}.seats")
        if script and self._template.dialect and environments.node.system:
            make_job_id_folders(script.body, self._variables, environments.node.own)

    def _mark_file(self) -> str:
        """pq's own srun needs no such file, but keeps its `Seats` beside it too."""
        scratch = self._template.as_slurm and self._services.environments.node.scratch
        folder = self._services.supervisor.steps or scratch
        return f"{folder}/{self._processes.mark}" if folder else ""

    def _warn(self, on_output: OnOutput) -> None:
        template = self._template
        limits = self._services.limits.plan(template.limits, template.shared_limits)
        unset = (n for n in template.scratch_used if not self._variables.get(n.encode()))
        for warning in (*limits.warnings, *map(unset_scratch_warning, unset)):
            on_output(STDERR, f"pq: {warning}\n".encode())

    def _command_started(self, then: Callable[[Any], object], command: Child | LaunchError) -> None:
        if not isinstance(command, LaunchError):
            self._command = command
            self._services.visits.open_runs[self._run.id] = self
        then(command)

    def _clean_up_late(self, _: object = None) -> None:
        """After work that has outlasted the run."""
        if self._port:
            self._port.release()
        self.remove_files(lambda: None)

    def _open_input(self) -> int | None:
        run, template = self._run, self._template
        if not template.stdin and template.input is None:
            return None
        path = template.stdin and path_for(template.stdin, "", run)
        path = path and os.path.join(self._cwd, placeholders.filled(path, run.task, run.entry))
        return self._files.open_input(path, template.input)

    def _period(self) -> Period:
        limit = self._services.progress.time_limit(self._run.id) or self._template.request.time
        ends = filter(None, (limit and self._began + limit, self._services.ends_at))
        return Period(self._began, min(ends, default=None))

    def _add_defaults(self, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            self._variables.setdefault(name.encode(), os.fsencode(value))

    def _arguments(self) -> Sequence[str]:
        assert self._setting
        run, script = self._run, self._template.script
        if self._find_command:
            run = run._replace(command=self._find_command())
        argv = arguments_for(run, self._template, self._setting.files.hostfile)
        prelude = self._setting.prelude
        if script is None:
            return with_prelude(argv, self._cwd, prelude) if prelude else argv
        start = start_for(script)
        copy = self._files.copy_script(script, start, prelude, self._cwd)
        return (*start.arguments(script, copy, prelude), *argv[script.words :])

    def _requested(
        self,
        on_trouble: OnTrouble,
        on_output: OnOutput,
        on_launch_request: Callable[[LaunchRequest], object] | None,
        request: AgentRequest,
    ) -> None:
        assert self._setting
        if not request.host:
            self._steps = self._steps or Counter()
            own = OwnRequests(
                self._run, self._template, self._cwd, self._period(), self._services.loop,
                on_trouble, on_output, self.signal, self._steps, self._variables,
                self._services.peers.addresses,
            )  # fmt: skip
            try:
                request.answer(0, own.carry_out(request.code))
            except Refused as error:
                request.answer(1, str(error))
        elif on_launch_request:
            request.drop_unchanged(
                {n: self._variables[n] for n in self._setting.of_the_site if n in self._variables}
            )
            on_launch_request(request)
        else:
            request.refuse()

    def _start(
        self,
        start: Callable[[Sequence[int]], int],
        output: Output | None,
        on_output: OnOutput,
        on_exit: OnExit,
        then: Started,
    ) -> None:
        launch = ChildLaunch(self._waiter, self._processes, start, self._clean_up_late)
        start_child(self._services, launch, output, on_output, on_exit, then)

    def _spawn(self, launch: Launch, processes: ProcessSet | None = None) -> int:
        services = self._services
        if not services.has_folders and not self._template.placeholders:
            touch(launch.cwd)
            if not os.path.isdir(f"{launch.cwd}/."):  # missing, or closed to this account
                home = os.path.expanduser("~")
                launch = launch._replace(cwd=home if os.path.isdir(home) else "/")
                launch.environment[b"PWD"] = os.fsencode(launch.cwd)
        processes = processes or self._processes
        return services.supervisor.spawner.spawn(launch, self._run.job, processes, self._cpus)

    def _give_back(self, then: Callable[[], object]) -> None:
        self.free_cpus()
        if self._port:
            self._port.release()
        then()
