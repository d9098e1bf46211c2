"""The other nodes of a multi-node run, as its first node sees them."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.protocol.connection import Connection, dial
from pilot.worker.environment import mpi_variables
from pilot.worker.io import peers
from pilot.worker.io.connection import LoopConnection
from pilot.worker.process import procfs
from pilot.worker.task.agent_server import AgentRequest
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_DIAL_PATIENCE, _DIAL_PAUSE = 5.0, 0.5
_START_ANYWAY = 10.0  # a command that needs no launcher runs even if the nodes cannot meet
_BEYOND_TIMEOUT = 5.0  # by then the server has told a dead node from an unreachable one
_ANSWER_PATIENCE, _HURRIED_PATIENCE = 10.0, 2.0
_LAUNCHER_PATIENCE = 5.0
_HANGING_LAUNCHERS = (b"mpiexec", b"mpirun", b"hydra")


class FirstNodeCallbacks(Protocol):
    def launch(self) -> None: ...
    def write(self, stream: int, data: bytes) -> None: ...
    def fail(self, reason: str, message: str | None) -> None: ...
    def copy_exited(self, status: int, host: str | None) -> None: ...


@dataclass
class _RemoteNode:
    node: m.Node
    link: LoopConnection | None = None
    srun_line: str | None = None  # once it has joined
    waiting: list[int] = field(default_factory=list)  # agents' calls, until then
    is_ending: bool = False
    is_done: bool = False

    def goes_by(self, name: str) -> bool:
        names = (self.node.host, (self.srun_line or "").partition("|")[0])
        return name in names or name.partition(".")[0] == self.node.host.partition(".")[0]


class RemoteNodes:
    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        resources: RunResources,
        first: FirstNodeCallbacks,
    ) -> None:
        self._services, self._run, self._resources, self._first = services, run, resources, first
        self._each_node = template.each_node
        self._remotes = [_RemoteNode(node) for node in run.nodes[1:]]
        self._requests: dict[int, AgentRequest] = {}
        self._numbers = itertools.count(1)  # 0 is a node's copy of the command
        self._has_launched = self._is_dismissed = False
        self._on_done: Callable[[], object] | None = None
        self._give_up_at = time.monotonic() + services.worker_timeout + _BEYOND_TIMEOUT
        self.cpu_time, self.peak = 0.0, 0
        self.trouble: tuple[str, str | None] | None = None  # a reason and a message
        for remote in self._remotes:
            self._dial(remote)
        services.loop.after(services.worker_timeout + _BEYOND_TIMEOUT, self._check_reach)
        if not template.each_node:
            services.loop.after(_START_ANYWAY, self._launch)

    def start_copies(self) -> None:
        for remote in self._remotes:
            assert remote.link
            remote.link.send(peers.START, self._resources.port, self._srun_lines())

    def forward(self, request: AgentRequest) -> None:
        """Runs a launcher's command on the node that it names."""
        exact = [remote for remote in self._remotes if remote.node.host == request.host]
        remote = next(
            iter(exact or [remote for remote in self._remotes if remote.goes_by(request.host)]),
            None,
        )
        if remote is None or self._is_dismissed:
            self._first.fail(m.LAUNCH, request.refuse([node.host for node in self._run.nodes]))
            return
        number = next(self._numbers)
        self._requests[number] = request
        remote.waiting.append(number)
        self._send_requests(remote)
        self._check_reach()

    def dismiss(self, then: Callable[[], object], patient: bool) -> None:
        """Calls `then` once each node has ended its processes, or has proved silent."""
        self._is_dismissed, self._on_done = True, then
        for remote in self._remotes:
            if remote.link:
                remote.link.send(peers.DISMISS)
            else:
                remote.is_done = True
        loop = self._services.loop
        loop.after(_ANSWER_PATIENCE if patient else _HURRIED_PATIENCE, self._drop_silent)
        loop.after(procfs.GRACE + _ANSWER_PATIENCE, partial(self._drop_silent, True))
        self._finish_if_done()

    def _dial(self, remote: _RemoteNode) -> None:
        if not self._is_dismissed:
            self._services.loop.in_thread(
                lambda: dial(peers.access_to(remote.node.contact), _DIAL_PATIENCE),
                partial(self._dialled, remote),
            )

    def _dialled(self, remote: _RemoteNode, result: Connection | Exception) -> None:
        if isinstance(result, Exception):
            self._services.loop.after(_DIAL_PAUSE, partial(self._dial, remote))
        elif self._is_dismissed:
            result.close()
        else:
            on_frame, on_broken = partial(self._received, remote), partial(self._lost, remote)
            remote.link = LoopConnection(self._services.loop, result, on_frame, on_broken)
            remote.link.send(peers.JOIN, self._run.id)

    def _received(self, remote: _RemoteNode, kind: str, fields: tuple[Any, ...]) -> None:
        assert remote.link
        if kind == peers.OUTPUT:
            self._first.write(*fields)
            remote.link.send(peers.CREDIT, len(fields[1]))
        elif kind == peers.JOINED:
            remote.srun_line = fields[0]
            self._send_requests(remote)
            if all(each.srun_line is not None for each in self._remotes):
                self._launch()
        elif kind == peers.EXITED:
            self._exited(remote, *fields)
        elif kind == peers.TROUBLE:
            self._troubled(*fields)
        elif kind == peers.ENDING:
            remote.is_ending = True
        elif kind == peers.DONE:
            self.cpu_time, self.peak = self.cpu_time + fields[0], max(self.peak, fields[1])
            self._drop(remote)

    def _launch(self) -> None:
        if self._has_launched or self._is_dismissed:
            return
        self._has_launched = True
        if self._services.supervisor.steps:
            self._resources.set_srun_lines(self._srun_lines())
        self._first.launch()

    def _srun_lines(self) -> list[str]:
        variable = self._services.environments.node.gpu_variable
        others = (
            remote.srun_line
            or mpi_variables.srun_share(remote.node.host, variable, remote.node.gpus, (), "")
            for remote in self._remotes
        )
        return [self._resources.srun_line(), *others]

    def _send_requests(self, remote: _RemoteNode) -> None:
        while remote.waiting and remote.link and remote.srun_line is not None:
            number = remote.waiting.pop(0)
            request, agent = self._requests[number], self._services.environments.node.agent
            remote.link.send(
                peers.LAUNCH, number, request.code, request.environment, request.cwd, agent
            )

    def _exited(self, remote: _RemoteNode, number: int, status: int) -> None:
        if number == 0:
            self._first.copy_exited(status, remote.node.host)
            return
        request = self._requests.pop(number)
        request.answer(status if status >= 0 else 128 - status)
        if status:
            check = partial(self._check_launcher, request.launcher, remote.node.host, status)
            self._services.loop.after(_LAUNCHER_PATIENCE, check)

    def _check_launcher(self, pid: int, host: str, status: int) -> None:
        """Hydra waits forever for a helper that has died."""
        found = procfs.describe(pid)
        if not found or found.is_zombie or not found.name.startswith(_HANGING_LAUNCHERS):
            return
        if self._services.supervisor.process_set_of(pid) is self._resources.processes:
            message = f"The launcher's helper on {host} ended with status {status}. See stderr."
            self._first.fail(m.LAUNCH, message)

    def _check_reach(self) -> None:
        if self._is_dismissed or time.monotonic() < self._give_up_at:
            return
        for remote in self._remotes:
            if remote.srun_line is None and (remote.waiting or self._each_node):
                self._first.fail(
                    m.LAUNCH,
                    f"The worker on {self._run.nodes[0].host} cannot reach the one on "
                    f"{remote.node.host}. Check that the nodes may connect to each other.",
                )

    def _troubled(self, reason: str, message: str | None) -> None:
        self.trouble = self.trouble or (reason, message)
        self._first.fail(reason, message)

    def _lost(self, remote: _RemoteNode) -> None:
        if not remote.is_done:
            self._troubled(m.WORKER_LOST, f"The worker on {remote.node.host} stopped answering.")
            self._drop(remote)

    def _drop_silent(self, even_if_ending: bool = False) -> None:
        for remote in self._remotes:
            if even_if_ending or not remote.is_ending:
                self._lost(remote)

    def _drop(self, remote: _RemoteNode) -> None:
        remote.is_done = True
        if remote.link:
            remote.link.close()
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._on_done and all(remote.is_done for remote in self._remotes):
            on_done, self._on_done = self._on_done, None
            while self._requests:
                self._requests.popitem()[1].answer(255)
            on_done()
