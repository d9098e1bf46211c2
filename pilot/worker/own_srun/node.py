"""Starts a step's ranks on one node, and passes on what they and the launcher say.

It sends ("output", descriptor, data), ("pmi", rank, line), ("exit", rank, status), ("fed",).
It gets the `NodePlan`, then ("input", data), ("pmi", rank, line) and ("signal", number).
"""

import contextlib
import json
import os
import queue
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from pilot.output.plain import write_all
from pilot.worker.calls.runner_dial import dial
from pilot.worker.own_srun.plan import NodePlan, path_of
from pilot.worker.wrappers import binding, ranks
from pilot.worker.wrappers.calling import STEP_PROCESS, Call

CONTACT = "PQ_SRUN_CONTACT"
CHUNK = 1 << 16
# The worker and the launcher signal ranks themselves, and what is for the whole task must not end
# the process that reports on them.
PASSED_ON = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_KEPT = ("SLURM", "PQ_", "PMI_")  # whatever --export says
_POLL = 100  # milliseconds
_PIPE_BYTES = 1 << 20


def main(call: Call) -> int:
    """What the agent starts on another node."""
    contact = json.loads(call.environment.pop(CONTACT))
    serve(dial(contact, int(call.arguments[0])), call.environment)
    return 0


def rename(name: bytes) -> None:
    """The worker tells a step's processes by their names."""
    with open("/proc/self/comm", "wb") as file:
        file.write(name)


