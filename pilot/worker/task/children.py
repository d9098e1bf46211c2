"""Starts one of a run's processes, with its output going where the run's does."""

from __future__ import annotations  # or each task would evaluate those of inner functions

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pilot.output.paths import STDERR, STDOUT, STREAMS
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.process.attached import AttachedProcess
from pilot.worker.process.child import ChildProcess
from pilot.worker.process.pipes import Pipe, open_pipes
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.task.interfaces import OnExit, OnOutput, Started
from pilot.worker.task.output import Output
from pilot.worker.task.services import Services


class ChildLaunch(NamedTuple):
    waiter: int
    processes: ProcessSet
    start: Callable[[Sequence[int]], int]  # outside the loop: from stdout and stderr to the pid
    clean_up_late: Callable[[], object]  # if `start` has outlasted the run


def start_child(
    services: Services,
    launch: ChildLaunch,
    output: Output | None,
    on_output: OnOutput,
    on_exit: OnExit,
    then: Started,
) -> None:
    pipes: list[Pipe] = []
    try:
        pipes, streams = _open_streams(services, output, on_output)
        services.supervisor.spawner.check_descriptors(streams)
    except LaunchError as error:
        for pipe in pipes:
            pipe.discard()
        then(error)
        return
    child: ChildProcess

    def started(pid: int | LaunchError) -> None:
        nonlocal child
        if isinstance(pid, LaunchError):
            services.process_limit.note(pid)
            then(pid)
        else:
            child = ChildProcess(pid, pipes)
            then(child)

    def exited(status: int) -> None:
        child.has_exited = True
        on_exit(status)

    def undo(is_late: bool) -> None:
        for pipe in pipes:
            pipe.discard()
        if is_late:
            launch.clean_up_late()

    start = partial(launch.start, streams)
    services.supervisor.spawn(launch.waiter, launch.processes, start, started, exited, undo)


def start_attached(
    services: Services,
    launch: ChildLaunch,
    process: AttachedProcess,
    on_exit: OnExit,
    then: Callable[[AttachedProcess | LaunchError], object],
) -> None:
    """Like `start_child`, for a process whose input and output belong to a client."""

    def start() -> int:
        services.supervisor.spawner.check_descriptors(process.descriptors)
        return launch.start(process.descriptors)

    def started(pid: int | LaunchError) -> None:
        if isinstance(pid, LaunchError):
            then(pid)
        else:
            process.started(pid)
            then(process)

    def exited(status: int) -> None:
        process.has_exited = True
        on_exit(status)

    def undo(is_late: bool) -> None:
        process.close()
        if is_late:
            launch.clean_up_late()

    services.supervisor.spawn(launch.waiter, launch.processes, start, started, exited, undo)


def _open_streams(
    services: Services, output: Output | None, on_output: OnOutput
) -> tuple[list[Pipe], list[int]]:
    """Descriptors for stdout and stderr: the output's own files if it has them, else pipes."""
    null = services.supervisor.spawner.null
    out = err = None
    piped: Sequence[int] = STREAMS
    if output:
        out, err = output.descriptor(STDOUT, null), output.descriptor(STDERR, null)
        if out is not None and err is not None:
            return [], [out, err]
        piped = [STDOUT] if out is None else []
        piped += [STDERR] if err is None and not output.is_merged else []
    pipes = open_pipes(services.loop, piped, on_output)
    out = pipes[0].inlet if out is None else out
    err = pipes[-1].inlet if err is None else err
    return pipes, [out, err]
