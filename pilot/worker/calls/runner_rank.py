"""The ranks of an `each_rank` call, and their keepers; see `runner_ranks.py`.

A *keeper* is the process that a launcher starts. It fetches the call, forks ranks, and tells the
coordinator how they exit. So a rank's crash is known for what it is, before any launcher reacts.
"""

import contextlib
import os
import pickle
import re
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from . import runner
from .runner_dial import dial
from .runner_mpi import RANK_VARIABLES, Launcher, WorldCheck
from .runner_values import Staged

PIECE_BYTES = 1 << 20

_END_PATIENCE = 5.0  # for the worker to end this process, once the call has failed
# How a rank's exception reads if its cause is that another rank has gone.
_ECHO = re.compile(
    "Connection ?(closed|reset|refused|aborted)|Broken ?pipe|EOFError|remote process exited"
    "|Dist(Network|Backend|Store)Error|MPI_ERR_(PROC_FAILED|OTHER|INTERN)|Other MPI error",
    re.IGNORECASE,
)


class Arrival(NamedTuple):
    """A keeper's first words."""

    node: int
    host: str
    rank: int | None  # as an MPI launcher has numbered it


class Work(NamedTuple):
    """The coordinator's answer to that."""

    ranks: Mapping[int, Mapping[str, str]]  # the keeper's, with their variables
    staged: Staged
    version: str
    settings: dict[str, Any]  # of the runner
    has_gpus: bool
    launcher: Launcher
    folder: str


class Answer(NamedTuple):
    """A rank's last words. Before them come its result's files, each as a size and its pieces."""

    status: int
    message: str
    tail: str
    value: bytes
    is_echo: bool = False


def keep(connection: Connection, contact: dict[str, Any]) -> None:
    """Returns in the keeper once its ranks have exited, and in each rank once it may exit."""
    numbers = (int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ)
    node = int(os.environ.get("PQ_NODE_RANK", 0))
    connection.send(Arrival(node, os.uname().nodename, next(numbers, None)))
    try:
        work: Work = connection.recv()
        work = work._replace(staged=_with_paths(work.staged, _fetch(connection)))
    except (EOFError, ConnectionError):
        _await_end()
    if not (problem := runner.problem_with(work.version)):
        from . import runner_definitions  # it needs cloudpickle

        runner_definitions.install()
    ranks = {}
    for rank in work.ranks:
        if not (pid := os.fork()):
            connection.close()
            _run(dial(contact, rank), work, rank, contact["addresses"][0], problem)
            return
        ranks[pid] = rank
    _watch(connection, ranks)


def _fetch(connection: Connection) -> dict[str, str]:
    """Gets those of the call's files that this node lacks. Returns where each of them is."""
    files: dict[str, tuple[str, int]] = connection.recv()  # where it may be, and its size
    if len(files) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        allow_many_files()
    # As descriptors, nobody can swap them, and they vanish however this process ends.
    opened = {name: _open_if_ours(*file) for name, file in files.items()}
    connection.send([name for name, descriptor in opened.items() if descriptor is None])
    for name in [name for name, descriptor in opened.items() if descriptor is None]:
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(received(connection, files[name][1]))
                opened[name] = os.dup(file.fileno())
        except ConnectionError:
            raise
        except OSError as error:
            where = f"{tempfile.gettempdir()} on {os.uname().nodename}"
            sys.exit(f"pq: Cannot keep the call's values in {where}: {error.strerror}.")
    paths = {name: f"/proc/{os.getpid()}/fd/{descriptor}" for name, descriptor in opened.items()}
    connection.send(paths)
    return paths


def _open_if_ours(path: str, size: int) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    found = os.fstat(descriptor)
    if (found.st_uid, found.st_size) == (os.geteuid(), size):
        return descriptor
    os.close(descriptor)
    return None


def _with_paths(staged: Staged, paths: Mapping[str, str]) -> Staged:
    return staged._replace(
        files=[paths[name] for name in staged.files],
        parents=[(body, [paths[name] for name in names]) for body, names in staged.parents],
        initializer_files=[paths[name] for name in staged.initializer_files],
    )


def received(connection: Connection, size: int) -> Iterable[bytes]:
    while size:
        piece = connection.recv_bytes()
        size -= len(piece)
        yield piece


def allow_many_files() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _watch(connection: Connection, ranks: dict[int, int]) -> None:
    """Tells the coordinator how each rank exits. `ranks` are by pid."""
    is_ending, is_dismissed = False, threading.Event()

    def outlast_ranks(*_: object) -> None:  # they have their grace
        nonlocal is_ending
        is_ending = True

    def pass_signals_on() -> None:
        with contextlib.suppress(OSError, EOFError):
            while number := connection.recv():
                for pid in list(ranks):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            is_dismissed.set()

    signal.signal(signal.SIGTERM, outlast_ranks)
    threading.Thread(target=pass_signals_on, daemon=True).start()
    while ranks:
        pid, status = os.wait()
        rank, code = ranks.pop(pid), os.waitstatus_to_exitcode(status)
        if not (is_ending and code in (-signal.SIGTERM, -signal.SIGKILL)):
            with contextlib.suppress(OSError):
                connection.send((rank, code))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if not is_ending:  # or the launcher would take its exit for the failure
        is_dismissed.wait(_END_PATIENCE)


def _run(connection: Connection, work: Work, rank: int, first_node: str, problem: str) -> None:
    def finish(answer: Answer) -> None:
        """The rank stays until all have answered, or its exit would fail those that still run."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        try:
            connection.send(answer)
            connection.recv()
        except (OSError, EOFError):
            _await_end()

    def send_file(_: str, chunks: Sequence[bytes | memoryview]) -> None:
        try:
            connection.send(sum(map(len, chunks)))
            for chunk in chunks:
                for start in range(0, len(chunk), PIECE_BYTES):
                    connection.send_bytes(memoryview(chunk)[start : start + PIECE_BYTES])
        except OSError:
            _await_end()

    def fail(message: str) -> None:
        finish(Answer(runner.FAILED, message, "", b""))

    _settle_in(work, rank, first_node)
    if problem:
        finish(Answer(runner.UNFIT, problem, "", b""))
    world = WorldCheck(work.launcher, rank, int(os.environ["WORLD_SIZE"]), fail)
    watch, form = runner.GpuWatch(work.has_gpus), runner.PackedCalls(work.settings, send_file)
    answer, texts = runner.run(form, pickle.dumps(tuple(work.staged)))
    world.check()
    if texts and texts[0].startswith("SystemExit:"):  # raised in the driver, it would end that too
        how = f"exited with {answer[1]} before the function returned"
        answer = answer[0], f"rank {rank} on {os.uname().nodename} {how}", answer[2], b""
    finish(Answer(*watch.checked(answer, texts), is_echo=any(map(_ECHO.search, texts))))


def _settle_in(work: Work, rank: int, first_node: str) -> None:
    os.environ.update(work.ranks[rank])
    try:
        socket.getaddrinfo(os.environ["MASTER_ADDR"], None)
    except (OSError, UnicodeError):
        os.environ["MASTER_ADDR"] = first_node
    # The worker has already failed the call if this node should have had the folder.
    for folder in work.folder, os.path.expanduser("~"):
        with contextlib.suppress(OSError):
            os.chdir(folder)
            os.environ["PWD"] = folder
            break
    for stream in sys.stdout, sys.stderr:  # so that the ranks' lines do not mix
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _await_end() -> NoReturn:
    """The call is over. To exit now would only fill its stderr with the others' complaints."""
    time.sleep(_END_PATIENCE)
    os._exit(1)