def in_thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def open_output(path: str, appends: bool) -> int:
    """Like Slurm, it makes missing folders."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * (not appends), 0o666)


def serve(link: Connection, environment: dict[str, str]) -> None:
    for number in (signal.SIGTERM, *PASSED_ON):
        signal.signal(number, lambda *_: None)  # unlike ignoring, ranks do not inherit this
    rename(STEP_PROCESS)
    node = _Node(link, link.recv()[0], environment)
    started = [node.start(local) for local in range(len(node.plan.ranks))]
    in_thread(node.obey)
    for waiter in [in_thread(node.see_through, rank) for rank in started]:
        waiter.join()


class _Rank:
    def __init__(self, number: int) -> None:
        self.number = number
        self.process: subprocess.Popen[bytes] | None = None
        self.status = 0  # if it could not start
        self.has_ended = False
        self.pmi: socket.socket | None = None
        self.outputs: list[tuple[int, int, int | None]] = []  # a pipe, its stream and its file
        self.input: queue.SimpleQueue[tuple[bytes, threading.Lock]] = queue.SimpleQueue()


class _Node:
    def __init__(self, link: Connection, plan: NodePlan, environment: dict[str, str]) -> None:
        self.plan, self._link, self._sending = plan, link, threading.Lock()
        self._ranks: dict[int, _Rank] = {}
        self._files: dict[str, int] = {}
        self._search = environment.get("PATH", os.defpath)
        self._environment = {
            name: value
            for name, value in environment.items()
            if name not in ranks.FOR_LAUNCHERS
            and (plan.exported is None or name in plan.exported or name.startswith(_KEPT))
        }

    def start(self, local: int) -> _Rank:
        """Before any thread runs, since it forks."""
        plan = self.plan
        rank = self._ranks[plan.ranks[local]] = _Rank(plan.ranks[local])
        place = binding.Rank(local, len(plan.ranks))
        variables = self._environment | self._variables(place)
        with contextlib.ExitStack() as theirs:
            try:
                if plan.size > 1:
                    rank.pmi, inner = socket.socketpair()
                    variables["PMI_FD"] = str(theirs.enter_context(inner).fileno())
                    variables |= {"PMI_RANK": str(rank.number), "PMI_SIZE": str(plan.size)}
                rank.process = self._spawn(rank, place, variables, theirs)
            except OSError as error:
                rank.status = error.errno or 1
                what = error.filename or plan.command[0]
                self._send("output", 2, os.fsencode(f"srun: error: {what}: {error.strerror}\n"))
        return rank

    def _variables(self, place: binding.Rank) -> dict[str, str]:
        plan, share, seat = self.plan, self.plan.share, self.plan.seat
        gpus = binding.gpus_of(share, seat.gpus, seat.cores, place, plan.bindings.gpu_bind)
        found = ranks.of_the_node(share, seat.node, gpus) | plan.variables
        found |= {"SLURM_PROCID": str(plan.ranks[place.local]), "SLURM_LOCALID": str(place.local)}
        found |= {"SLURM_GTIDS": ",".join(map(str, plan.ranks)), "SLURMD_NODENAME": share.node}
        found["SLURM_CPUS_ON_NODE"] = str(len(seat.cores))
        if share.gpus:
            found["SLURM_GPUS_ON_NODE"] = str(len(seat.gpus))
            found["SLURM_STEP_GPUS"] = ",".join(gpus)
        return found

    def _spawn(
        self,
        rank: _Rank,
        place: binding.Rank,
        variables: dict[str, str],
        theirs: contextlib.ExitStack,
    ) -> subprocess.Popen[bytes]:
        plan, share, bindings = self.plan, self.plan.share, self.plan.bindings
        paths = [
            each and os.path.join(plan.cwd or "", path_of(each, variables)) for each in plan.streams
        ]
        streams: list[Any] = [
            subprocess.PIPE if rank.number in plan.readers else subprocess.DEVNULL
        ]
        if paths[0]:
            streams[0] = theirs.enter_context(open(paths[0], "rb"))  # noqa: SIM115
        for stream, path in enumerate(paths[1:], 1):
            if path and path not in self._files:
                self._files[path] = open_output(path, plan.appends)
            if path and not plan.has_label:
                streams.append(self._files[path])
                continue
            outlet, inlet = os.pipe()
            theirs.callback(os.close, inlet)
            rank.outputs.append((outlet, stream, self._files[path] if path else None))
            streams.append(inlet)
        cpus = set(share.cpus)
        if share.cores:
            cpus = binding.cpus_of(
                share, plan.seat.cores, place, bindings.cpu_bind, bindings.one_thread
            )

        def become_rank() -> None:
            os.setpgrp()
            os.write(2, ranks.bind(share, 0, cpus, str(rank.number), bindings.verbose).encode())
            os.chdir(plan.cwd or ".")
            os.environ.clear()
            os.environ.update(variables, SLURM_TASK_PID=str(os.getpid()))

        if plan.cwd:
            os.stat(f"{plan.cwd}/.")  # for a message that names it
        return subprocess.Popen(
            plan.command,
            executable=_program(plan.command[0], plan.cwd or ".", self._search),
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=[int(variables["PMI_FD"])] if rank.pmi else [],
            preexec_fn=become_rank,
        )

    def see_through(self, rank: _Rank) -> None:
        if not (process := rank.process):
            self._send("exit", rank.number, rank.status)
            return
        if process.stdin:
            in_thread(self._feed, rank, process.stdin.fileno())
        helpers = [in_thread(self._copy, rank, *each) for each in rank.outputs]
        helpers += [in_thread(self._relay_pmi, rank, rank.pmi)] if rank.pmi else []
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        self._signal(signal.SIGKILL, rank)  # what it has left behind, as in Slurm
        rank.has_ended = True
        for helper in helpers:
            helper.join()
        self._send("exit", rank.number, process.wait())

    def obey(self) -> None:
        """Ends the ranks if the launcher goes away."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                match self._link.recv():
                    case "input", data:
                        first = threading.Lock()  # of the ranks that have taken it
                        for number in self.plan.readers:
                            self._ranks[number].input.put((data, first))
                    case "pmi", number, line if pmi := self._ranks[number].pmi:
                        with contextlib.suppress(OSError):
                            pmi.sendall(os.fsencode(f"{line}\n"))
                    case "signal", number:
                        self._signal(number, *self._ranks.values())
        self._signal(signal.SIGKILL, *self._ranks.values())

    def _signal(self, number: int, *chosen: _Rank) -> None:
        for rank in chosen:
            if rank.process and not rank.has_ended:
                with contextlib.suppress(OSError):
                    os.killpg(rank.process.pid, number)

    def _feed(self, rank: _Rank, pipe: int) -> None:
        """The quickest reader sets the pace, since often only rank 0 reads."""
        assert rank.process and rank.process.stdin
        with contextlib.suppress(OSError), rank.process.stdin:
            while (item := rank.input.get())[0]:
                write_all(pipe, item[0])
                if item[1].acquire(blocking=False):
                    self._send("fed")

    def _copy(self, rank: _Rank, pipe: int, stream: int, file: int | None) -> None:
        """In whole lines, so that those of several ranks do not mix."""
        plan, held, is_line_start = self.plan, b"", True
        label = f"{rank.number:{len(str(plan.size - 1))}}: ".encode() * plan.has_label
        write = partial(self._send, "output", stream) if file is None else partial(write_all, file)
        for data in _chunks(rank, pipe):
            held += data
            is_whole = not data or plan.is_unbuffered or len(held) >= CHUNK
            end = len(held) if is_whole else held.rfind(b"\n") + 1
            ready, held = held[:end], held[end:]
            if label and ready:
                ready = (
                    label * is_line_start + ready[:-1].replace(b"\n", b"\n" + label) + ready[-1:]
                )
                is_line_start = ready.endswith(b"\n")
            if not data and not is_line_start:  # or the next rank's label would be within the line
                ready += b"\n"
            if ready:
                try:
                    write(ready)
                except OSError as error:
                    self._send("output", 2, f"srun: error: output: {error.strerror}\n".encode())
                    self._send("exit", rank.number, 1)
                    self._signal(signal.SIGKILL, rank)

    def _relay_pmi(self, rank: _Rank, pmi: socket.socket) -> None:
        held = b""
        for data in _chunks(rank, pmi.fileno()):
            *lines, held = (held + data).split(b"\n")
            for line in lines:
                self._send("pmi", rank.number, os.fsdecode(line))

    def _send(self, *message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `obey` sees that too
            self._link.send(message)


def _chunks(rank: _Rank, descriptor: int) -> Iterator[bytes]:
    """What the rank writes, and last an empty one. A process that has left it may write on."""
    poller, left = select.poll(), _PIPE_BYTES
    poller.register(descriptor, select.POLLIN)
    while left > 0:
        had_ended = rank.has_ended
        if poller.poll(0 if had_ended else _POLL):
            try:
                data = os.read(descriptor, CHUNK)
            except OSError:
                break
            if not data:
                break
            left -= len(data) * had_ended
            yield data
        elif had_ended:
            break
    yield b""


def _program(name: str, cwd: str, search: str) -> str:
    """Like Slurm, it looks in the working folder too."""
    if "/" in name:
        return name
    paths = (os.path.abspath(os.path.join(cwd, each, name)) for each in (*search.split(":"), "."))
    return next((each for each in paths if os.path.isfile(each) and os.access(each, os.X_OK)), name)
