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


class Leader(Protocol):
    def launch(self) -> None: ...
    def write(self, stream: int, data: bytes) -> None: ...
    def fail(self, reason: str, message: str | None) -> None: ...
    def copy_exited(self, status: int, host: str | None) -> None: ...


@dataclass
class _RemoteNode:
    node: m.Node
    line: LoopConnection | None = None
    srun_share: str | None = None  # once it has joined
    waiting: list[int] = field(default_factory=list)  # agents' calls, until then
    is_ending: bool = False
    is_done: bool = False

    def goes_by(self, name: str) -> bool:
        names = (self.node.host, (self.srun_share or "").partition("|")[0])
        return name in names or name.partition(".")[0] == self.node.host.partition(".")[0]


class RemoteNodes:
    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        share: RunResources,
        leader: Leader,
    ) -> None:
        self._services, self._run, self._share, self._leader = services, run, share, leader
        self._each_node = template.each_node
        self._mates = [_RemoteNode(node) for node in run.nodes[1:]]
        self._calls: dict[int, AgentRequest] = {}
        self._numbers = itertools.count(1)  # 0 is a node's copy of the command
        self._has_launched = self._is_dismissed = False
        self._on_done: Callable[[], object] | None = None
        self._give_up_at = time.monotonic() + services.worker_timeout + _BEYOND_TIMEOUT
        self.cpu_time, self.peak = 0.0, 0
        self.trouble: tuple[str, str | None] | None = None  # a reason and a message
        for mate in self._mates:
            self._dial(mate)
        services.loop.after(services.worker_timeout + _BEYOND_TIMEOUT, self._check_reach)
        if not template.each_node:
            services.loop.after(_START_ANYWAY, self._launch)

    def start_copies(self) -> None:
        for mate in self._mates:
            assert mate.line
            mate.line.send(peers.START, self._share.port, self._srun_shares())

    def forward(self, call: AgentRequest) -> None:
        """Runs a launcher's command on the node that it names."""
        exact = [mate for mate in self._mates if mate.node.host == call.host]
        mate = next(iter(exact or [mate for mate in self._mates if mate.goes_by(call.host)]), None)
        if mate is None or self._is_dismissed:
            self._leader.fail(m.LAUNCH, call.refuse([node.host for node in self._run.nodes]))
            return
        number = next(self._numbers)
        self._calls[number] = call
        mate.waiting.append(number)
        self._send_calls(mate)
        self._check_reach()

    def dismiss(self, then: Callable[[], object], patient: bool) -> None:
        """Calls `then` once each node has ended its processes, or has proved silent."""
        self._is_dismissed, self._on_done = True, then
        for mate in self._mates:
            if mate.line:
                mate.line.send(peers.DISMISS)
            else:
                mate.is_done = True
        loop = self._services.loop
        loop.after(_ANSWER_PATIENCE if patient else _HURRIED_PATIENCE, self._drop_silent)
        loop.after(procfs.GRACE + _ANSWER_PATIENCE, partial(self._drop_silent, True))
        self._finish_if_done()

    def _dial(self, mate: _RemoteNode) -> None:
        if not self._is_dismissed:
            self._services.loop.in_thread(
                lambda: dial(peers.access_to(mate.node.contact), _DIAL_PATIENCE),
                partial(self._dialled, mate),
            )

    def _dialled(self, mate: _RemoteNode, outcome: Connection | Exception) -> None:
        if isinstance(outcome, Exception):
            self._services.loop.after(_DIAL_PAUSE, partial(self._dial, mate))
        elif self._is_dismissed:
            outcome.close()
        else:
            on_frame, on_broken = partial(self._received, mate), partial(self._lost, mate)
            mate.line = LoopConnection(self._services.loop, outcome, on_frame, on_broken)
            mate.line.send(peers.JOIN, self._run.id)

    def _received(self, mate: _RemoteNode, kind: str, fields: tuple[Any, ...]) -> None:
        assert mate.line
        if kind == peers.OUTPUT:
            self._leader.write(*fields)
            mate.line.send(peers.CREDIT, len(fields[1]))
        elif kind == peers.JOINED:
            mate.srun_share = fields[0]
            self._send_calls(mate)
            if all(each.srun_share is not None for each in self._mates):
                self._launch()
        elif kind == peers.EXITED:
            self._exited(mate, *fields)
        elif kind == peers.TROUBLE:
            self._troubled(*fields)
        elif kind == peers.ENDING:
            mate.is_ending = True
        elif kind == peers.DONE:
            self.cpu_time, self.peak = self.cpu_time + fields[0], max(self.peak, fields[1])
            self._drop(mate)

    def _launch(self) -> None:
        if self._has_launched or self._is_dismissed:
            return
        self._has_launched = True
        if self._services.supervisor.steps:
            self._share.set_srun_shares(self._srun_shares())
        self._leader.launch()

    def _srun_shares(self) -> list[str]:
        variable = self._services.environments.node.gpu_variable
        others = (
            mate.srun_share
            or mpi_variables.srun_share(mate.node.host, variable, mate.node.gpus, (), "")
            for mate in self._mates
        )
        return [self._share.srun_share(), *others]

    def _send_calls(self, mate: _RemoteNode) -> None:
        while mate.waiting and mate.line and mate.srun_share is not None:
            number = mate.waiting.pop(0)
            call, agent = self._calls[number], self._services.environments.node.agent
            mate.line.send(peers.LAUNCH, number, call.code, call.environment, call.cwd, agent)

    def _exited(self, mate: _RemoteNode, number: int, status: int) -> None:
        if number == 0:
            self._leader.copy_exited(status, mate.node.host)
            return
        call = self._calls.pop(number)
        call.answer(status if status >= 0 else 128 - status)
        if status:
            check = partial(self._check_launcher, call.launcher, mate.node.host, status)
            self._services.loop.after(_LAUNCHER_PATIENCE, check)

    def _check_launcher(self, pid: int, host: str, status: int) -> None:
        """Hydra waits forever for a helper that has died."""
        found = procfs.describe(pid)
        if not found or found.is_zombie or not found.name.startswith(_HANGING_LAUNCHERS):
            return
        if self._services.supervisor.family_of(pid) is self._share.family:
            message = f"The launcher's helper on {host} ended with status {status}. See stderr."
            self._leader.fail(m.LAUNCH, message)

    def _check_reach(self) -> None:
        if self._is_dismissed or time.monotonic() < self._give_up_at:
            return
        for mate in self._mates:
            if mate.srun_share is None and (mate.waiting or self._each_node):
                self._leader.fail(
                    m.LAUNCH,
                    f"The worker on {self._run.nodes[0].host} cannot reach the one on "
                    f"{mate.node.host}. Check that the nodes may connect to each other.",
                )

    def _troubled(self, reason: str, message: str | None) -> None:
        self.trouble = self.trouble or (reason, message)
        self._leader.fail(reason, message)

    def _lost(self, mate: _RemoteNode) -> None:
        if not mate.is_done:
            self._troubled(m.WORKER_LOST, f"The worker on {mate.node.host} stopped answering.")
            self._drop(mate)

    def _drop_silent(self, even_if_ending: bool = False) -> None:
        for mate in self._mates:
            if even_if_ending or not mate.is_ending:
                self._lost(mate)

    def _drop(self, mate: _RemoteNode) -> None:
        mate.is_done = True
        if mate.line:
            mate.line.close()
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._on_done and all(mate.is_done for mate in self._mates):
            on_done, self._on_done = self._on_done, None
            while self._calls:
                self._calls.popitem()[1].answer(255)
            on_done()
