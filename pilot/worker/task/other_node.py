"""A multi-node run on any node but its first: starts what that node asks for."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pilot.model.job import Template
from pilot.output.paths import STREAMS
from pilot.protocol import messages as m
from pilot.worker.environment.variables import arguments_for, carried_over
from pilot.worker.io import peers
from pilot.worker.process import procfs
from pilot.worker.process.pipes import Pipe, open_pipes
from pilot.worker.process.spawn import Environment, LaunchError
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_WINDOW = 1 << 20  # of output that the first node has not written yet
_HEARTBEAT = 1.0


class OtherNode:
    """The first node reports the outcome. This one keeps silent until the server ends the run,
    unless it has no first node to tell."""

    def __init__(
        self,
        services: Services,
        run: m.Run,
        template: Template,
        report: Callable[[m.Ended], object],
    ) -> None:
        self._services, self._run, self._template, self._report = services, run, template, report
        self._resources = RunResources(services, run, template)
        self._peer: bytes | None = None
        self._pipes: list[Pipe] = []
        self._unwritten = 0
        self._copy: int | None = None
        self._ended: m.Ended | None = None
        self._is_ending = self._is_gone = False

    def start(self) -> None:
        resources = self._resources
        resources.take_cpus()
        resources.processes.on_memory_exceeded = lambda: self._trouble(
            m.MEMORY, resources.describe_memory_excess()
        )
        failure = None
        try:
            resources.prepare()
        except LaunchError as error:
            failure = str(error)
        self._services.peers.expect(self._run.id, peers.RunCallbacks(self._joined, self._received))
        if failure:
            self._trouble(m.LAUNCH, failure)

    def end(self, reason: str = m.KILLED, message: str | None = None) -> None:
        if self._ended:
            return
        self._ended = m.Ended(self._run.id, reason, message=message)
        if self._is_gone:
            self._finish()
        elif not self._is_ending:
            self._send(peers.TROUBLE, reason, message)
            self._release()

    def signal(self, number: int) -> None:
        if self._copy:
            procfs.send(-self._copy, number)

    def _trouble(self, reason: str, message: str) -> None:
        if self._send(peers.TROUBLE, reason, message):
            self._release()
        else:
            self.end(reason, message)

    def _joined(self, peer: bytes) -> None:
        self._peer = peer
        if not self._is_ending:
            self._send(peers.JOINED, self._resources.srun_line())
            self._services.loop.after(_HEARTBEAT, self._beat)

    def _beat(self) -> None:
        if self._is_ending:
            return
        if self._send(peers.HEARTBEAT):
            self._services.loop.after(_HEARTBEAT, self._beat)
        else:
            self.end(m.WORKER_LOST, f"The worker on {self._run.nodes[0].host} stopped answering.")

    def _received(self, kind: str, fields: tuple[Any, ...]) -> None:
        if kind == peers.CREDIT:
            was_paused = self._unwritten > _WINDOW
            self._unwritten -= fields[0]
            if was_paused and self._unwritten <= _WINDOW:
                for pipe in self._pipes:
                    pipe.resume()
        elif self._is_ending:
            return
        elif kind == peers.START:
            self._start_copy(*fields)
        elif kind == peers.LAUNCH:
            self._launch(*fields)
        elif kind == peers.DISMISS:
            self._release()

    def _start_copy(self, port: int, srun_lines: Sequence[str]) -> None:
        resources = self._resources
        resources.set_port(port)
        if self._services.supervisor.steps:
            resources.set_srun_lines(srun_lines)
        self._copy = self._spawn(0, arguments_for(self._run, resources.hostfile))

    def _launch(
        self, number: int, code: str, theirs: Mapping[bytes, bytes], cwd: str, agent: str
    ) -> None:
        environment = carried_over(theirs, self._resources.variables, self._template.tmpdir)
        # Open MPI's helper insists on finding the agent that its arguments name.
        code = code.replace(agent, self._services.environments.node.agent)
        self._spawn(number, ["/bin/sh", "-c", code], environment, cwd if os.path.isdir(cwd) else "")

    def _spawn(
        self, number: int, argv: Sequence[str], variables: Environment | None = None, cwd: str = ""
    ) -> int | None:
        try:
            pipes = open_pipes(self._services.loop, STREAMS, self._forward)
            self._pipes = [*(pipe for pipe in self._pipes if not pipe.is_closed), *pipes]
            inlets, on_exit = [pipe.inlet for pipe in pipes], partial(self._exited, number, pipes)
            pid = self._resources.spawn(argv, inlets, on_exit, variables, cwd)
        except LaunchError as error:
            self._trouble(m.LAUNCH, str(error))
            return None
        for pipe in pipes:
            pipe.hand_over()
        return pid

    def _forward(self, stream: int, data: bytes) -> None:
        self._send(peers.OUTPUT, stream, data)
        self._unwritten += len(data)
        if self._unwritten > _WINDOW:
            for pipe in self._pipes:
                pipe.pause()

    def _exited(self, number: int, pipes: Sequence[Pipe], status: int) -> None:
        if number == 0:
            self._copy = None
        for pipe in pipes:
            pipe.drain()
        self._send(peers.EXITED, number, status)

    def _release(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._send(peers.ENDING)
            self._resources.release(self._gone)

    def _gone(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._send(peers.DONE, self._resources.processes.cpu_time, self._resources.processes.peak)
        self._is_gone = True
        if self._ended:
            self._finish()

    def _finish(self) -> None:
        assert self._ended
        self._services.peers.forget(self._run.id, self._peer)
        self._report(self._ended._replace(peak_mem=self._resources.processes.peak))

    def _send(self, kind: str, *fields: object) -> bool:
        return self._peer is not None and self._services.peers.send(self._peer, kind, *fields)
