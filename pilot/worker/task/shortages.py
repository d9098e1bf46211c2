"""Finds out whether a command that has ended ran into a limit of its node or its batch job."""

import errno
import os
import re
import resource
from collections.abc import Callable, Mapping
from functools import partial

from pilot.protocol.messages import SHORT_OF_STEPS
from pilot.worker.environment.variables import NodeEnvironment, encoded
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.process import procfs
from pilot.worker.process.pipes import open_pipes
from pilot.worker.process.spawn import Launch
from pilot.worker.process.supervisor import Supervisor

Found = Callable[[LaunchError | None], object]

_NO_PROCESS = re.compile(
    r"Resource temporarily unavailable|Cannot fork|(can't start new|unable to create.*) thread"
    r"|pthread_create.* failed|Thread creation failed",
    re.IGNORECASE,
)
_SEEN_LATELY = 10.0  # seconds
_NO_STEP = "Step limit reached"
_TRY_A_STEP = ("--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--cpu-bind=none", "true")
_STEP_PATIENCE = 20.0
_NO_RUN = 0


class ProcessLimit:
    """A task that could not fork is excused if others hold much of what the limit allows."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        self._last_met = -_SEEN_LATELY

    def note(self, error: LaunchError) -> None:
        if error.errno == errno.EAGAIN:
            self._last_met = self._loop.now()

    def check(self, stderr_tail: str, then: Found) -> None:
        limit = self._limit
        error = LaunchError("start its processes", OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)))

        def counted(count: int | Exception) -> None:
            then(error if isinstance(count, int) and count >= limit // 2 else None)

        if not _NO_PROCESS.search(stderr_tail):
            then(None)
        elif self._loop.now() - self._last_met < _SEEN_LATELY:
            then(error)
        elif limit == resource.RLIM_INFINITY:
            then(None)
        else:
            self._loop.in_thread(procfs.threads_of_this_user, counted)


class StepLimit:
    """Slurm allows a batch job `MaxStepCount` steps, and tells only an srun that asks for more.

    A script may hide that srun's message and exit code, so the worker tries a step of its own.
    """

    def __init__(self, loop: EventLoop, supervisor: Supervisor, node: NodeEnvironment) -> None:
        self._loop, self._supervisor, self._node = loop, supervisor, node
        self._error: LaunchError | None = None
        self._waiting: list[Found] = []  # for the next try, which must begin after their srun
        self._is_trying = False

    def check(self, variables: Mapping[bytes, bytes], then: Found) -> None:
        """For a run with these variables, one of whose steps may have been refused."""
        srun = os.fsdecode(variables.get(b"SLURM_PQ_SRUN", b""))
        if self._error or not srun:
            then(self._error)
            return
        self._waiting.append(then)
        if not self._is_trying:
            self._try(srun)

    def _try(self, srun: str) -> None:
        supervisor, own, said = self._supervisor, self._node.own, bytearray()
        waiting, self._waiting, self._is_trying = self._waiting, [], True
        try:
            (pipe,) = open_pipes(self._loop, [0], lambda _, data: said.extend(data))
        except LaunchError:
            self._tried(srun, waiting)
            return
        processes = supervisor.new_process_set()
        here = [f"--nodelist={own['SLURMD_NODENAME']}"] if "SLURMD_NODENAME" in own else []
        launch = Launch([srun, *here, *_TRY_A_STEP], encoded(own), "/", [pipe.inlet] * 2)
        is_over = False

        def gone() -> None:
            pipe.close()
            if _NO_STEP.encode() in said:
                cause = "the batch job has used all the steps that Slurm's MaxStepCount allows"
                self._error = LaunchError("run srun", cause, SHORT_OF_STEPS)
            self._tried(srun, waiting)

        def end(_: object = None) -> None:
            nonlocal is_over
            if not is_over:
                is_over = True
                processes.end(gone)

        def started(pid: int | LaunchError) -> None:
            if isinstance(pid, LaunchError):
                end()
            else:
                pipe.hand_over()
                self._loop.after(_STEP_PATIENCE, end)

        start = partial(supervisor.spawner.spawn, launch, 0, processes, ())
        supervisor.spawn(_NO_RUN, processes, start, started, end, lambda _: None)

    def _tried(self, srun: str, waiting: list[Found]) -> None:
        self._is_trying = False
        if self._error:
            waiting, self._waiting = waiting + self._waiting, []
        elif self._waiting:
            self._try(srun)
        for then in waiting:
            then(self._error)
