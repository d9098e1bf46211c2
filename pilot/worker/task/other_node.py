"""A multi-node run on any node but its first: starts what that node asks for."""

from collections.abc import Callable
from functools import partial

from pilot.protocol import messages as m
from pilot.worker.io import peer_messages as peer
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.interfaces import Child, OnExit, OnOutput, Resources, RunHost, Started

_WINDOW = 1 << 20  # the most output that may be sent before the first node has written it
_HEARTBEAT = 1.0


class OtherNode:
    """Runs processes for a run's first node, and sends it their output and exit codes.

    It is the first node that tells the server how the run went. So this node reports only after
    `end`, which normally follows that report, or if it has no first node to tell of its trouble.
    """

    def __init__(
        self, host: RunHost, resources: Resources, run: m.Run, report: Callable[[m.Ended], object]
    ) -> None:
        self._host, self._resources, self._run, self._report = host, resources, run, report
        self._peer: bytes | None = None  # the first node's connection, once it has joined
        self._children: dict[int, Child] = {}  # by process number, while output may still come
        self._running: set[int] = set()  # process numbers
        self._unwritten = 0  # bytes of output that the first node has not given credit for
        self._ended: m.Ended | None = None  # what to report, once that is settled
        self._shortage: LaunchError | None = None
        self._is_prepared = self._is_releasing = self._is_released = False

    def start(self) -> None:
        self._resources.take_cpus()
        self._resources.watch(self._trouble, self._forward)
        self._host.peers.joins.expect(self._run.id, self._joined, self._received)
        self._resources.prepare(self._prepared)

    def end(self, reason: str = m.KILLED, message: str | None = None) -> None:
        if self._ended:
            return
        self._ended = m.Ended(run=self._run.id, reason=reason, message=message)
        if self._is_released:
            self._finish()
        elif not self._is_releasing:
            self._send(peer.Trouble(reason=reason, message=message))
            self._release()

    def signal(self, number: int, to: str | None = None) -> None:
        self._resources.signal(number, to)

    def _trouble(self, reason: str, message: str | None) -> None:
        if self._send(peer.Trouble(reason=reason, message=message)):
            self._release()
        else:
            self.end(reason, message)

    def _cannot_go_on(self, error: LaunchError) -> None:
        self._shortage = error if error.shortage else None
        self._trouble(m.LAUNCH, str(error))

    def _prepared(self, error: LaunchError | None) -> None:
        if error:
            self._cannot_go_on(error)
        else:
            self._is_prepared = True
            self._make_folders()

    def _joined(self, first_node: bytes) -> None:
        self._peer = first_node
        self._make_folders()

    def _make_folders(self) -> None:
        if self._is_prepared and self._peer is not None and not self._is_releasing:
            self._resources.make_folders(self._folders_made)

    def _folders_made(self, error: LaunchError | None) -> None:
        if error:
            self._cannot_go_on(error)
            return
        self._host.progress.began(self._run.id, self._host.loop.now())
        self._send(peer.Joined(share_line=self._resources.share_line()))
        self._host.loop.after(_HEARTBEAT, self._beat)

    def _beat(self) -> None:
        if self._is_releasing:
            return
        if self._send(peer.Heartbeat()):
            self._host.loop.after(_HEARTBEAT, self._beat)
        else:
            self.end(m.WORKER_LOST, f"The worker on {self._run.nodes[0].host} stopped answering.")

    def _received(self, message: peer.Message) -> None:
        match message:
            case peer.Credit():
                self._credited(message.size)
            case peer.Start() if not self._is_releasing:
                self._resources.set_port(message.port)
                self._resources.set_share_lines(message.share_lines)
                self._start(peer.COPY, self._resources.start_command)
            case peer.Launch() if not self._is_releasing:
                self._start(message.process, partial(self._resources.start_for_launcher, message))
            case peer.Dismiss():
                self._release()

    def _start(self, number: int, start: Callable[[OnOutput, OnExit, Started], object]) -> None:
        start(self._forward, partial(self._exited, number), partial(self._started, number))

    def _started(self, number: int, child: Child | LaunchError) -> None:
        if isinstance(child, LaunchError):
            self._cannot_go_on(child)
            return
        # A launcher may start thousands, one after another.
        self._children = {
            other: each
            for other, each in self._children.items()
            if other in self._running or not each.is_closed
        }
        self._children[number] = child
        self._running.add(number)

    def _forward(self, stream: int, data: bytes) -> None:
        self._send(peer.Output(stream=stream, data=data))
        self._unwritten += len(data)
        if self._unwritten > _WINDOW:
            for child in self._children.values():
                child.pause()

    def _credited(self, size: int) -> None:
        was_paused = self._unwritten > _WINDOW
        self._unwritten -= size
        if was_paused and self._unwritten <= _WINDOW:
            for child in self._children.values():
                child.resume()

    def _exited(self, number: int, status: int) -> None:
        self._running.remove(number)
        self._children[number].drain()
        self._send(peer.Exited(process=number, status=status))

    def _release(self) -> None:
        if not self._is_releasing:
            self._is_releasing = True
            self._host.progress.stopped(self._run.id, self._host.loop.now())
            self._send(peer.Ending())
            self._resources.release(partial(self._resources.remove_files, self._released))

    def _released(self) -> None:
        for child in self._children.values():
            child.close()
        self._send(peer.Done(cpu_time=self._resources.cpu_time, peak_mem=self._resources.peak_mem))
        self._is_released = True
        if self._ended:
            self._finish()

    def _finish(self) -> None:
        assert self._ended
        self._host.peers.joins.forget(self._run.id, self._peer)
        ended = self._ended._replace(peak_mem=self._resources.peak_mem)
        if error := self._shortage:  # the first node has only its words
            ended = ended._replace(
                message=str(error), shortage=error.shortage, full_folder=error.full_folder
            )
        self._report(ended)

    def _send(self, message: peer.FromOtherNode) -> bool:
        """False if the first node has not joined yet, or its connection is gone."""
        return self._peer is not None and self._host.peers.joins.send(self._peer, message)
