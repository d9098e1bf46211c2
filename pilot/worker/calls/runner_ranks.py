"""The coordinator of an `each_rank` call: it starts the ranks, and makes one answer of theirs.

    worker ── coordinator ──▶ launcher ──▶ keeper ──▶ rank
                   ▲                         │         │
                   └──── the call, exits ────┘         │
                   └──── the answer ───────────────────┘

An MPI launcher starts a keeper for each rank. Without one, pq's agent starts one for each node.
The coordinator unpickles nothing of the user's, since that may import mpi4py and so start MPI.
It ends no process either: the worker does, on all nodes, once it has the answer.
"""

import contextlib
import json
import os
import pickle
import queue
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from . import runner, runner_package
from .runner_dial import authenticated, listen
from .runner_mpi import CHOICE, RANK_VARIABLES, find_launcher
from .runner_rank import PIECE_BYTES, Answer, Arrival, Work, allow_many_files, received
from .runner_results import RankResults
from .runner_values import FileTrouble, Staged, check_unchanged

_CONTACT = "PQ_RANKS_CONTACT"  # it has the key, which others could read in a command line
_KEEPER = (
    "import sys; sys.path[:] = filter(None, sys.path); import json, os; "
    f"contact = json.loads(os.environ.pop('{_CONTACT}')); exec(contact.pop('dial')); "
    "connection = dial(contact, None); connection.recv(); "
    "from pq_runner.runner_rank import keep; keep(connection, contact)"
)
_WITH_PYTHON = '[ -x "$0" ] && exec "$0" "$@"; exec "$PQ_AGENT_PYTHON" "$@"'
_EXIT_PATIENCE = 30.0  # for the ranks to finalize MPI and run their exit handlers
_CUT_SHORT = (
    f"its ranks were ended, since they had not exited {_EXIT_PATIENCE:.0f} seconds after the "
    "function returned. Let it wait for the threads and processes that it starts"
)

# Failures, by how likely each is the cause of the others, with how long to wait for a likelier one.
_CRASH, _EXCEPTION, _ABORT, _LAUNCHER_GONE, _RANK_GONE, _ECHO = range(6)
_PATIENCE = (0.2, 0.2, 1.0, 0.2, 5.0, 3.0)


class Layout(NamedTuple):
    """What the worker says of the call's nodes."""

    nodes: Sequence[tuple[str, int]]  # the name for the agent, and the number of ranks
    agent: str
    addresses: Sequence[str]  # at which the others reach this node
    signal: int | None  # the call's --signal


class _Failure(NamedTuple):
    kind: int
    answer: Answer
    rank: int | None = None  # whose files the answer's value refers to
    exit_code: int = 1


@dataclass(eq=False)
class _Keeper:
    connection: Connection
    arrival: Arrival
    ranks: Sequence[int] = ()
    is_ready: bool = False  # nothing else is being sent to it


@dataclass
class _Node:
    """The first keeper that gets the call's files shows them to the others."""

    files: dict[str, tuple[str, int]]  # by their paths here: where they are there, and their sizes
    lock: threading.Lock = field(default_factory=threading.Lock)


