"""Drives the `WorkerMachine`: feeds it events, and carries out its effects."""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from pilot.model.job import Template
from pilot.output.relay import FileOperation
from pilot.output.sender import Senders
from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.protocol.access import Access
from pilot.protocol.connection import Connection, error_of
from pilot.protocol.folder import Folder
from pilot.protocol.schema import Malformed
from pilot.worker import machine as decisions
from pilot.worker.calls.call_processes import CallProcesses
from pilot.worker.calls.staging import Staging
from pilot.worker.io.log import log
from pilot.worker.io.server_link import ServerLink
from pilot.worker.io.server_rpcs import ServerRpcs
from pilot.worker.machine import WorkerMachine
from pilot.worker.process import procfs
from pilot.worker.process.watchdog import ENDING_SIGNALS
from pilot.worker.task.attachments import Attachments
from pilot.worker.task.first_node import FirstNode
from pilot.worker.task.other_node import OtherNode
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services
from pilot.worker.task.terminal_node import TerminalNode
from pilot.worker.usage.gpu_reader import GpuReader
from pilot.worker.usage.gpu_watch import GpuWatch
from pilot.worker.usage.meters import Meters

SIGNALS = (*ENDING_SIGNALS, signal.SIGCONT, signal.SIGCHLD)  # all that the loop handles

_TICK = 0.1
_CLOSE_PACKS_EVERY = 2.0
_SUSPENDED = 3.0  # a tick this late means that the worker was stopped
_LAST_WRITES = 5.0  # seconds


