"""The process that a script's `srun` becomes: it starts a step's nodes, and sees it to its end."""

import contextlib
import json
import os
import queue
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing import AuthenticationError, Pipe
from multiprocessing.connection import Connection
from typing import Any

from pilot.model.slurm_ids import SLURM_VERSION
from pilot.output.plain import write_all
from pilot.worker.calls.runner_dial import authenticated, listen
from pilot.worker.environment.hostfiles import alias
from pilot.worker.own_srun import node, plan
from pilot.worker.own_srun.node import in_thread
from pilot.worker.own_srun.plan import NodePlan
from pilot.worker.own_srun.pmi import Aborted, Pmi
from pilot.worker.wrappers.calling import PROGRAMS, Call, Failure
from pilot.worker.wrappers.seats import Seats
from pilot.worker.wrappers.shares import read_shares
from pilot.worker.wrappers.srun_options import Options, read_options
from pilot.worker.wrappers.steps import plan_step

_MOST_WAITING = 64  # messages from the nodes, so that a slow reader of the output slows the ranks


def main(call: Call) -> int:
    environment = call.environment
    options = plan.with_variables(read_options(call.arguments, environment), environment)
    if _answers_question(options):
        return 0
    plan.check(options, environment)
    shares, here = read_shares(environment), int(environment.get("PQ_NODE_RANK", 0))
    if not shares[here].mark_file:
        raise Failure("outside Slurm, it works only in a job that pq's sbatch has submitted.")
    step = plan_step(options, shares, is_of_script=True)
    seats = Seats(shares, shares[here].mark_file).take(step)
    number, addresses = json.loads(call.ask_worker("step", "own"))
    plans = plan.node_plans(options, environment, shares, step, seats, number)
    launcher = _Launcher(options, plans, _open_streams(options, environment, plans[0]))
    launcher.start(environment, here, addresses)
    return launcher.see_through()


def _answers_question(options: Options) -> bool:
    if options.typed.get("mpi") == "list":
        print("MPI plugin types are...", *plan.MPI_TYPES, sep="\n\t")
    elif "version" in options.typed:
        print(f"slurm {SLURM_VERSION}")
    elif options.typed.keys() & {"help", "usage"}:
        print("This is pq's srun. It takes:", *(f"--{name}" for name in sorted(plan.SUPPORTED)))
    else:
        return False
    return True


def _open_streams(options: Options, environment: dict[str, str], first: NodePlan) -> list[int]:
    """Where the ranks' input comes from and their output goes, unless each has files of its own."""
    found, opened = [0, 1, 2], dict[str, int]()
    for stream in range(3):
        if (pattern := plan.pattern_of(options, environment, stream)) and not first.streams[stream]:
            path = plan.path_of(pattern, environment | first.variables)  # not below --chdir
            try:
                if stream and path not in opened:
                    opened[path] = node.open_output(path, first.appends)
                found[stream] = opened[path] if stream else os.open(path, os.O_RDONLY)
            except OSError as error:
                raise Failure(f"cannot open {path}: {error.strerror}.") from None
    return found


