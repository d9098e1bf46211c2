"""Starts one process, and says why if it cannot. It runs within `Waits.work`."""

import errno
import os
import resource
import shutil
import signal
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import touch
from pilot.worker.process.inherited_limits import InheritedLimits, Turn
from pilot.worker.process.limits import Plan
from pilot.worker.process.posix_spawn import PosixSpawn
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.process.surroundings import in_folder, with_umask

Environment = dict[bytes, bytes]

_REMEMBERED_PROGRAMS = 256
_DEFAULT_PATH = os.defpath.encode()
_FEW_DESCRIPTORS = 64
_SPARE_DESCRIPTORS = 24  # for the worker's connections, and for reading /proc


class Launch(NamedTuple):
    argv: Sequence[str]
    environment: Environment
    cwd: str
    descriptors: Sequence[int]  # become the process's descriptors 1, 2 and so on
    stdin: int | None = None
    umask: int | None = None
    limits: Plan = Plan()
    terminal: str | None = None  # the path of its controlling terminal, which is also its stdin


class NoSuchProgram(LaunchError):
    pass


def folder_error(cwd: str, error: OSError) -> LaunchError:
    is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    return LaunchError(
        f"enter the folder {cwd}", "there is no such folder" if is_missing else error
    )


class Spawner:
    """Starts processes with `posix_spawn`.

    That cannot set a child's folder, affinity, umask or limits, so the calling thread sets its own
    for a moment, and the child inherits them.
    """

    def __init__(self) -> None:
        self.null = os.open(os.devnull, os.O_RDWR)
        self.affinity = tuple(os.sched_getaffinity(0))
        self.limits = InheritedLimits()
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        self._highest = _FEW_DESCRIPTORS  # of any launch so far, which others may still have open
        # Resetting all signals is quicker, since the C library asks about each one that is left.
        self._posix_spawn = PosixSpawn([*signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}])
        self._programs: dict[tuple[int, str, bytes, str], str] = {}
        os.dup2(self.null, 0)
        _keep_descriptors_from_children()

    def check_descriptors(self, descriptors: Sequence[int]) -> None:
        """Raises `LaunchError` if these, which were just opened, leave the worker too few."""
        if max(descriptors) > self._most_open:
            raise LaunchError("start a process", OSError(errno.EMFILE, os.strerror(errno.EMFILE)))

    def spawn(self, launch: Launch, job: int, processes: ProcessSet, cpus: Sequence[int]) -> int:
        """Returns the pid. It leads a new group in our session, where a batch system finds it."""
        touch(launch.cwd)
        try:
            folder = in_folder(launch.cwd)
        except OSError as error:
            raise folder_error(launch.cwd, error) from None
        try:
            with folder, with_umask(launch.umask):
                highest = max(launch.stdin or 0, *launch.descriptors)
                self._highest = max(self._highest, highest)
                if (limits := launch.limits.for_descriptors(self._highest)) is not launch.limits:
                    launch = launch._replace(limits=limits)
                if cpus:
                    os.sched_setaffinity(0, cpus)
                return self._start(launch, job, processes)
        except OSError as error:
            raise LaunchError(f"run {launch.argv[0]}", error) from None
        except ValueError as error:
            raise LaunchError(f"run {launch.argv[0]!r}", str(error)) from None
        finally:
            if cpus:
                os.sched_setaffinity(0, self.affinity)

    def _start(self, launch: Launch, job: int, processes: ProcessSet) -> int:
        name, rest = launch.argv[0], launch.argv[1:]
        path = name if "/" in name else self._find(name, launch.environment, job, launch.cwd)
        whole = path if path[0] == "/" else os.path.join(launch.cwd, path)
        if launch.limits.by_shell:
            touch(whole)
            if os.access(path, os.X_OK):
                shell = launch.limits.shell_words()
                return self._execute(shell[0], [*shell, path, *rest], launch, processes, whole)
        try:
            return self._execute(path, launch.argv, launch, processes, whole)
        except OSError as error:
            if error.errno == errno.ENOENT and os.path.isfile(path):
                cause = "the interpreter that its first line names does not exist"
                raise LaunchError(f"run {name}", cause) from None
            if error.errno != errno.ENOEXEC or _is_binary(path):
                raise
        argv = ["/bin/sh", path, *rest]  # as execvp
        return self._execute(argv[0], argv, launch, processes, whole)

    def _execute(
        self, path: str, argv: Sequence[str], launch: Launch, processes: ProcessSet, shown: str
    ) -> int:
        turn = Turn(threading.get_native_id(), processes.mark, launch.limits.inherited)
        try:
            self.limits.take(turn)
            # In this order, a run that ends now either stops the start or waits for it.
            processes.starting.append(turn.thread)
            touch(shown)
            return self._posix_spawn(
                path, argv, launch.environment, launch.stdin, launch.descriptors, launch.terminal
            )
        except BaseException:
            processes.has_started(turn.thread)
            raise
        finally:
            self.limits.give_back(turn)

    def _find(self, name: str, environment: Mapping[bytes, bytes], job: int, cwd: str) -> str:
        """The path of a program: on the task's `PATH`, or else in the task's folder."""
        # With {task} or {entry} in them, a job's tasks differ in their PATH and their folder.
        search = environment.get(b"PATH", _DEFAULT_PATH)
        is_absolute = search.startswith(b"/") and search.count(b":") == search.count(b":/")
        key = job, name, search, "" if is_absolute else cwd
        if path := self._programs.get(key):
            return path
        if not (path := which(name, os.fsdecode(search))):
            touch(cwd)
            if not os.path.isfile(path := f"./{name}"):
                raise NoSuchProgram(f"run {name}", "there is no such command on the task's PATH")
        if len(self._programs) >= _REMEMBERED_PROGRAMS:
            self._programs.clear()
        self._programs[key] = path
        return path


def which(name: str, search: str) -> str | None:
    for folder in search.split(":") if search else ():
        touch(folder or ".")
        if path := shutil.which(name, path=folder or "."):
            return path
    return None


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(512)


def _keep_descriptors_from_children() -> None:
    """Keeps tasks from inheriting what the worker inherited, such as its srun's PMI socket."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and os.path.lexists(f"/proc/self/fd/{descriptor}"):
            os.set_inheritable(descriptor, False)