class Runtime:
    def __init__(
        self,
        services: Services,
        machine: WorkerMachine,
        locate: Callable[[], Access],
        folder: Folder | None,
        gpu_reader: GpuReader | None,
    ) -> None:
        """`folder` is the server's, unless the worker was given an access file instead."""
        self._services, self._machine, self._loop = services, machine, services.loop
        self._link = ServerLink(services.loop, locate, self)
        self._waits = services.supervisor.waits
        services.progress = machine
        system = services.environments.node.system
        # A system with a witness signals each process of the job's session, one after the other.
        machine.doubts_successes = bool(system and system.variables.witness)
        self._senders: Senders | None = None
        if folder is None:
            self._senders = Senders(self._relay, services.environments.node.scratch)
            services.outputs.senders = self._senders
        self._running: dict[int, FirstNode | OtherNode] = {}
        self._rpcs = ServerRpcs(services.loop, self._link.send)
        self._staging = Staging(services, self._rpcs, folder, self._ended)
        self._calls = CallProcesses(services, self._staging.ended)
        self._meters = Meters(services.supervisor)
        self._gpus = gpu_reader and GpuWatch(
            gpu_reader, services.supervisor, self._meters, self._exited
        )
        self._attachments = Attachments(
            services, self._link.send, self._running, self._calls.first_run_of
        )
        self._exit: decisions.Exit | None = None
        self._alarm = 0.0
        self._last_tick = time.monotonic()
        self._last_pause = (0.0, 0.0)  # when it ended, and its length
        self._has_greeted = False

    def run(self, connection: Connection | None, lifeline: int) -> decisions.Exit:
        """Runs until the worker leaves. `lifeline` becomes readable if the watchdog is killed."""
        loop = self._loop
        for number in ENDING_SIGNALS:
            loop.on_signal(number, self._ender(number))
        loop.on_signal(signal.SIGCONT, self._continued)

        def lose_parent() -> None:
            loop.unwatch(lifeline)
            is_replaced = bool(self._machine.profile.node_script)
            self._machine.told_to_end(
                "its parent process was killed", time.monotonic(), is_replaced
            )

        loop.watch(lifeline, lose_parent)
        self._tick()
        self._close_packs()
        if connection:
            self._link.adopt(connection)
        else:
            self._link.redial()
        loop.run(self._act)
        assert self._exit
        self._calls.close()
        loop.run(lambda: not self._services.supervisor.is_busy)
        writers, deadline = self._services.outputs.writers, time.monotonic() + _LAST_WRITES
        writers.close_files()
        loop.run(lambda: writers.are_idle or time.monotonic() > deadline)
        if self._senders and self._senders.backlog:
            log("Some output is lost: it had not reached the server.")
        return self._exit

    @property
    def complaint(self) -> str:
        """Why the server is out of reach, if it is."""
        return self._link.complaint

    def connected(self) -> None:
        self._has_greeted = False
        self._rpcs.connected()
        if self._senders is None:
            self._greet()
            return
        # Output goes first, so that a task which has ended meanwhile is not reported without it.
        self._senders.connected(self._greet)
        self._loop.after(m.heartbeat_interval(self._services.worker_timeout), self._greet)

    def disconnected(self) -> None:
        if self._senders:
            self._senders.disconnected()

    def received(self, kind: str, fields: tuple[Any, ...]) -> None:
        if kind == wire.LINK:
            try:
                frame = m.read_frame(fields)
            except Malformed as error:
                log(f"The server sent something unreadable: {error}.")
                return
            self._machine.received(frame, time.monotonic())
            if frame.number == 0 and frame.messages and type(frame.messages[0]) is m.Welcome:
                self._welcomed(frame.messages[0])
        elif kind == wire.TO_TASK:
            self._carry_out()  # its run may have come with the frame before
            self._attachments.received(fields)
        elif kind in (wire.REPLY, wire.ERROR) and self._rpcs.is_own(fields[0]):
            self._rpcs.answered(kind, fields)
        elif self._senders and kind in (wire.REPLY, wire.ERROR):
            answers = fields[1] if kind == wire.REPLY else str(error_of(fields))
            self._senders.answered(fields[0], answers)

    def _greet(self) -> None:
        if not self._has_greeted:
            self._has_greeted = True
            self._machine.connected(time.monotonic())

    def _welcomed(self, welcome: m.Welcome) -> None:
        if not welcome.worker:
            return  # the server is turning this worker away
        self._services.environments.set_worker_id(welcome.worker, welcome.store)
        self._services.outputs.store = welcome.store
        self._services.worker_timeout = welcome.worker_timeout
        log(f"Connected as worker {welcome.worker}.")

    def _ender(self, number: signal.Signals) -> Callable[[], None]:
        node = self._services.environments.node
        named = node.own.get(node.system.variables.witness, "") if node.system else ""
        # A container may have a session, or process ids, of its own.
        is_near = named.isdecimal() and procfs.is_in_our_session(int(named))
        witness = int(named) if is_near and number == signal.SIGTERM else None

        def end() -> None:
            self._services.supervisor.witness = witness or self._services.supervisor.witness
            self._machine.told_to_end(f"it got {number.name}", time.monotonic())

        return end

    def _continued(self) -> None:
        """Batch systems resume a suspended job with SIGCONT."""
        now = time.monotonic()
        self._note_pause(now)
        (ended, seconds), self._last_pause = self._last_pause, (0.0, 0.0)
        if now - ended < _SUSPENDED and self._services.environments.node.system:
            self._machine.walltime_paused(seconds, now)
            self._services.ends_at = self._services.ends_at and self._services.ends_at + seconds

    def _note_pause(self, now: float) -> None:
        seconds, self._last_tick = now - self._last_tick, now
        if seconds > _SUSPENDED:
            self._last_pause = now, seconds
            self._machine.resumed(seconds)
            self._waits.postpone(seconds)

    def _relay(self, job: int, requests: Sequence[FileOperation]) -> None:
        self._link.send(wire.RPC, job, "relay_output", (requests,))

    def _tick(self) -> None:
        now = time.monotonic()
        self._loop.after(_TICK, self._tick)
        self._note_pause(now)
        if now == self._last_pause[0] and self._services.environments.node.system:
            self._machine.redial_if_unheard(now)
            self._carry_out()
            return  # a SIGCONT that would move the deadline may not have been read yet
        self._machine.stalled(self._waits.review(now), now)
        self._machine.tick(now)
        self._carry_out()  # a `Redial` must come before stale frames are read
        self._services.supervisor.tick(now)
        self._meters.tick(now)
        if self._gpus:
            self._gpus.tick(now)
        self._machine.tell_use(self._meters.report, now)
        self._services.outputs.writers.tick(now)
        self._calls.tick(now)
        self._staging.tick(now)

    def _close_packs(self) -> None:
        self._loop.after(_CLOSE_PACKS_EVERY, self._close_packs)
        self._services.outputs.writers.close_files()
        if self._senders:
            self._senders.close_idle()

    def _act(self) -> bool:
        """Whether the worker is to exit."""
        self._carry_out()
        if self._senders:
            self._senders.flush()
        if self._has_greeted and (frame := self._machine.take_frame(time.monotonic())):
            self._link.send(wire.LINK, *frame.fields())
        if (send_by := self._machine.send_by) and send_by != self._alarm:
            self._alarm = send_by
            self._loop.after(send_by - time.monotonic(), lambda: None)  # `_act` follows every turn
        return self._exit is not None

    def _carry_out(self) -> None:
        while effects := self._machine.effects:
            self._machine.effects = []
            for effect in effects:
                self._do(effect)

    def _do(self, effect: decisions.Effect) -> None:
        match effect:
            case decisions.Start():
                self._start(effect.run, effect.template)
            case decisions.End():
                self._waits.hurry(effect.run)
                if running := self._running.get(effect.run):
                    running.end(effect.reason)
                elif not self._staging.end(effect.run):
                    self._calls.end(effect.run)
            case decisions.Signal():
                if running := self._running.get(effect.run):
                    running.signal(effect.signal, effect.to)
                else:
                    self._calls.signal(effect.run, effect.signal)
            case decisions.Redial():
                self._link.redial()
            case decisions.Exit():
                self._exit = effect

    def _start(self, run: m.Run, template: Template) -> None:
        if template.interpreter and not run.node_rank:
            self._staging.start(run, template, self._calls.start)
            return
        self._calls.make_room(run, template)
        resources = RunResources(self._services, run, template)
        if run.node_rank:
            self._running[run.id] = OtherNode(self._services, resources, run, self._ended)
        else:
            node = TerminalNode if template.pty else FirstNode
            self._running[run.id] = node(self._services, resources, run, template, self._ended)
        self._running[run.id].start()

    def _ended(self, ended: m.Ended) -> None:
        self._running.pop(ended.run, None)
        now = time.monotonic()
        ended = self._meters.finish(ended, now)
        if self._gpus:
            self._gpus.ended(ended, *self._machine.started_as(ended.run), now)
        else:
            self._machine.exited(ended, now)

    def _exited(self, ended: m.Ended) -> None:
        self._machine.exited(ended, time.monotonic())
