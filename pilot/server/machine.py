"""The server, without sockets, processes or clocks: events and the time go in, a `Turn` comes out.

Rules:
- A turn is any number of events, then `end_turn`. Nothing leaves before the turn is on disk.
- If any of a turn fails, none of it counts. The state is rebuilt from the store, just as after a
  crash, and the turn's RPCs are carried out again.
- A bulk RPC takes a slice of many turns. After a rebuild it begins again, for the jobs that it
  named at first, except for a retry, which could then run a task once more than was asked.
- If the store failed, the turn gets another try on the reserve. Until that can be made again,
  nothing new is taken, started or bought.
- If it failed again, only reads are served until a write succeeds. `cancel` and `forget` are tried.
- If it was a bug, the job that triggered it is set aside, and all else goes on. Where no job is to
  blame, the RPC that met the bug is refused, or the step that met it is postponed. A bug in the
  commit itself is treated like a failed store.
- Time that the server itself missed counts against no worker.
"""

import sqlite3
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from types import GeneratorType
from typing import Any, NamedTuple, Protocol

from autoalloc import effects
from pilot.model.config import Config
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol import edits, legacy, wire
from pilot.protocol import messages as m
from pilot.protocol.schema import Malformed
from pilot.protocol.views import ServerInfo
from pilot.server.api.attachments import Attachments
from pilot.server.api.handlers import AnsweredLater, ClientEffect, Rpc, answer
from pilot.server.api.leases import Leases, RemoveValues
from pilot.server.api.notifier import Notifier, Notify
from pilot.server.api.subscriptions import Sent, Subscriptions
from pilot.server.entities.job import Job
from pilot.server.execution.frames import check_farewell, check_frame
from pilot.server.jobs.faults import Faults, is_bug
from pilot.server.jobs.slices import SLICE, Slicer, Steps
from pilot.server.recovery import restored_state
from pilot.server.shutdown import Shutdown
from pilot.server.state import State
from pilot.server.store.event_log import ServerStarted
from pilot.server.store.writer import StoreWriter

TICK = 1.0
_STALL = 2.0  # a tick this late means that the server was not listening
_TRIM_INTERVAL = 600.0
_RETRY_WRITE = 2.0
_RUNS_PER_EPOCH = 1 << 40

# The steps that can be postponed, as `pq status` names them. A worker's frames go by its peer.
_TIMERS, _PLACING, _BUYING = "its timers", "the placing of tasks", "the buying of allocations"
_FAREWELLS = "the results of departed workers"
_FOLLOWING, _FORGETTING = "what follows from the end of a job", "the forgetting of jobs"

_SUBMITTING = frozenset(("submit", "submit_sharing"))
_GROWING = frozenset(("extend", "add_calls", "retry", "rerun", "modify", "change", "test_queue"))
_FREEING = frozenset(("cancel", "forget"))

Effect = effects.Effect | ClientEffect | Notify | RemoveValues


class ServerIo(Protocol):
    """What the machine needs of the process around it."""

    def adopt_queue_file(self, text: str, path: str | None) -> Config:
        """Parses it, and remembers it for later starts."""

    def describe_failure(self, error: Exception) -> str:
        """Logs it, and returns what users are to be told."""

    def shortage(self) -> str | None:
        """What users are to be told, while the store lives on its reserve."""

    def leases_with_folders(self) -> Sequence[str]: ...
    def use_reserve(self) -> None: ...
    def log(self, text: str) -> None: ...


class Turn(NamedTuple):
    frames: Sequence[Sent]
    effects: Sequence[Effect]
    has_written: bool
    is_whole: bool  # none of its events was dropped or rolled back


