"""The worker's end of the launch agent."""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Mapping
from functools import partial

from pilot.hardware.limits import Limits, soft_limits, umask
from pilot.worker.environment.mpi_variables import RANK_SUFFIX
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import NO_RESOURCES
from pilot.worker.io.peer_messages import Launch
from pilot.worker.process import procfs
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.wrappers.calling import PROGRAMS, agent_name
from pilot.worker.wrappers.ranks import LAUNCHER_BINDING, binding_options

_CREDENTIALS = struct.Struct("iII")
# These travel as variables, since a worker of 0.1.0 fails on a new field of `Launch`.
_LIMITS, _BINDING = b"PQ_AGENT_LIMITS", LAUNCHER_BINDING.encode()


class AgentRequest:
    """The real `interfaces.LaunchRequest`: it comes from an agent, which waits for the answer.

    One without a `host` comes from a wrapper, and its `code` is for `own_requests.py`.
    """

    def __init__(self, connection: socket.socket, data: bytes, launcher: int, agent: str) -> None:
        self._connection, self._agent = connection, agent
        self.launcher = launcher
        host, code, cwd, *variables = data.split(b"\0")
        self.host, self.code, self._cwd = os.fsdecode(host), os.fsdecode(code), os.fsdecode(cwd)
        pairs = (variable.partition(b"=") for variable in variables)
        self._environment = {name: value for name, _, value in pairs if name}

    def drop_unchanged(self, given: Mapping[bytes, bytes]) -> None:
        """Leaves out the variables that still have these values, so the other node sets its own."""
        self._environment = {n: v for n, v in self._environment.items() if given.get(n) != v}

    def refuse(self) -> None:
        self.answer(255, f"Only a command on a task's first node can launch on {self.host}.")

    def message(self, process: int) -> Launch:
        with contextlib.suppress(OSError):
            numbers = (
                umask(self.launcher),
                *(n for pair in soft_limits(self.launcher) for n in pair),
            )
            self._environment[_LIMITS] = " ".join(map(str, numbers)).encode()
        self._environment[_BINDING] = binding_options(self.launcher).encode()
        return Launch(
            process=process,
            code=self.code,
            environment=self._environment,
            cwd=self._cwd,
            agent=self._agent,
        )

    def answer(self, code: int, message: str = "") -> None:
        with contextlib.suppress(OSError), self._connection:
            self._connection.settimeout(1)  # a long answer may not fit the socket's buffer
            self._connection.sendall(os.fsencode(f"{code} {message}"), socket.MSG_NOSIGNAL)
            self._connection.shutdown(socket.SHUT_WR)  # a hung launch may hold a copy of it


def launcher_s_limits(environment: dict[bytes, bytes]) -> tuple[int, Limits] | None:
    """Takes the umask and limits of a launcher on another node out of its environment."""
    numbers = list(map(int, environment.pop(_LIMITS, b"").split()))
    return (numbers[0], tuple(zip(numbers[1::2], numbers[2::2], strict=True))) if numbers else None


class AgentServer:
    """Takes requests from this user's agents, and gives each to the run that started the agent."""

    def __init__(
        self, loop: EventLoop, supervisor: Supervisor, scratch: str, mark_prefix: int
    ) -> None:
        self._loop, self._supervisor = loop, supervisor
        name = agent_name(mark_prefix)
        self.variables = {
            "PQ_AGENT": name,
            "PQ_AGENT_PYTHON": sys.executable,
            "PQ_AGENT_PROGRAMS": PROGRAMS,
            "PQ_AGENT_LIBRARIES": os.environ.get("LD_LIBRARY_PATH", ""),
        }
        # Launchers split the agent's path at spaces, which the installation's path may contain.
        self.program = f"{scratch}/pq-agent"
        os.symlink(f"{PROGRAMS}/pq-agent", self.program)
        os.symlink(f"{PROGRAMS}/mpi-rank", self.program + RANK_SUFFIX)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{name}")
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError as error:
            if error.errno in NO_RESOURCES and error.errno != errno.EAGAIN:
                self._loop.unwatch(self._socket.fileno())  # or the loop would spin
                self._loop.after(1, partial(self._loop.watch, self._socket.fileno(), self._accept))
            return
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        self._loop.watch(connection.fileno(), partial(self._read, connection, pid, bytearray()))

    def _read(self, connection: socket.socket, pid: int, received: bytearray) -> None:
        try:
            if data := connection.recv(1 << 20):
                received += data
                return
        except BlockingIOError:
            return
        except OSError:
            received.clear()
        self._loop.unwatch(connection.fileno())
        agent, processes = procfs.describe(pid), self._supervisor.process_set_of(pid)
        if agent is None or received.count(0) < 3:
            connection.close()
            return
        request = AgentRequest(connection, bytes(received), agent.parent, self.program)
        if processes and processes.on_request:
            processes.on_request(request)
        elif request.host:
            request.refuse()
        else:
            request.answer(1, "this process belongs to no running task.")