class Coordinator:
    """Runs one call. Each connection has a thread, which leaves the deciding to the main one."""

    def __init__(self, version: str, has_gpus: bool, settings: dict[str, Any]) -> None:
        self.exit_code = 0  # for this process, from which the worker tells how to end the rest
        self._layout = Layout(*settings["each_rank"])
        self._size = sum(ranks for _, ranks in self._layout.nodes)
        self._launcher = find_launcher()
        self._make_work = partial(
            Work, version=version, settings=settings, has_gpus=has_gpus, launcher=self._launcher
        )
        self._key = os.urandom(32).hex()
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._has_begun = threading.Event()
        self._keepers: list[_Keeper] = []
        self._places: dict[int, tuple[str, dict[str, str]]] = {}  # by rank: host and variables
        self._answers: dict[int, tuple[Answer, Connection]] = {}
        self._failures: list[tuple[_Failure, float]] = []  # with when each came

    def answer(self, call: bytes) -> tuple[int, str, str, bytes]:
        staged = self._staged = Staged(*pickle.loads(call))
        self._results = RankResults(staged.drafts)
        try:
            paths = chain(staged.files, staged.initializer_files, *(p for _, p in staged.parents))
            files = {path: (path, _size_of(path, staged)) for path in paths}
            self._nodes = [_Node(files) for _ in self._layout.nodes]
            launched = self._start()
            if failure := self._wait():
                return self._failed(failure)
            value = self._results.as_list([self._answers[n][0].value for n in range(self._size)])
        except FileTrouble as trouble:
            return self._failed(_trouble(trouble))
        except OSError as error:
            return self._failed(_unfit(f"cannot start its ranks: {error}"))
        return runner.RETURNED, "" if self._dismiss(launched) else _CUT_SHORT, "", value

    def _start(self) -> list[subprocess.Popen[bytes]]:
        if self._layout.signal:
            signal.signal(self._layout.signal, lambda number, _: self._tell(self._signal, number))
        listener, addresses = listen(self._layout.addresses if self._layout.nodes[1:] else ())
        contact = {"addresses": addresses, "port": listener.getsockname()[1], "key": self._key}
        contact["dial"] = runner_package.sources()["runner_dial"].decode()
        environment = {n: value for n, value in os.environ.items() if n not in RANK_VARIABLES[:-1]}
        environment[_CONTACT] = json.dumps(contact)
        # In groups of their own, since a launcher may end at a signal that is meant for the ranks.
        launched = [
            subprocess.Popen(command, env=environment, preexec_fn=os.setpgrp)
            for command in self._commands()
        ]
        allow_many_files()
        _in_thread(self._accept, listener)
        for process in launched:
            _in_thread(self._watch_launcher, process)
        return launched

    def _commands(self) -> list[list[str]]:
        python = [sys.executable, "-u", "-X", "faulthandler", "-c", _KEEPER]
        keeper = ["/bin/bash", "-p", "-c", _WITH_PYTHON, *python]
        if self._launcher.command:
            return [[*self._launcher.command, "-n", str(self._size), *keeper]]
        agent, code = self._layout.agent, f"exec {shlex.join(keeper)}"
        return [python, *([agent, name, code] for name, _ in self._layout.nodes[1:])]

    def _wait(self) -> _Failure | None:
        while len(self._answers) < self._size:
            patience = None
            if self._failures:
                failure, since = min(self._failures, key=lambda each: each[0].kind)
                if (patience := since + _PATIENCE[failure.kind] - time.monotonic()) <= 0:
                    return failure
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=patience)()
        return min((each for each, _ in self._failures), key=lambda each: each.kind, default=None)

    def _failed(self, failure: _Failure) -> tuple[int, str, str, bytes]:
        self.exit_code = failure.exit_code
        status, message, tail, value, _ = failure.answer
        try:
            if failure.rank is not None and value:
                name = self._name(failure.rank)
                value = self._results.as_exception(failure.rank, value, f"in {name}\n")
                return status, f"{name}: {message}", tail, value
        except FileTrouble as trouble:
            return self._failed(_trouble(trouble))
        self._results.discard()
        return status, message, tail, b""

    def _dismiss(self, launched: Sequence[subprocess.Popen[bytes]]) -> bool:
        """Lets the ranks exit. True once the launchers have passed on the last of their output."""
        for each in *(k.connection for k in self._keepers), *(c for _, c in self._answers.values()):
            with contextlib.suppress(OSError):
                each.send(None)
        deadline = time.monotonic() + _EXIT_PATIENCE
        while any(each.returncode is None for each in launched):
            try:
                self._events.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return False
        return True

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._places[rank][0]}"

    def _tell(self, event: Callable[..., object], *arguments: object) -> None:
        self._events.put(partial(event, *arguments))

    # The events, in the main thread.

    def _fail(self, failure: _Failure) -> None:
        self._failures.append((failure, time.monotonic()))

    def _arrived(self, keeper: _Keeper) -> None:
        self._keepers.append(keeper)
        nodes, has_launcher = self._layout.nodes, bool(self._launcher.command)
        if len(self._keepers) != (self._size if has_launcher else len(nodes)):
            return
        for each in self._keepers:
            node, _, rank = each.arrival
            if has_launcher:
                each.ranks = () if rank is None else (rank,)
            else:
                first = sum(ranks for _, ranks in nodes[:node])
                each.ranks = range(first, first + nodes[node][1])
        arrivals = {rank: each.arrival for each in self._keepers for rank in each.ranks}
        if sorted(arrivals) != list(range(self._size)):
            self._fail(_unfit(f"{self._launcher.command[0]} has not numbered the ranks from 0"))
            return
        totals, seen = Counter(each.node for each in arrivals.values()), Counter[int]()
        for rank, (node, host, _) in sorted(arrivals.items()):
            numbers = {"RANK": rank, "LOCAL_RANK": seen[node], "GROUP_RANK": node}
            numbers |= {"WORLD_SIZE": self._size, "LOCAL_WORLD_SIZE": totals[node]}
            # By the last, libraries know to trust these over a batch system's variables.
            variables = {n: str(v) for n, v in numbers.items()} | {"TORCHELASTIC_RUN_ID": "none"}
            self._places[rank] = host, variables
            seen[node] += 1
        self._has_begun.set()

    def _answered(self, rank: int, answer: Answer, connection: Connection) -> None:
        self._answers[rank] = answer, connection
        if answer.status == runner.POISONED and not answer.value:
            answer = answer._replace(message=f"{self._name(rank)}: {answer.message}")
        if answer.status != runner.RETURNED:
            self._fail(_Failure(_ECHO if answer.is_echo else _EXCEPTION, answer, rank))

    def _exited(self, rank: int, code: int) -> None:
        if rank not in self._answers:
            message = f"{self._name(rank)} {_how(code)} before the function returned"
            kind = _ABORT if code == -signal.SIGABRT else _CRASH
            self._fail(_without_exception(kind, message, code))

    def _lost(self, keeper: _Keeper) -> None:
        if ranks := [rank for rank in keeper.ranks if rank not in self._answers]:
            message = (
                f"{self._name(ranks[0])} was ended before the function returned; see its stderr"
            )
            self._fail(_without_exception(_RANK_GONE, message, 1))

    def _launcher_exited(self, code: int) -> None:
        name = os.path.basename(next(iter(self._launcher.command), "what starts its ranks"))
        message = f"{name} {_how(code)} before the function returned; see its stderr"
        if self._has_begun.is_set():
            if self._launcher.command:  # otherwise the keeper's connection tells which rank it was
                message += ", which names the rank if one has called Abort"
                self._fail(_without_exception(_LAUNCHER_GONE, message, code))
            return
        if self._launcher.command:
            message += f". ${CHOICE} can name another launcher, or be none"
        self._fail(_without_exception(_LAUNCHER_GONE, message, code))

    def _signal(self, number: int) -> None:
        for keeper in self._keepers:
            with contextlib.suppress(OSError):
                if keeper.is_ready:
                    keeper.connection.send(number)

    # The other threads.

    def _watch_launcher(self, process: subprocess.Popen[bytes]) -> None:
        self._tell(self._launcher_exited, process.wait())

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                _in_thread(self._serve, listener.accept()[0])
            except ConnectionError:
                continue
            except (OSError, RuntimeError) as error:  # no descriptor or thread is left
                self._tell(self._fail, _unfit(f"cannot connect to all its ranks: {error}"))
                return

    def _serve(self, plain: socket.socket) -> None:
        try:
            connection = authenticated(plain, self._key, is_listener=True)
        except (OSError, EOFError, AuthenticationError, AssertionError):
            return
        try:
            if (rank := connection.recv()) is None:
                self._serve_keeper(connection)
            else:
                while isinstance(message := connection.recv(), int):
                    self._results.add_file(rank, received(connection, message))
                self._tell(self._answered, rank, message, connection)
        except FileTrouble as trouble:
            self._tell(self._fail, _trouble(trouble))
        except (OSError, EOFError):
            return  # the rank's keeper, or else the launcher, says why

    def _serve_keeper(self, connection: Connection) -> None:
        connection.send(runner_package.RunsWhenUnpickled(""))
        keeper = _Keeper(connection, connection.recv())
        self._tell(self._arrived, keeper)
        self._has_begun.wait()
        try:
            ranks = {rank: self._places[rank][1] for rank in keeper.ranks}
            connection.send(self._make_work(ranks, self._staged, folder=os.getcwd()))
            _send_files(connection, self._nodes[keeper.arrival.node])
            keeper.is_ready = True
            while True:
                self._tell(self._exited, *connection.recv())
        finally:
            self._tell(self._lost, keeper)


def _send_files(connection: Connection, node: _Node) -> None:
    """The other end is `runner_rank._fetch`."""
    with node.lock:
        connection.send(node.files)
        for path in connection.recv():
            with open(path, "rb") as file:
                while piece := file.read(PIECE_BYTES):
                    connection.send_bytes(piece)
        there = connection.recv()
        node.files = {path: (there[path], size) for path, (_, size) in node.files.items()}


def _size_of(path: str, staged: Staged) -> int:
    try:
        check_unchanged(path, staged.stamps)
        return os.path.getsize(path)
    except OSError as error:
        raise FileTrouble(path, error) from None


def _in_thread(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _how(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return (
        f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"
    )


def _without_exception(kind: int, message: str, code: int) -> _Failure:
    exit_code = 128 - code if code < 0 else code or 1
    return _Failure(kind, Answer(runner.FAILED, message, "", b""), exit_code=exit_code)


def _unfit(message: str) -> _Failure:
    return _Failure(_CRASH, Answer(runner.UNFIT, message, "", b""))


def _trouble(trouble: FileTrouble) -> _Failure:
    return _Failure(_CRASH, Answer(runner.FILE_TROUBLE, str(trouble), "", b""))
