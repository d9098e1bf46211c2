"""The server's loop: it feeds the machine from the socket, the effects' results and the folder."""

import contextlib
import gc
import math
import os
import sqlite3
import time
from typing import Any

import zmq

from autoalloc.backends.base import Rejected
from autoalloc.effects import Submit
from pilot.protocol import wire
from pilot.protocol.listener import Listener
from pilot.protocol.messages import Farewell
from pilot.protocol.schema import Malformed, read
from pilot.server.api.handlers import ClientEffect
from pilot.server.io.clock import Clock
from pilot.server.io.descriptors import Descriptors
from pilot.server.io.effect_runner import EffectRunner
from pilot.server.io.inbox import Inbox
from pilot.server.io.log import log
from pilot.server.io.ownership import Ownership
from pilot.server.machine import TICK, ServerMachine, Turn
from pilot.server.store.live import LiveStore
from pilot.server.store.receipt import Receipt, ReceiptFile

_HEARTBEAT_DELAY = 1 / 240  # of worker_timeout
_FAREWELL_INTERVAL = 30.0
# New objects between two runs of the garbage collector. Bulk work makes many, and no garbage.
_PER_COLLECTION, _PER_COLLECTION_IN_BULK = 50_000, 1_000_000
_DELETED = "the server's folder was deleted"


class ServerLoop:
    def __init__(
        self,
        machine: ServerMachine,
        listener: Listener,
        ownership: Ownership,
        store: LiveStore,
        effect_runner: EffectRunner,
        clock: Clock,
    ) -> None:
        self._machine = machine
        self._listener = listener
        self._ownership = ownership
        self._store = store
        self._receipt = ReceiptFile(ownership.folder)
        self._effect_runner = effect_runner
        self._clock = clock
        self._descriptors = Descriptors(listener)
        self._has_folder = True
        self._was_short = False
        self._last_check = self._last_farewells = self._last_look = -math.inf

    def run(self) -> bool:
        """Until the machine is done. False if the folder is no longer this server's."""
        machine, clock, bell = self._machine, self._clock, self._effect_runner.bell
        socket, inbox = self._listener.socket, Inbox(self._listener, self._descriptors, clock)
        sources: list[tuple[Any, int]] = [(socket, zmq.POLLIN), (bell, zmq.POLLIN)]
        while not machine.is_done:
            gc.set_threshold(
                _PER_COLLECTION_IN_BULK if machine.is_busy else _PER_COLLECTION, 20, 100
            )
            seconds = max(min(machine.next_turn, inbox.due) - clock.now(), 0)
            ready: dict[Any, int] = dict(zmq.zmq_poll(sources, math.ceil(seconds * 1000)))
            now = clock.now()
            if socket in ready:
                inbox.fill(
                    heartbeats_due=now + machine.state.sessions.worker_timeout * _HEARTBEAT_DELAY
                )
            if bell in ready:
                self._take_answers(now)
            elif now < (due := min(machine.next_turn, inbox.due)):
                if pause := inbox.pause(now):
                    time.sleep(min(pause, due - now))
                continue
            if now - self._last_look >= TICK / 2:
                self._look_around(now)
            for peer, data, now in inbox.take():
                machine.received(peer, data, now)
            farewells = self._read_farewells(now)
            if not self._end_turn(farewells):
                return False
        if self._effect_runner.end_lines():  # or the next server would run them all again
            self._take_answers(clock.now())
            if not self._end_turn([]):
                return False
        if not self._has_folder:
            self._effect_runner.close()
        return self._has_folder

    def _look_around(self, now: float) -> None:
        self._last_look = now
        self._receipt.close()
        self._effect_runner.try_again()
        if self._has_folder and self._store.is_in_place():  # or it would get in the way of `rm -r`
            self._store.keep_reserve()
        if self._store.is_short != self._was_short:
            self._was_short = self._store.is_short
            log(self._machine.shortage or "There is room for the store again.")
        found = (*self._effect_runner.warnings(), self._descriptors.warning(now))
        warnings, info = list(filter(None, found)), self._machine.info
        for warning in warnings:
            if warning not in info["warnings"]:
                log(warning)
        info["warnings"] = warnings

    def _take_answers(self, now: float) -> None:
        for effect, result in self._effect_runner.done():
            if isinstance(effect, ClientEffect):
                self._listener.send(effect.rpc.peer, result)
            else:
                self._machine.answered(effect, result, now)

    def _end_turn(self, farewells: list[str]) -> bool:
        """False if the server must end at once, without another word to any peer."""
        turn = self._machine.end_turn(self._clock.now())
        now = self._clock.now()
        is_due = turn.has_written or turn.effects or now - self._last_check >= TICK
        if (is_due or self._machine.is_done) and self._has_folder:
            self._last_check = now
            if self._ownership.is_superseded() or not self._keep_store():
                return self._stop_if_deleted(turn)
            if self._store.commits:  # until then the state is ahead of the store
                state = self._machine.state
                self._receipt.write(
                    Receipt(state.store_id, state.lookup.last_job, state.events.last)
                )
        for peer, frame in turn.frames:
            if not self._listener.send(peer, frame):
                self._machine.subscriptions.drop(peer)
        for effect in turn.effects:
            self._effect_runner.begin(effect)
        for path in farewells if turn.is_whole else ():
            with contextlib.suppress(OSError):
                os.unlink(path)
        return True

    def _keep_store(self) -> bool:
        """Whether a later server would find all that is committed."""
        store, ownership = self._store, self._ownership
        if store.is_in_place():
            return True
        lost = f"The store {store.path} or its log was deleted or replaced under the server"
        try:
            if not ownership.outlasts_deletion() or not store.move_to_new_file(
                lambda: not ownership.is_superseded()
            ):
                return False
            ownership.note_store(store.path)
        except (OSError, sqlite3.Error) as error:
            log(f"{lost}, and cannot be written anew: {error}.")
            return False
        told = (
            f"{lost}, which wrote it anew as {store.path}. Nothing is lost. "
            "To drop jobs, use `pq forget`."
        )
        log(told)
        self._machine.info["losses"] = [*self._machine.info["losses"][:1], told]
        self._receipt.close()
        return not ownership.is_superseded()

    def _stop_if_deleted(self, unsent: Turn) -> bool:
        """No later server could adopt the allocations, so this one ends them, as at a stop."""
        if not self._ownership.is_store_deleted():
            return False
        self._has_folder, now = False, self._clock.now()
        log("The store was deleted. Ending the workers and canceling the allocations.")
        self._machine.stop(now, _DELETED)
        for effect in unsent.effects:
            if isinstance(effect, Submit):
                self._machine.answered(effect, Rejected(_DELETED, permanent=False), now)
            else:
                self._effect_runner.begin(effect)
        return True

    def _read_farewells(self, now: float) -> list[str]:
        interval = TICK if self._machine.misses_workers else _FAREWELL_INTERVAL
        if now - self._last_farewells < interval or self._machine.trouble or not self._has_folder:
            return []
        self._last_farewells, folder, taken = now, self._ownership.folder.farewells, []
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if not name.startswith(".")]
        for path in (f"{folder}/{name}" for name in names):
            try:
                with open(path, "rb") as file:
                    farewell = read(Farewell, wire.unpack(file.read()))
                    age = max(time.time() - os.fstat(file.fileno()).st_mtime, 0.0)
                self._machine.farewell(farewell, age, now)
            except (OSError, Malformed) as error:
                log(f"Cannot read the results that a worker left in {path}: {error}.")
            else:
                taken.append(path)
        return taken