class _Launcher:
    def __init__(self, options: Options, plans: Sequence[NodePlan], streams: list[int]) -> None:
        self._plans, self._streams = plans, streams
        self._node_of = {rank: n for n, each in enumerate(plans) for rank in each.ranks}
        self._pmi = Pmi([self._node_of[rank] for rank in sorted(self._node_of)])
        self._links: dict[int, Connection] = {}
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._room, self._sending = threading.Semaphore(_MOST_WAITING), threading.Lock()
        self._fed = threading.Semaphore(0)
        self._codes: dict[int, int] = {}  # by rank
        self._failure: int | None = None  # the step's exit code, once it is being ended
        self._kills_on_bad_exit = options.typed.get("kill-on-bad-exit", "0") != "0"
        self._limit = _seconds(options.typed["time"]) if "time" in options.typed else 0

    def start(self, environment: dict[str, str], here: int, addresses: list[str]) -> None:
        others = [n for n, each in enumerate(self._plans) if each.seat.node != here]
        for position in set(range(len(self._plans))).difference(others):
            self._events.put((position, "joined", _fork_node(environment)))
        node.rename(b"srun")
        for number in (signal.SIGTERM, *node.PASSED_ON):
            signal.signal(number, lambda number, _: self._events.put((0, "signal", number)))
        if not others:
            return
        most = resource.getrlimit(resource.RLIMIT_NOFILE)
        listener, addresses = listen(addresses)
        key = os.urandom(16).hex()
        contact = {"addresses": addresses, "port": listener.getsockname()[1], "key": key}
        environment = environment | {node.CONTACT: json.dumps(contact)}
        for position in others:
            index = self._plans[position].seat.node
            agent = subprocess.Popen(
                [
                    f"{PROGRAMS}/pq-agent",
                    _agent_s_name(index),
                    f'exec "$PQ_AGENT_PROGRAMS/srun-node" {position}',
                ],
                env=environment,
                stdin=subprocess.DEVNULL,
            )
            in_thread(self._await_agent, position, agent)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most[1], most[1]))  # for a link to each node
        in_thread(self._accept, listener, key)

    def see_through(self) -> int:
        if self._limit:
            in_thread(self._keep_time)
        while len(self._codes) < len(self._node_of):
            try:
                self._handle(*self._events.get())
            except Aborted as error:
                self._abort(str(error), error.code)
        return max(self._codes.values()) if self._failure is None else self._failure

    def _handle(self, position: int, *message: Any) -> None:
        match message:
            case "joined", link:
                self._joined(position, link)
            case "output", stream, data:
                self._room.release()
                try:
                    write_all(self._streams[stream], data)
                except OSError as error:
                    raise Aborted(f"cannot write the output: {error.strerror}") from None
            case "pmi", rank, line:
                for each, answer in self._pmi.asked(rank, line):
                    self._send(self._node_of[each], "pmi", each, answer)
            case "exit", rank, status if rank not in self._codes:
                self._exited(rank, status)
            case ("lost",) if left := set(self._plans[position].ranks) - self._codes.keys():
                self._codes |= dict.fromkeys(left, 1)
                raise Aborted(f"its tasks on {self._plans[position].share.node} were lost")
            case "signal", signal.SIGTERM:
                raise Aborted("forcing job termination", 128 + signal.SIGKILL)
            case "signal", number:
                self._signal(number)
            case ("timeout",):
                raise Aborted("the step has reached its --time", 128 + signal.SIGKILL)

    def _joined(self, position: int, link: Connection) -> None:
        self._links[position] = link
        self._send(position, self._plans[position])
        in_thread(self._receive, position, link)
        if self._failure is not None:
            self._send(position, "signal", signal.SIGKILL)
        elif len(self._links) == len(self._plans):
            in_thread(self._feed)

    def _exited(self, rank: int, status: int) -> None:
        code = self._codes[rank] = status if status >= 0 else 128 - status
        if self._failure is not None:
            return
        if code:
            how = signal.strsignal(-status) if status < 0 else f"Exited with exit code {code}"
            self._say(f"{self._plans[self._node_of[rank]].share.node}: task {rank}: {how}")
        try:
            self._pmi.exited(rank)
        except Aborted as error:
            raise Aborted(str(error), code or 1) from None
        if code and self._kills_on_bad_exit and len(self._codes) < len(self._node_of):
            raise Aborted("ending the step's other tasks", code)

    def _abort(self, why: str, code: int) -> None:
        if self._failure is None:
            self._failure = code
            self._say(why)
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for position in self._links:
            self._send(position, "signal", number)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"srun: error: {text}\n"))

    def _send(self, position: int, *message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_receive` reports that
            self._links[position].send(message)

    def _receive(self, position: int, link: Connection) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                message = link.recv()
                if message[0] == "fed":
                    self._fed.release()
                    continue
                if message[0] == "output":
                    self._room.acquire()
                self._events.put((position, *message))
        self._events.put((position, "lost"))

    def _feed(self) -> None:
        """Reads on only when some rank has taken what was read before."""
        readers = [n for n, each in enumerate(self._plans) if each.readers]
        while readers:
            try:
                data = os.read(self._streams[0], node.CHUNK)
            except OSError:
                data = b""
            for position in readers:
                self._send(position, "input", data)
            if not data:
                return
            self._fed.acquire()

    def _accept(self, listener: socket.socket, key: str) -> None:
        def greet(plain: socket.socket) -> None:
            with contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError):
                link = authenticated(plain, key, is_listener=True)
                self._events.put((link.recv(), "joined", link))

        while True:
            in_thread(greet, listener.accept()[0])

    def _await_agent(self, position: int, agent: subprocess.Popen[bytes]) -> None:
        if agent.wait() and position not in self._links:
            self._events.put((position, "lost"))

    def _keep_time(self) -> None:
        time.sleep(self._limit)
        self._events.put((0, "timeout"))


def _fork_node(environment: dict[str, str]) -> Connection:
    ours, theirs = Pipe()
    sys.stdout.flush()
    if not os.fork():
        try:
            ours.close()
            os.setpgrp()
            node.serve(theirs, environment)
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    theirs.close()
    return ours


def _agent_s_name(index: int) -> str:
    """Workers may share a host, so each goes by its place."""
    if not index:
        raise Failure("only a command on a job's first node can start tasks on other nodes.")
    return alias(index)


def _seconds(text: str) -> int:
    from pilot.directives.slurm.reader import slurm_seconds
    from pilot.model.errors import Refused

    try:
        return slurm_seconds(text)
    except Refused as error:
        raise Failure(str(error)) from None
