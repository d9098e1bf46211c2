"""The server, without sockets, processes or clocks: events and the time go in, a `Turn` comes out.

Rules:
- A turn is any number of events, then `end_turn`. Nothing leaves before the turn is on disk.
- If a turn fails, for a full disk or a fault of ours, none of it counts. The state is rebuilt from
  the store, just as after a crash, and only reads are served until a write succeeds.
- Time that the server itself missed counts against no worker.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from autoalloc import effects
from pilot.model.config import Config
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.protocol.schema import Malformed, read
from pilot.protocol.views import ServerInfo
from pilot.server.api import admin
from pilot.server.api.handlers import AnsweredLater, FetchLogs, Relay, Rpc, answer
from pilot.server.api.subscriptions import Sent, Subscriptions
from pilot.server.recovery import restore
from pilot.server.shutdown import Shutdown
from pilot.server.state import State
from pilot.server.store.event_log import ServerStarted
from pilot.server.store.writer import StoreWriter

TICK = 1.0
_STALL = 2.0  # a tick this late means that the server was not listening
_TRIM_INTERVAL = 600.0
_RETRY_WRITE = 2.0
_RUNS_PER_EPOCH = 1 << 40

Effect = effects.Effect | FetchLogs | Relay


class ServerIo(Protocol):
    def adopt_queue_file(self, text: str, path: str | None) -> Config:
        """Parses it, and remembers it for later starts."""

    def describe_failure(self, error: Exception) -> str:
        """Logs it, and returns what users are to be told."""

    def log(self, text: str) -> None: ...


class Turn(NamedTuple):
    frames: Sequence[Sent]
    effects: Sequence[Effect]
    has_written: bool


class ServerMachine:
    def __init__(
        self, writer: StoreWriter, info: ServerInfo, config: Config, io: ServerIo, now: float
    ) -> None:
        self.info = info
        self.subscriptions = Subscriptions()
        self.trouble: str | None = None  # why nothing can be stored
        self.client_effects: list[FetchLogs | Relay] = []
        self.is_done = False
        self.misses_workers = False  # who may have left farewells
        self._writer = writer
        self._config = config
        self._io = io
        self._shutdown: Shutdown | None = None
        self._requests: list[Rpc] = []
        self._replies: list[Sent] = []
        self._ignored: dict[bytes, int] = {}  # workers' routes and sessions, during trouble
        self._next_tick = self._next_trim = self._next_write = now
        self._build(info["epoch"] * _RUNS_PER_EPOCH, now)
        self.state.events.add(now, ServerStarted(info["host"]))

    @property
    def is_stopping(self) -> bool:
        return self._shutdown is not None

    @property
    def next_turn(self) -> float:
        """When to end a turn, even if nothing has happened."""
        if self.trouble:
            return self._next_write
        times = (self.state.buyer.next_plan, self.subscriptions.next_push)
        return min([self._next_tick, *filter(None, times)])

    def received(self, peer: bytes, data: bytes, now: float) -> None:
        try:
            kind, fields = wire.decode(data)
            if kind == wire.LINK:
                self._link(peer, m.read_frame(fields), now)
            elif kind == wire.RPC:
                number, method, arguments = read(tuple[int, str, Any], fields)
                if type(arguments) is not tuple:
                    raise Malformed("a call's arguments are not a list")
                self._call(Rpc(peer, number, method, arguments), now)
            else:
                raise Malformed("a frame of an unknown kind")
        except wire.Incompatible as error:
            self._io.log(f"Turned a peer away: {error}.")
            self._replies.append((peer, wire.encode(wire.INCOMPATIBLE, self.info["version"])))
        except Malformed as error:
            self._io.log(f"Dropped a malformed message: {error}.")

    def farewell(self, farewell: m.Farewell, age: float, now: float) -> None:
        """Keep its file until a turn has ended without `trouble`. May raise `Malformed`."""
        self._attempt(lambda: self.state.sessions.farewell(farewell, age, now), now)

    def answered(self, effect: effects.Effect, result: Any, now: float) -> None:
        """Dropping an answer is safe: a rebuilt state asks again, or looks."""
        self._attempt(lambda: self._tell_allocator(effect, result, now), now)

    def end_turn(self, now: float) -> Turn:
        if self.trouble and now >= self._next_write:
            self._try_writing(now)
        for_workers: list[Sent] = []  # first, since clients mostly wait for what workers do next
        news: list[Sent] = []
        work: list[Effect] = []
        commits = self._writer.commits
        self._attempt(lambda: self._conclude(for_workers, news, work, now), now)
        if self.trouble and self._shutdown:
            work += self._abandon_allocations()
        turn = Turn(
            for_workers + self._replies + news,
            work + self.client_effects,
            self._writer.commits > commits,
        )
        self._requests, self._replies, self.client_effects = [], [], []
        return turn

    def load_queues(self, text: str, path: str | None, now: float) -> None:
        self._config = self._io.adopt_queue_file(text, path)
        admin.configure(self.state, self._config, now)

    def stop(self, now: float) -> None:
        self._shutdown = self._shutdown or Shutdown(now)

    def leave(self) -> None:
        self.is_done = True

    def _build(self, last_run: int, now: float) -> None:
        self.state = State(self._writer, self.info["epoch"], last_run)
        restore(self.state, now)
        admin.configure(self.state, self._config, now)

    def _link(self, peer: bytes, frame: m.Frame, now: float) -> None:
        self._attempt(lambda: self.state.sessions.received(peer, frame, now), now)
        if self.trouble:
            self._ignored[peer] = frame.session

    def _call(self, rpc: Rpc, now: float) -> None:
        self._requests.append(rpc)
        try:
            reply = wire.encode(wire.REPLY, rpc.id, answer(self, rpc, now))
        except AnsweredLater:
            self._requests.pop()
            return
        except Refused as error:
            reply = wire.encode(wire.ERROR, rpc.id, "refused", str(error))
        except ServerUnavailable as error:
            reply = wire.encode(wire.ERROR, rpc.id, "unavailable", str(error))
        except Exception as error:
            if not self.trouble and (rpc.writes or isinstance(error, sqlite3.Error)):
                self._fail(error, now)
                return
            message = self._io.describe_failure(error)
            reply = wire.encode(wire.ERROR, rpc.id, "unavailable", message)
        self._replies.append((rpc.peer, reply))

    def _tell_allocator(self, effect: effects.Effect, result: Any, now: float) -> None:
        allocator = self.state.allocator
        match effect:
            case effects.Submit():
                allocator.submitted(effect.order, result, now)
            case effects.List():
                allocator.listed(effect, result, now)
            case effects.Cancel():
                allocator.canceled(effect.order, result, now, for_good=self.is_stopping)
            case effects.ReadLogs():
                allocator.logs_read(effect.order, result)

    def _attempt(self, step: Callable[[], None], now: float) -> None:
        if self.trouble:
            return
        try:
            step()
        except Malformed:
            raise
        except Exception as error:
            self._fail(error, now)

    def _conclude(
        self, for_workers: list[Sent], news: list[Sent], work: list[Effect], now: float
    ) -> None:
        state = self.state
        if now >= self._next_tick:
            self._tick(now)
        is_over = self._shutdown is not None and self._shutdown.advance(state, now)
        if state.sessions.has_joined:
            state.sessions.has_joined = False
            state.buyer.refresh_routes()
        state.buyer.settle(now)
        state.placer.place(now)
        state.buyer.plan_if_due(now)
        state.buyer.settle(now)
        changed = list(state.lifecycle.changed.values())
        state.lifecycle.save()
        state.events.save()
        self._writer.commit()
        self._requests.clear()  # their replies stand, whatever happens now
        self.is_done |= is_over
        for peer, frame in state.sessions.frames():
            for_workers.append((peer, wire.encode(wire.LINK, *frame.fields())))
        news += self.subscriptions.news(state, changed, now)
        work += state.allocator.effects
        state.allocator.effects.clear()

    def _tick(self, now: float) -> None:
        state, missed = self.state, now - self._next_tick
        self._next_tick = now + TICK
        if missed > min(_STALL, m.heartbeat_interval(state.sessions.worker_timeout)):
            for worker in state.registry.workers.values():
                worker.heard = min(worker.heard + missed, now)
        self.misses_workers = state.sessions.check_silence(now)
        state.router.forget_verdicts()
        state.backlog.sweep(now)
        state.placer.reconsider(now)
        state.buyer.tick(now)
        self.subscriptions.tick(state, now)
        if now >= self._next_trim:
            self._next_trim = now + _TRIM_INTERVAL
            self._writer.trim(state.events.last)

    def _fail(self, error: Exception, now: float) -> None:
        self.trouble = self._io.describe_failure(error)
        self._next_write = now + _RETRY_WRITE
        self._ignored = {w.peer: w.session for w in self.state.registry.workers.values() if w.peer}
        self._rebuild(now)
        requests, self._requests = self._requests, []
        if requests:
            self._replies.clear()
        for request in requests:
            self._call(request, now)

    def _rebuild(self, now: float) -> None:
        with contextlib.suppress(sqlite3.Error):  # SQLite may have done it already
            self._writer.roll_back()
        self._build(self.state.dispatcher.last_run, now)

    def _try_writing(self, now: float) -> None:
        self._next_write = now + _RETRY_WRITE
        try:
            self._writer.probe()
        except sqlite3.Error:
            with contextlib.suppress(sqlite3.Error):
                self._writer.roll_back()
        else:
            self._io.log("The store can be written again.")
            self.trouble = None
            self._rebuild(now)
            for peer, session in self._ignored.items():
                self.state.sessions.ask_for_hello(peer, session)

    def _abandon_allocations(self) -> list[Effect]:
        """A full disk must not keep a user from saving node-hours."""
        self.is_done = True
        live = self.state.supply.live.values()
        return [effects.Cancel(each.order, each.batch_id) for each in live if each.batch_id]
