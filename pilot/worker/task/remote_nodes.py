"""The other nodes of a multi-node run, as its first node sees them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.worker.environment.hostfiles import alias
from pilot.worker.io import peer_messages as peer
from pilot.worker.task.interfaces import LaunchRequest, Link, Resources, RunHost

_DIAL_PAUSE = 0.5
_START_ANYWAY = 10.0  # a command that needs no launcher runs even if the nodes cannot meet
_BEYOND_TIMEOUT = 5.0  # after `worker_timeout` and this, the server has reported a dead node
_ANSWER_PATIENCE, _HURRIED_PATIENCE = 10.0, 2.0  # for a node to answer `Dismiss`
_LAUNCHER_PATIENCE = 5.0  # for a launcher to exit after its helper has failed
_AGENT_FAILED = 255  # as ssh


class FirstNodeCallbacks(Protocol):
    def start_command(self) -> None: ...
    def write(self, stream: int, data: bytes) -> None: ...
    def when_writable(self, then: Callable[[], object]) -> None: ...

    def when_written(self, then: Callable[[], object]) -> None: ...

    def fail(self, reason: str, message: str | None) -> None: ...
    def copy_exited(self, status: int, host: str | None) -> None: ...


@dataclass
class _RemoteNode:
    node: m.Node
    link: Link | None = None
    share_line: str | None = None  # set once it has joined
    unsent: list[int] = field(default_factory=list)  # launch requests that wait for it to join
    is_ending: bool = False
    is_done: bool = False

    @property
    def has_joined(self) -> bool:
        return self.share_line is not None

    def goes_by(self, name: str) -> bool:
        """Whether `name` is its host name, with or without a domain, or its name in Slurm."""
        names = (self.node.host, (self.share_line or "").partition("|")[0])
        return name in names or name.partition(".")[0] == self.node.host.partition(".")[0]


class RemoteNodes:
    """Dials the other nodes, starts processes on them, takes their output, and dismisses them."""

    def __init__(
        self,
        host: RunHost,
        resources: Resources,
        run: m.Run,
        template: Template,
        first: FirstNodeCallbacks,
    ) -> None:
        self._host, self._resources, self._run, self._first = host, resources, run, first
        self._each_node = template.each_node
        self._remotes = [_RemoteNode(node) for node in run.nodes[1:]]
        self._requests: dict[int, LaunchRequest] = {}  # unanswered, by process number
        self._numbers = itertools.count(peer.COPY + 1)
        self._has_started = self._is_dismissed = self._is_overdue = False
        self._on_done: Callable[[], object] | None = None
        self.cpu_time, self.peak_mem = 0.0, 0
        self.trouble: peer.Trouble | None = None  # the first that any of them had
        for remote in self._remotes:
            self._dial(remote)
        host.loop.after(host.worker_timeout + _BEYOND_TIMEOUT, self._become_overdue)
        if not template.each_node:
            host.loop.after(_START_ANYWAY, self._start_command)

    def start_copies(self) -> None:
        """Starts an `--each-node` command on the other nodes, all of which have joined."""
        start = peer.Start(port=self._resources.port, share_lines=self._share_lines())
        for remote in self._remotes:
            assert remote.link
            remote.link.send(start)

    def forward(self, request: LaunchRequest) -> None:
        """Runs a launcher's shell code on the node that it names."""
        remote = self._find(request.host)
        if remote is None or self._is_dismissed:
            hosts = [node.host for node in self._run.nodes]
            self._first.fail(m.LAUNCH, refuse_host(request, hosts))
            return
        number = next(self._numbers)
        self._requests[number] = request
        remote.unsent.append(number)
        self._send_requests(remote)
        self._check_reach()

    def dismiss(self, then: Callable[[], object], patient: bool) -> None:
        """Tells the nodes to end their processes. Runs `then` once each has, or proves silent."""
        self._is_dismissed, self._on_done = True, then
        for remote in self._remotes:
            if remote.link:
                remote.link.send(peer.Dismiss())
            else:
                remote.is_done = True
        loop = self._host.loop
        loop.after(_ANSWER_PATIENCE if patient else _HURRIED_PATIENCE, self._drop_silent)
        patience = self._resources.grace + _ANSWER_PATIENCE
        loop.after(patience, partial(self._drop_silent, even_if_ending=True))
        self._finish_if_done()

    def _find(self, name: str) -> _RemoteNode | None:
        exact = (
            remote
            for n, remote in enumerate(self._remotes, 1)
            if name in (remote.node.host, alias(n))
        )
        loose = (remote for remote in self._remotes if remote.goes_by(name))
        return next(itertools.chain(exact, loose), None)

    def _dial(self, remote: _RemoteNode) -> None:
        if not self._is_dismissed:
            self._host.peers.dial(
                remote.node.contact,
                then=partial(self._dialled, remote),
                on_message=partial(self._received, remote),
                on_broken=partial(self._lost, remote),
            )

    def _dialled(self, remote: _RemoteNode, link: Link | None) -> None:
        if link is None:
            self._host.loop.after(_DIAL_PAUSE, partial(self._dial, remote))
        elif self._is_dismissed:
            link.close()
        else:
            remote.link = link
            link.send(peer.Join(run=self._run.id))

    def _received(self, remote: _RemoteNode, message: peer.Message) -> None:
        assert remote.link
        match message:
            case peer.Output():
                self._first.write(message.stream, message.data)
                self._first.when_writable(partial(remote.link.send, peer.Credit(len(message.data))))
            case peer.Joined():
                remote.share_line = message.share_line
                self._send_requests(remote)
                if all(each.has_joined for each in self._remotes):
                    self._start_command()
            case peer.Exited():
                self._exited(remote, message)
            case peer.Trouble():
                self._troubled(message)
            case peer.Ending():
                remote.is_ending = True
            case peer.Done():
                self.cpu_time += message.cpu_time
                self.peak_mem = max(self.peak_mem, message.peak_mem)
                self._drop(remote)

    def _start_command(self) -> None:
        if not self._has_started and not self._is_dismissed:
            self._has_started = True
            self._resources.set_share_lines(self._share_lines())
            self._first.start_command()

    def _share_lines(self) -> tuple[str, ...]:
        others = (
            remote.share_line or self._resources.share_line(rank)
            for rank, remote in enumerate(self._remotes, 1)
        )
        return self._resources.share_line(), *others

    def _send_requests(self, remote: _RemoteNode) -> None:
        while remote.unsent and remote.link and remote.has_joined:
            number = remote.unsent.pop(0)
            remote.link.send(self._requests[number].message(number))

    def _exited(self, remote: _RemoteNode, exited: peer.Exited) -> None:
        status, host = exited.status, remote.node.host
        if exited.process == peer.COPY:
            self._first.copy_exited(status, host)
            return
        # The script goes on to write to the same files, so the helper's output must be there first.
        self._first.when_written(partial(self._answer, exited.process, host, status))

    def _answer(self, process: int, host: str, status: int) -> None:
        if (request := self._requests.pop(process, None)) is None:
            return
        request.answer(status if status >= 0 else 128 - status)
        if status:
            check = partial(self._check_launcher, request.launcher, host, status)
            self._host.loop.after(_LAUNCHER_PATIENCE, check)

    def _check_launcher(self, pid: int, host: str, status: int) -> None:
        """Fails the run if its launcher outlives a failed helper: MPICH's would wait for ever."""
        if self._resources.has_hanging_launcher(pid):
            message = f"The launcher's helper on {host} ended with status {status}. See stderr."
            self._first.fail(m.LAUNCH, message)

    def _become_overdue(self) -> None:
        self._is_overdue = True
        self._check_reach()

    def _check_reach(self) -> None:
        """Fails the run if it needs a node that still cannot be dialled after the time allowed.

        A node that answers but has not joined is waiting for the server to send it the run. The
        server will do that or end the run, so such a node is waited for.
        """
        if self._is_dismissed or not self._is_overdue:
            return
        for remote in self._remotes:
            if remote.link is None and (remote.unsent or self._each_node):
                self._first.fail(
                    m.LAUNCH,
                    f"The worker on {self._run.nodes[0].host} cannot reach the one on "
                    f"{remote.node.host}. Check that the nodes may connect to each other.",
                )

    def _troubled(self, trouble: peer.Trouble) -> None:
        self.trouble = self.trouble or trouble
        self._first.fail(trouble.reason, trouble.message)

    def _lost(self, remote: _RemoteNode) -> None:
        if not remote.is_done:
            message = f"The worker on {remote.node.host} stopped answering."
            self._troubled(peer.Trouble(reason=m.WORKER_LOST, message=message))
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
                self._requests.popitem()[1].answer(_AGENT_FAILED)
            on_done()


def refuse_host(request: LaunchRequest, hosts: Sequence[str]) -> str:
    """Answers that the request's host is not among the task's `hosts`. Returns that message."""
    message = (
        f"The launcher asked for {request.host}, but the task has {', '.join(hosts)}. "
        "Leave out its own list of hosts, or use $PQ_HOSTFILE."
    )
    request.answer(_AGENT_FAILED, message)
    return message
