"""Starts one process, and says why if it cannot."""

import errno
import os
import resource
import shutil
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.worker.process.limits import Plan
from pilot.worker.wrappers.calling import RLIMIT_LOCKS

Environment = dict[bytes, bytes]
_REMEMBERED_PROGRAMS = 256


class LaunchError(Exception):
    """A task could not be started. The text names the host and the cause."""

    def __init__(self, what: str, cause: OSError | str) -> None:
        why = cause if isinstance(cause, str) else cause.strerror
        super().__init__(f"Cannot {what} on {os.uname().nodename}: {why}.")


class Launch(NamedTuple):
    argv: Sequence[str]
    environment: Environment
    cwd: str
    descriptors: Sequence[int]  # become the process's descriptors 1, 2 and so on
    stdin: int | None = None
    umask: int | None = None
    limits: Plan = Plan()


class Spawner:
    """Starts processes with `posix_spawn`.

    That cannot set a child's folder, affinity, umask or limits, so the worker sets its own for a
    moment, and the child inherits them.
    """

    def __init__(self) -> None:
        self.null = os.open(os.devnull, os.O_RDWR)
        self.affinity = tuple(os.sched_getaffinity(0))
        self._limit = resource.getrlimit(RLIMIT_LOCKS)
        self._can_mark = self._limit[1] == resource.RLIM_INFINITY
        self._ignored = [n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN]
        self._programs: dict[tuple[int, str], str] = {}
        os.dup2(self.null, 0)
        _keep_descriptors_from_children()

    def spawn(self, launch: Launch, job: int, mark: int, cpus: Sequence[int]) -> int:
        """Returns the pid. It leads a new group in our session, where a batch system finds it."""
        try:
            os.chdir(launch.cwd)
        except OSError as error:
            raise LaunchError(f"enter the folder {launch.cwd}", error) from None
        limits = launch.limits.for_descriptors(max(launch.stdin or 0, *launch.descriptors))
        umask = None if launch.umask is None else os.umask(launch.umask)
        try:
            for change in limits.inherited:
                resource.setrlimit(change.resource, change.task)
            if self._can_mark:
                resource.setrlimit(RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
            if cpus:
                os.sched_setaffinity(0, cpus)
            return self._start(launch, job, limits)
        except OSError as error:
            raise LaunchError(f"run {launch.argv[0]}", error) from None
        except ValueError as error:
            raise LaunchError(f"run {launch.argv[0]!r}", str(error)) from None
        finally:
            if cpus:
                os.sched_setaffinity(0, self.affinity)
            resource.setrlimit(RLIMIT_LOCKS, self._limit)
            for change in limits.inherited:
                resource.setrlimit(change.resource, change.worker)
            if umask is not None:
                os.umask(umask)

    def _start(self, launch: Launch, job: int, limits: Plan) -> int:
        name = launch.argv[0]
        path = name if "/" in name else self._find(name, launch.environment, job)
        if limits.by_shell and os.access(path, os.X_OK):
            shell = limits.shell_words()
            return self._execute(shell[0], [*shell, path, *launch.argv[1:]], launch)
        try:
            return self._execute(path, launch.argv, launch)
        except OSError as error:
            if error.errno == errno.ENOENT and os.path.isfile(path):
                cause = "the interpreter that its first line names does not exist"
                raise LaunchError(f"run {name}", cause) from None
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
        return self._execute("/bin/sh", ["/bin/sh", path, *launch.argv[1:]], launch)  # as execvp

    def _execute(self, path: str, argv: Sequence[str], launch: Launch) -> int:
        actions = [(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(launch.descriptors, 1)]
        if launch.stdin is not None:
            actions.insert(0, (os.POSIX_SPAWN_DUP2, launch.stdin, 0))
        return os.posix_spawn(
            path,
            argv,  # type: ignore[arg-type,unused-ignore]
            launch.environment,
            file_actions=actions,
            setpgroup=0,
            setsigdef=self._ignored,
        )

    def _find(self, name: str, environment: Mapping[bytes, bytes], job: int) -> str:
        """The path of a program: on the task's `PATH`, or else in the task's folder."""
        if path := self._programs.get((job, name)):
            return path
        search = os.fsdecode(environment.get(b"PATH", os.defpath.encode()))
        path = shutil.which(name, path=search) or (f"./{name}" if os.path.isfile(name) else None)
        if not path:
            raise LaunchError(f"run {name}", "there is no such command on the task's PATH")
        if len(self._programs) >= _REMEMBERED_PROGRAMS:
            self._programs.clear()
        self._programs[job, name] = path
        return path


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(512)


def _keep_descriptors_from_children() -> None:
    """Keeps tasks from inheriting what the worker inherited, such as its srun's PMI socket."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and os.path.lexists(f"/proc/self/fd/{descriptor}"):
            os.set_inheritable(descriptor, False)
