"""Drives the `WorkerMachine`: feeds it events, and carries out its effects."""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from pilot.model.job import Template
from pilot.output.relay import FileOperation
from pilot.output.sender import Sender
from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.protocol.access import Access
from pilot.protocol.connection import Connection, error_of
from pilot.protocol.schema import Malformed
from pilot.worker import machine as decisions
from pilot.worker.calls.call_processes import CallProcesses
from pilot.worker.io.log import log
from pilot.worker.io.server_link import ServerLink
from pilot.worker.machine import WorkerMachine
from pilot.worker.process.watchdog import ENDING_SIGNALS
from pilot.worker.task.first_node import FirstNode
from pilot.worker.task.other_node import OtherNode
from pilot.worker.task.resources import RunResources
from pilot.worker.task.services import Services

_TICK = 0.1
_CLOSE_PACKS_EVERY = 2.0
_RELAY_RPC = 1  # one is in flight at a time; 0 is `dial`'s ping


class Runtime:
    def __init__(
        self, services: Services, machine: WorkerMachine, locate: Callable[[], Access], relays: bool
    ) -> None:
        self._services, self._machine, self._loop = services, machine, services.loop
        self._link = ServerLink(services.loop, locate, self)
        self._sender: Sender | None = None
        if relays:
            self._sender = Sender(self._relay, services.environments.node.scratch)
            services.outputs.sender = self._sender
        self._running: dict[int, FirstNode | OtherNode] = {}
        self._calls = CallProcesses(services, self._ended)
        self._exit: decisions.Exit | None = None
        self._alarm = 0.0
        self._has_greeted = False

    def run(self, connection: Connection | None, lifeline: int) -> decisions.Exit:
        """Runs until the worker leaves. `lifeline` becomes readable if the watchdog is killed."""
        loop = self._loop
        for number in ENDING_SIGNALS:
            loop.on_signal(number, self._ender(f"it got {number.name}"))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        orphaned = self._ender("its parent process was killed")

        def lose_parent() -> None:
            loop.unwatch(lifeline)
            orphaned()

        loop.watch(lifeline, lose_parent)
        self._tick()
        self._close_packs()
        if connection:
            self._link.adopt(connection)
        else:
            self._link.redial()
        while self._act() is None:
            loop.turn()
        assert self._exit
        self._calls.close()
        while self._services.supervisor.is_busy:
            loop.turn()
        self._services.outputs.close_packs()
        if self._sender and self._sender.backlog:
            log("Some output is lost: it had not reached the server.")
        return self._exit

    def connected(self) -> None:
        self._has_greeted = False
        if self._sender is None:
            self._greet()
            return
        # Output goes first, so that a task which has ended meanwhile is not reported without it.
        self._sender.connected()
        self._sender.when_delivered(self._greet)
        self._loop.after(m.heartbeat_interval(self._services.worker_timeout), self._greet)

    def disconnected(self) -> None:
        if self._sender:
            self._sender.disconnected()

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
        elif self._sender and kind in (wire.REPLY, wire.ERROR) and fields[0] == _RELAY_RPC:
            self._sender.answered(fields[1] if kind == wire.REPLY else str(error_of(fields)))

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

    def _ender(self, why: str) -> Callable[[], None]:
        return lambda: self._machine.told_to_end(why, time.monotonic())

    def _relay(self, requests: Sequence[FileOperation]) -> None:
        self._link.send(wire.RPC, _RELAY_RPC, "relay_output", (requests,))

    def _tick(self) -> None:
        now = time.monotonic()
        self._loop.after(_TICK, self._tick)
        self._machine.tick(now)
        self._carry_out()  # a `Redial` must come before stale frames are read
        self._services.supervisor.tick(now)
        self._calls.tick(now)

    def _close_packs(self) -> None:
        self._loop.after(_CLOSE_PACKS_EVERY, self._close_packs)
        self._services.outputs.close_packs()

    def _act(self) -> decisions.Exit | None:
        self._carry_out()
        if self._sender:
            self._sender.flush()
        if self._has_greeted and (frame := self._machine.take_frame(time.monotonic())):
            self._link.send(wire.LINK, *frame.fields())
        if (send_by := self._machine.send_by) and send_by != self._alarm:
            self._alarm = send_by
            self._loop.after(send_by - time.monotonic(), lambda: None)  # `_act` follows every turn
        return self._exit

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
                if running := self._running.get(effect.run):
                    running.end(effect.reason)
                else:
                    self._calls.end(effect.run)
            case decisions.Signal():
                if running := self._running.get(effect.run):
                    running.signal(effect.signal)
                else:
                    self._calls.signal(effect.run, effect.signal)
            case decisions.Redial():
                self._link.redial()
            case decisions.Exit():
                self._exit = effect

    def _start(self, run: m.Run, template: Template) -> None:
        if template.interpreter and not run.node_rank:
            self._calls.start(run, template)
            return
        self._calls.make_room(run, template)
        resources = RunResources(self._services, run, template)
        if run.node_rank:
            self._running[run.id] = OtherNode(self._services, resources, run, self._ended)
        else:
            self._running[run.id] = FirstNode(self._services, resources, run, template, self._ended)
        self._running[run.id].start()

    def _ended(self, ended: m.Ended) -> None:
        self._running.pop(ended.run, None)
        self._machine.exited(ended, time.monotonic())
