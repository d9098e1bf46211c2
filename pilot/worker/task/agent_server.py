"""The worker's end of the launch agent."""

import contextlib
import os
import socket
import struct
import sys
from functools import partial

from pilot.worker.environment.mpi_variables import PROGRAMS
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.peer_messages import Launch
from pilot.worker.process import procfs
from pilot.worker.process.supervisor import Supervisor

_CREDENTIALS = struct.Struct("iII")


class AgentRequest:
    """The real `interfaces.LaunchRequest`: it comes from an agent, which waits for the answer."""

    def __init__(self, connection: socket.socket, data: bytes, launcher: int, agent: str) -> None:
        self._connection, self._agent = connection, agent
        self.launcher = launcher
        host, code, cwd, *variables = data.split(b"\0")
        self.host, self._code, self._cwd = os.fsdecode(host), os.fsdecode(code), os.fsdecode(cwd)
        pairs = (variable.partition(b"=") for variable in variables)
        self._environment = {name: value for name, _, value in pairs if name}

    def message(self, process: int) -> Launch:
        return Launch(
            process=process,
            code=self._code,
            environment=self._environment,
            cwd=self._cwd,
            agent=self._agent,
        )

    def answer(self, code: int, message: str = "") -> None:
        with contextlib.suppress(OSError), self._connection:
            self._connection.send(os.fsencode(f"{code} {message}"), socket.MSG_NOSIGNAL)


class AgentServer:
    """Takes requests from this user's agents, and gives each to the run that started the agent."""

    def __init__(self, loop: EventLoop, supervisor: Supervisor, scratch: str) -> None:
        self._loop, self._supervisor = loop, supervisor
        name = f"pq-agent-{os.urandom(8).hex()}"
        self.variables = {
            "PQ_AGENT": name,
            "PQ_AGENT_PYTHON": sys.executable,
            "PQ_AGENT_LIBRARIES": os.environ.get("LD_LIBRARY_PATH", ""),
        }
        # Launchers split the agent's path at spaces, which the installation's path may contain.
        self.program = f"{scratch}/pq-agent"
        os.symlink(f"{PROGRAMS}/pq-agent", self.program)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{name}")
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        loop.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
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
        if processes and processes.on_launch_request:
            processes.on_launch_request(request)
        else:
            request.answer(
                255, f"Only a command on a task's first node can launch on {request.host}."
            )