class ServerMachine:
    def __init__(
        self,
        writer: StoreWriter,
        info: ServerInfo,
        config: Config,
        io: ServerIo,
        now: float,
        slice_units: int = SLICE,
    ) -> None:
        self.info = info
        self.subscriptions = Subscriptions()
        self.attachments = Attachments(lambda frame: self._frames.append(frame))
        self.leases = Leases(lambda frame: self._frames.append(frame), io.leases_with_folders)
        self.trouble: str | None = None  # why nothing can be stored
        self.untold_losses = info.get("losses", ())  # for the first submit
        self.client_effects: list[ClientEffect] = []
        self.is_done = False
        self.misses_workers = False  # who may have left farewells
        self._writer = writer
        self._config = config
        self._io = io
        self._faults = Faults()
        self._notifier = Notifier()
        self._slicer = Slicer(slice_units, now)
        self._ongoing: deque[tuple[Rpc, Steps[object]]] = deque()  # bulk RPCs, which take turns
        self._half_done: set[tuple[bytes, int]] = set()  # in this turn, and not repeatable
        self._half_stored: set[tuple[bytes, int]] = set()  # likewise, in earlier turns
        self._begun: set[tuple[bytes, int]] = set()  # edits that were ongoing at the last commit
        self._shutdown: Shutdown | None = None
        self._answered: list[tuple[Rpc, bytes]] = []  # with replies that wait for the commit
        self._frames: list[Sent] = []  # that leave whatever becomes of the turn
        self._effects: list[Effect] = []
        self._cut_off: dict[bytes, int] = {}  # peers and sessions that a rebuild has ended
        self._is_whole = True
        self._has_sliced = False  # a bulk RPC has used up a slice in this turn
        self._has_used_reserve = False  # in this turn
        self._next_tick = self._next_trim = self._next_write = now
        self._build(info["epoch"] * _RUNS_PER_EPOCH, now)
        self.state.events.add(now, ServerStarted(info["host"]))

    @property
    def shortage(self) -> str | None:
        return self._io.shortage()

    @property
    def is_stopping(self) -> bool:
        return self._shutdown is not None

    @property
    def is_busy(self) -> bool:
        """Whether work that goes in slices is left."""
        return bool(self._ongoing or (not self.trouble and self._put_off()))

    @property
    def next_turn(self) -> float:
        """When to end a turn, even if nothing has happened."""
        if self._ongoing:
            return 0.0
        if self.trouble:
            return self._next_write
        next_plan = self.state.buyer.next_plan
        next_plan = next_plan and max(next_plan, self._faults.resumes_at(_BUYING))
        due = filter(None, (next_plan, self.subscriptions.next_push))
        return min(
            [self._next_tick, *due, *(self._faults.resumes_at(n) for n, _ in self._put_off())]
        )

    def received(self, peer: bytes, data: bytes, now: float) -> None:
        try:
            kind, fields = wire.decode(data)
            if kind == wire.LINK:
                self._hear_worker(peer, m.read_frame(fields), now)
            elif kind == wire.RPC:
                self._hear_client(Rpc.read(peer, fields), now)
            elif kind == wire.TO_TASK:
                self.attachments.from_client(self.state, peer, fields, now)
            elif kind == wire.FROM_TASK:
                self.attachments.from_worker(fields)
            else:
                raise Malformed("a frame of an unknown kind")
        except wire.Incompatible as error:
            self._io.log(f"Turned a peer away: {error}.")
            self._frames.append((peer, wire.encode(wire.INCOMPATIBLE, self.info["version"])))
        except Malformed as error:
            self._io.log(f"Dropped a malformed message: {error}.")

    def farewell(self, farewell: m.Farewell, age: float, now: float) -> None:
        """Keep its file until a turn `is_whole`. May raise `Malformed`."""
        check_farewell(farewell)
        if now < self._faults.resumes_at(_FAREWELLS):
            self._is_whole = False
        else:
            self._attempt(
                lambda _: self.state.sessions.farewell(farewell, age, now), _FAREWELLS, now
            )

    def answered(
        self, effect: effects.Effect | Notify | RemoveValues, result: Any, now: float
    ) -> None:
        """Takes an effect's result. If it is rolled back, the rebuilt state asks again."""
        if isinstance(effect, Notify):
            self._notifier.answered(effect, result, now)
        elif isinstance(effect, RemoveValues):
            self.leases.removed()
        else:
            self._attempt(lambda _: self._tell_allocator(effect, result, now), _BUYING, now)

    def end_turn(self, now: float) -> Turn:
        if self.trouble and now >= self._next_write:
            self._try_writing(now)
        commits = self._writer.commits
        if self._ongoing and not self._has_sliced:
            rpc, steps = self._ongoing.popleft()
            self._carry_out(rpc, now, steps)
        while not self.trouble and not self._conclude(now):
            pass  # each failure sets a job aside, postpones a step, or is the store's
        if self.trouble and self._shutdown:
            self._abandon_allocations()
        turn = Turn(
            frames=self._frames + [(rpc.peer, reply) for rpc, reply in self._answered],
            effects=self._effects + self.client_effects,
            has_written=self._writer.commits > commits,
            is_whole=self._is_whole and not self.trouble,
        )
        self._answered, self._frames, self._effects, self.client_effects = [], [], [], []
        self._is_whole, self._has_sliced = True, False
        self._has_used_reserve = False
        return turn

    def load_queues(self, text: str, path: str | None, now: float) -> None:
        self._config = self._io.adopt_queue_file(text, path)
        self.state.configure(self._config, now)

    def stop(self, now: float, why: str = "the server was stopped") -> None:
        self._shutdown = self._shutdown or Shutdown(why, now)

    def leave(self) -> None:
        self.is_done = True

    def _hear_worker(self, peer: bytes, frame: m.Frame, now: float) -> None:
        check_frame(frame)
        if now < self._faults.resumes_at(peer):
            return
        if not self._attempt(lambda _: self.state.sessions.received(peer, frame, now), peer, now):
            self._cut_off[peer] = frame.session

    def _hear_client(self, rpc: Rpc, now: float) -> None:
        if self.trouble and rpc.method in _FREEING:  # it may fit where a probe does not
            self._use_reserve()
            self._leave_trouble(now)
        self._carry_out(rpc, now)

    def _carry_out(self, rpc: Rpc, now: float, steps: Steps[object] | None = None) -> None:
        """Begins it, or goes on with its `steps`."""
        try:
            if steps is None:
                rpc = self._settled(rpc)
            if steps is None and (rpc.peer, rpc.id) in self._half_stored:
                raise ServerUnavailable(self.trouble or "")
            if steps is None and self.shortage and not self.trouble and self._adds_work(rpc):
                raise ServerUnavailable(self.shortage)
            self._slicer.now = now
            value = steps or answer(self, rpc, now)
            if isinstance(value, GeneratorType):
                steps = value
                is_done, value = self._slicer.run(steps, now)
                if not is_done:
                    self._ongoing.append((rpc, steps))
                    self._has_sliced = True
                    if not self._slicer.is_repeatable:
                        self._half_done.add((rpc.peer, rpc.id))
                    return
            value = legacy.narrowed(value) if rpc.is_legacy else value
            reply = wire.encode(wire.REPLY, rpc.id, value)
        except AnsweredLater:
            return
        except (Refused, ServerUnavailable) as error:
            reply = _error_reply(rpc, error)
        except Exception as error:
            self._rpc_failed(rpc, error, now)
            return
        self._answered.append((rpc, reply))

    def _settled(self, rpc: Rpc) -> Rpc:
        """As it is kept, in case it must begin again."""
        if rpc.method not in edits.METHODS:
            return rpc
        reader = self.state.reader
        arguments = edits.pinned(rpc.method, rpc.arguments, lambda: reader.last_job() or 0)
        return rpc._replace(arguments=arguments, is_repeat=(rpc.peer, rpc.id) in self._begun)

    def _adds_work(self, rpc: Rpc) -> bool:
        """A repeated submit does not, and its client must learn the ids."""
        if rpc.method in _SUBMITTING and rpc.arguments and type(nonce := rpc.arguments[0]) is str:
            return self.state.reader.submission(nonce) is None
        return rpc.method in _GROWING

    def _rpc_failed(self, rpc: Rpc, error: Exception, now: float) -> None:
        message = self._io.describe_failure(error)
        if not self.trouble and not is_bug(error):
            self._store_failed(error, message, now)
            self._carry_out(rpc, now)
            return
        if not self.trouble and rpc.writes:
            if self._faults.blame_rpc(error, (rpc.peer, rpc.id), is_cancel=rpc.method == "cancel"):
                self._undo_turn(now)
                self._carry_out(rpc, now)
                return
            self._faults.acquit((rpc.peer, rpc.id))
            self._undo_turn(now)
        rpc = rpc._replace(is_repeat=(rpc.peer, rpc.id) in self._begun)
        self._frames.append((rpc.peer, _error_reply(rpc, ServerUnavailable(message))))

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

    def _conclude(self, now: float) -> bool:
        """False if a step failed, so that the rest must be done again on the rebuilt state."""
        steps = [*self._put_off(), (_PLACING, self._place), (_BUYING, self._buy)]
        if now >= self._next_tick:
            self._excuse_stall(now)
            self._next_tick = now + TICK
            steps.insert(0, (_TIMERS, self._tick))
        for name, step in steps:
            if now >= self._faults.resumes_at(name) and not self._attempt(step, name, now):
                return False
        return self._attempt(self._commit, None, now)

    def _put_off(self) -> list[tuple[str, Callable[[float], None]]]:
        """The steps for work that is left from earlier turns, and that no client waits for."""
        state = self.state
        steps: list[tuple[str, Callable[[float], None]]] = []
        if state.lifecycle.put_off:
            steps.append((_FOLLOWING, state.lifecycle.advance))
        if state.task_parents.is_busy:
            steps.append((_FOLLOWING, state.task_parents.advance))
        if state.call_parents.is_busy:
            steps.append((_FOLLOWING, state.call_parents.advance))
        if state.placer.partly_filled:
            steps.append((_PLACING, state.placer.resume))
        if state.forgetting.is_busy and not self._ongoing:
            steps.append((_FORGETTING, state.forgetting.advance))
        return steps

    def _excuse_stall(self, now: float) -> None:
        missed = now - self._next_tick
        if missed > min(_STALL, m.heartbeat_interval(self.state.sessions.worker_timeout)):
            for worker in self.state.registry.workers.values():
                worker.heard = min(worker.heard + missed, now)

    def _tick(self, now: float) -> None:
        state = self.state
        self.misses_workers = state.sessions.tick(now)
        state.lifecycle.tick(now)
        state.throttles.tick(now)
        state.health.tick(now)
        state.router.forget_verdicts()
        state.backlog.sweep(now)
        state.placer.reconsider(now)
        state.buyer.tick(now)
        state.forgetting.tick(now)
        if not self._shutdown:
            state.alerts.tick(now)
        self.subscriptions.tick(state, now)
        self.attachments.tick(state, self.subscriptions.dropped, now)
        self.leases.tick(state, self.subscriptions.dropped, now)
        if now >= self._next_trim:
            self._next_trim = now + _TRIM_INTERVAL
            self._writer.trim(state.events.last)

    def _place(self, now: float) -> None:
        state = self.state
        state.health.judge(now)
        if self._shutdown:
            self.attachments.cancel_all(state, now)
            return
        if state.sessions.has_joined:
            state.sessions.has_joined = False
            state.buyer.refresh_routes()
        state.buyer.settle(now)  # first, so that nothing starts in a released allocation
        if not state.canceling.cancels and not self.shortage:
            state.placer.place(now)

    def _buy(self, now: float) -> None:
        if not self.state.canceling.cancels:
            self.state.buyer.plan_if_due(now, may_buy=not (self._shutdown or self.shortage))
        if self.shortage:
            self.state.buyer.release_idle(now)

    def _commit(self, now: float) -> None:
        state = self.state
        is_over = self._shutdown is not None and self._shutdown.advance(state, now)
        state.buyer.settle(now)
        state.canceling.end_faulty_tasks(now)
        state.dispatcher.kill_voided()
        changed = list(state.lifecycle.changed.values())
        state.lifecycle.save()
        is_over = is_over and not self._notifier.delays_stop(state, now)
        self._notifier.before_commit(state, now, may_start=not (is_over or self.is_done))
        state.events.save()
        self._writer.commit()
        if self._ongoing or self._begun or self._half_done:
            self._begun = {(r.peer, r.id) for r, _ in self._ongoing if r.method in edits.METHODS}
            self._half_stored = (self._half_stored | self._half_done) & self._begun
            self._half_done = set()
        self.is_done |= is_over
        self._effects += self._notifier.after_commit(now)
        self._effects += self.leases.after_commit(state)
        replies, self._answered = [(rpc.peer, reply) for rpc, reply in self._answered], []
        replies += self._news(changed, now)
        self._effects += state.allocator.effects
        state.allocator.effects.clear()
        while self._cut_off:
            state.sessions.ask_for_hello(*self._cut_off.popitem())
        try:
            self._frames += state.sessions.frames()  # first, as clients mostly wait for workers
        finally:
            self._frames += replies

    def _news(self, changed: Sequence[Job], now: float) -> list[Sent]:
        """A bug in telling clients harms no job, so it only makes them ask again."""
        try:
            return list(self.subscriptions.news(self.state, changed, now))
        except Exception as error:
            self._io.describe_failure(error)
            self.subscriptions.drop_all()
            return []

    def _attempt(self, step: Callable[[float], None], name: Hashable, now: float) -> bool:
        """Whether the step was done. One without a name cannot be left out."""
        if self.trouble:
            return False
        try:
            step(now)
        except Exception as error:
            message = self._io.describe_failure(error)
            if is_bug(error) and self._faults.blame_step(error, name):
                self._undo_turn(now)
            elif is_bug(error) and name is not None:
                self._faults.postpone(name, error, now)
                self._undo_turn(now)
            else:
                self._store_failed(error, message, now)
            return False
        return True

    def _use_reserve(self) -> None:
        self._has_used_reserve = True
        self._io.use_reserve()

    def _store_failed(self, error: Exception, message: str, now: float) -> None:
        if isinstance(error, sqlite3.OperationalError) and not self._has_used_reserve:
            self._use_reserve()
        else:
            self.trouble, self._next_write = message, now + _RETRY_WRITE
        self._undo_turn(now)
        self._faults.forget_jobs_after(self.state.lookup.last_job)

    def _undo_turn(self, now: float) -> None:
        workers = self.state.registry.workers
        self._cut_off |= {each.peer: each.session for each in workers.values() if each.peer}
        self._is_whole = False
        self._rebuild(now)
        for worker in self.state.registry.workers.values():
            if worker.id in workers:  # or a recurring bug would keep dead workers alive
                worker.heard = workers[worker.id].heard
        answered, self._answered = self._answered, []
        self._begin_again([rpc for rpc, _ in answered], now)

    def _begin_again(self, answered: Sequence[Rpc], now: float) -> None:
        ongoing, self._ongoing = [rpc for rpc, _ in self._ongoing], deque()
        self._half_done.clear()
        for rpc in (*answered, *ongoing):
            self._carry_out(rpc, now)

    def _rebuild(self, now: float) -> None:
        self._writer.roll_back()
        self.attachments.forget_jobs()
        self._build(self.state.dispatcher.last_run, now)

    def _build(self, last_run: int, now: float) -> None:
        epoch, report = self.info["epoch"], self._io.describe_failure
        self.state: State = restored_state(
            self._writer, self._faults, self._config, epoch, last_run, now, report, self._slicer
        )

    def _try_writing(self, now: float) -> None:
        self._next_write = now + _RETRY_WRITE
        try:
            self._writer.probe()
        except sqlite3.Error:
            self._writer.roll_back()
        else:
            self._io.log("The store can be written again.")
            self._leave_trouble(now)

    def _leave_trouble(self, now: float) -> None:
        self.trouble = None
        self._rebuild(now)
        self._begin_again((), now)

    def _abandon_allocations(self) -> None:
        """A full disk must not keep a user from saving node-hours."""
        self.is_done = True
        live = self.state.supply.live.values()
        self._effects += [
            effects.Cancel(each.order, each.batch_id) for each in live if each.batch_id
        ]


def _error_reply(rpc: Rpc, error: Refused | ServerUnavailable) -> bytes:
    if rpc.is_repeat:  # a refusal would say that nothing has changed
        return wire.encode(wire.ERROR, rpc.id, "unavailable", edits.cut_short(rpc.method, error))
    kind = "refused" if isinstance(error, Refused) else "unavailable"
    return wire.encode(wire.ERROR, rpc.id, kind, str(error))
