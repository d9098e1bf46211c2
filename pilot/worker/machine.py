"""The worker's decisions, without I/O: events and the time go in, effects come out.

Rules:
- A slot runs one run at a time, in order. A prefetched run starts only while the server is heard
  and enough walltime is left; otherwise it is returned.
- Every run gets exactly one `Ended`, kept until the server acknowledges it.
- A run's `--time` counts while its processes run: not while it starts, is stalled or cleans up,
  nor while the worker is suspended. Only its first node enforces it.
- Successes gather for a moment while their slots have more in line, to spare the server commits.
- Running tasks never depend on the server. An idle worker without one leaves after its
  `idle_timeout` plus the `worker_timeout`.
- A batch system may signal tasks before their worker. So a failure that may be a signal's doing
  is held for a second, and is put down to the worker's own end if that comes meanwhile.
  PBS signals a script's commands before the script, which may then run on to exit 0. So there a
  success is held too, for a moment.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from pilot.model.job import Template
from pilot.model.matching import Request, has_time
from pilot.protocol import messages as m

HOLD_SIGNALLED = 1.0
_HOLD_SUCCESS = 0.05
_SIGNALLED_CODES = (128 + 9, 128 + 15)
_NEAR_WALLTIME = 60.0  # a batch system may end an allocation this much before our own reckoning
_GATHER = 0.025  # well within what the server prefetches
_GOODBYE_PATIENCE = 3.0
_FIRST_TIMEOUT = 120.0  # until a server says otherwise


class Start(NamedTuple):
    """Answer with `WorkerMachine.exited` once nothing of the run is left."""

    run: m.Run
    template: Template


class End(NamedTuple):
    """SIGTERM, a grace, then SIGKILL, for all that the run started."""

    run: int
    reason: str = m.KILLED


class Signal(NamedTuple):
    run: int
    signal: int
    to: str | None = None  # None for those that its `--signal` is for


class Redial(NamedTuple):
    """Look for the server anew, and call `connected` when one answers."""


class Exit(NamedTuple):
    """The last effect. A farewell is to be saved for the next server."""

    reason: str
    farewell: m.Farewell | None


Effect = Start | End | Signal | Redial | Exit


@dataclass(slots=True)
class _Held:
    run: m.Run
    template: Template
    started: float | None = None  # when it was handed to the runtime
    began: float | None = None  # when its first process started
    excused: float = 0.0  # seconds since then that do not count
    has_stopped: bool = False
    ending: str | None = None  # the reason for which it is being ended
    warned: bool = False  # of the allocation's end
    warned_of_limit: bool = False
    signals: list[Signal] = field(default_factory=list)  # that came before it had begun


class WorkerMachine:
    """After each batch of events, drain `effects` and send `take_frame`; again at `send_by`."""

    def __init__(self, profile: m.Profile, now: float, deadline: float | None) -> None:
        self.profile = profile
        self.deadline = deadline
        self.doubts_successes = False
        self.id: int | None = None
        self.effects: list[Effect] = []
        self._epoch, self._store = 0, ""
        self._timeout = _FIRST_TIMEOUT
        self._templates: dict[int, Template] = {}
        self._held: dict[int, _Held] = {}
        self._slots: dict[int, deque[_Held]] = {}
        self._results: dict[int, tuple[m.Ended, float]] = {}  # with when each ended
        self._doubtful: dict[int, tuple[m.Ended, float]] = {}
        self._session = self._sent = self._received = 0
        self._outbox: list[m.ToServer] = []
        self._heard = self._last_sent = self._last_busy = self._last_dial = now
        self._unhurried = 0  # how many of the outbox's messages can wait until `send_by`
        self.send_by: float | None = None
        self._stalled: dict[int, str] = {}  # as last told to the server
        self._stalls_reviewed = now
        self._hears_stalls = self._is_replaced = False
        self._use_interval: float | None = None
        self._use_sent = now
        self._leaving: str | None = None  # in words
        self._goodbye_at: float | None = None
        self._exited = False

    def connected(self, now: float) -> None:
        """Open the next session, with all that this worker holds."""
        self._session += 1
        self._sent = self._received = self._unhurried = 0
        self._last_dial, self._stalled, self._hears_stalls = now, {}, False
        self._use_interval = None
        ended = tuple(self._aged_results(now))
        left = None if self.deadline is None else self.deadline - now
        held = (*self._held, *self._doubtful)
        self._outbox = [
            m.Hello(
                profile=self.profile,
                time_left=left,
                held=held,
                ended=ended,
                store=self._store,
                epoch=self._epoch,
            )
        ]
        if self._leaving:
            self._outbox.append(m.Leaving(self._leaving))
        if self._goodbye_at is not None:
            self._outbox.append(m.Goodbye(self._leaving or "", self._is_replaced))

    def received(self, frame: m.Frame, now: float) -> None:
        if frame.session != self._session or self._exited:
            return
        first = frame.messages[0] if frame.messages else None
        if frame.number > self._received or type(first) is m.Resync:
            self.connected(now)
            return
        if frame.number < self._received:
            return
        if frame.number == 0 and not (type(first) is m.Welcome and first.epoch >= self._epoch):
            return  # it comes from a server that has been replaced
        self._received += 1
        self._heard = now
        for message in frame.messages:
            self._obey(message, now)
        self._leave_if_done(now)

    def began(self, run: int, now: float) -> None:
        """Its first process has started; on another node, it has joined the first."""
        self._held[run].began = now
        self._pass_signals(self._held[run])

    def stopped(self, run: int, now: float) -> None:
        """Its command has ended, or is being ended."""
        self._held[run].has_stopped, self._last_busy = True, now

    def time_limit(self, run: int) -> float | None:
        held = self._held.get(run)
        return held.template.request.time if held else None

    def started_as(self, run: int) -> tuple[m.Run, Request, float]:
        """The run, its request, and when it was started."""
        held = self._held[run]
        assert held.started is not None
        return held.run, held.template.request, held.started

    def tell_use(self, use: Callable[[float], m.Use | None], now: float) -> None:
        """Sends what `use` gives for this time, if a report is due."""
        if self._use_interval is None or now - self._use_sent < self._use_interval:
            return
        if now - self._heard <= m.suspect_after(self._timeout):
            self._use_sent = now
            self._outbox += filter(None, [use(now)])

    def stalled(self, runs: dict[int, str], now: float) -> None:
        """All runs that wait for a file system, with the causes. Call it before each `tick`."""
        runs = {run: cause for run, cause in runs.items() if run in self._held}
        for held in map(self._held.__getitem__, runs):
            if held.began is not None:
                held.excused += now - self._stalls_reviewed
        self._stalls_reviewed = now
        if runs != self._stalled and self._hears_stalls:
            self._stalled = runs
            self._outbox.append(m.Stalled(tuple(runs.items())))

    def resumed(self, seconds: float) -> None:
        """The worker has not run for so long, and its tasks have probably not either."""
        self._stalls_reviewed += seconds
        self._last_busy += seconds
        for held in self._held.values():
            if held.began is not None:
                held.excused += seconds

    def walltime_paused(self, seconds: float, now: float) -> None:
        """Its batch job was suspended for so long, which batch systems do not count."""
        if self.deadline is not None:
            self.deadline += seconds
            if self._session:
                self.connected(now)  # to tell the server

    def exited(self, ended: m.Ended, now: float) -> None:
        """Nothing of a run has been left for `ended.age` seconds.

        This fills in its duration, and the reason for an `End`.
        """
        when = now - ended.age
        held = self._held.pop(ended.run)
        assert held.started is not None
        reason = held.ending or ended.reason
        if held.ending and not (held.run.node_rank and held.ending == m.KILLED):
            ended = ended._replace(shortage=None)
        if held.ending == m.KILLED and ended.reason in (m.MEMORY, m.CANCELED, m.REQUEUED):
            reason = ended.reason  # on another node it looked like any failure
        ended = ended._replace(
            reason=reason,
            duration=0.0 if held.began is None else when - held.began,
            has_begun=held.began is not None,
            warned=held.warned,
            warned_of_limit=held.warned_of_limit,
        )
        if reason == m.EXIT and self._may_be_signalled(ended, now):
            self._doubtful[ended.run] = (ended, when)
        else:
            self._report(ended, when, now)
        self._last_busy = now
        slot = self._slots[held.run.slot]
        slot.popleft()
        if len(slot) > 1 and ended.exit_code == 0:
            self._unhurried += 1
            self.send_by = self.send_by or now + _GATHER
        self._advance(held.run.slot, now)
        self._leave_if_done(now)

    def told_to_end(self, why: str, now: float, is_replaced: bool = False) -> None:
        """The worker got a signal to end. Near its deadline, that is taken for the walltime."""
        self._is_replaced = is_replaced and not self._leaving
        near = self.deadline is not None and now >= self.deadline - _NEAR_WALLTIME
        self._leave(why, m.WALLTIME if near else m.WORKER_LOST, now, was_signalled=True)

    def tick(self, now: float) -> None:
        """Call about ten times a second."""
        for run, (ended, when) in list(self._doubtful.items()):
            if now - when >= (HOLD_SIGNALLED if ended.exit_code else _HOLD_SUCCESS):
                del self._doubtful[run]
                self._report(ended, when, now)
        for slot in self._slots.values():
            self._enforce_times(slot[0], now)
        if self.deadline is not None and now >= self.deadline:
            self._leave("its walltime is over", m.WALLTIME, now)
        self.redial_if_unheard(now)
        idle_timeout = self.profile.idle_timeout
        unattended = now - max(self._heard, self._last_busy)
        if (
            idle_timeout is not None
            and unattended > idle_timeout + self._timeout
            and all(map(_only_waits, self._held.values()))
        ):
            for held in list(self._held.values()):  # their first nodes tell how they went
                self._end(held, m.KILLED, now)
            self._leave("it was idle without a server", m.WORKER_LOST, now)
        self._leave_if_done(now)

    def redial_if_unheard(self, now: float) -> None:
        patience = m.suspect_after(self._timeout)
        if now - self._heard > patience and now - self._last_dial > patience:
            self._last_dial = now
            self.effects.append(Redial())

    def take_frame(self, now: float) -> m.Frame | None:
        """What to send now, if anything."""
        due = now - self._last_sent >= m.heartbeat_interval(self._timeout)
        is_urgent = len(self._outbox) > self._unhurried or now >= (self.send_by or math.inf)
        if not self._session or not (is_urgent or due):
            return None
        frame = m.Frame(self._session, self._sent, self._outbox)
        self._outbox, self._unhurried, self.send_by = [], 0, None
        self._sent += 1
        self._last_sent = now
        return frame

    def _obey(self, message: m.ToWorker, now: float) -> None:
        match message:
            case m.Run():
                self._accept(message, now)
            case m.Acknowledge():
                for run in message.runs:
                    self._results.pop(run, None)
            case m.Define():
                template = message.template
                if message.environment_of is not None:
                    shared = self._templates[message.environment_of].environment
                    template = template._replace(environment=shared)
                if message.forget_others:
                    self._templates.clear()
                self._templates[message.id] = template
            case m.Kill():
                if held := self._held.get(message.run):
                    self._end(held, m.KILLED, now)
            case m.Revoke():
                for run in message.runs:
                    if (held := self._held.get(run)) and held.started is None:
                        self._end(held, m.KILLED, now)
            case m.ChangeTime():
                if held := self._held.get(message.run):
                    request = held.template.request._replace(time=message.time)
                    held.template = held.template._replace(request=request)
            case m.Signal():
                if held := self._held.get(message.run):
                    held.signals.append(Signal(*message))
                    self._pass_signals(held)
            case m.Requeue():
                held = self._held.get(message.run)
                if held and held.began is not None and not held.has_stopped:
                    self._end(held, m.REQUEUED, now)
            case m.Welcome():
                self.id, self._epoch, self._store = message.worker, message.epoch, message.store
                self._timeout, self._hears_stalls = message.worker_timeout, message.hears_stalls
                self._use_interval = message.use_interval
                if self.profile.pools and message.worker and not message.knows_pools:
                    self._leave("the server is older, and would ignore pools", m.WORKER_LOST, now)
            case m.Stop():
                self._leave(message.reason, m.WORKER_LOST, now)

    def _accept(self, run: m.Run, now: float) -> None:
        template = self._templates[run.template]
        if run.request:
            template = template._replace(request=run.request)
        held = self._held[run.id] = _Held(run, template)
        if run.slot in self._slots:
            self._slots[run.slot].append(held)
        else:
            self._slots[run.slot] = deque([held])
            self._advance(run.slot, now)

    def _advance(self, slot_id: int, now: float) -> None:
        """Start the next run of a slot in which none is running."""
        slot = self._slots[slot_id]
        while slot:
            held = slot[0]
            if self._may_start(held, now):
                held.started = now
                self.effects.append(Start(held.run, held.template))
                return
            self._return(held, now)
        del self._slots[slot_id]

    def _may_start(self, held: _Held, now: float) -> bool:
        if self._leaving or now - self._heard > m.suspect_after(self._timeout):
            return False
        return self.deadline is None or has_time(held.template.request, self.deadline - now)

    def _return(self, held: _Held, now: float) -> None:
        self._slots[held.run.slot].remove(held)
        del self._held[held.run.id]
        self._report(m.Ended(held.run.id, m.RETURNED), now, now)

    def _end(self, held: _Held, reason: str, now: float) -> None:
        if held.started is None:
            self._return(held, now)
        elif held.ending is None:
            held.ending = reason
            self.effects.append(End(held.run.id, reason))

    def _pass_signals(self, held: _Held) -> None:
        if held.began is not None:
            self.effects += held.signals
            held.signals.clear()

    def _enforce_times(self, held: _Held, now: float) -> None:
        request, signal = held.template.request, held.template.signal
        if held.began is None or held.has_stopped:
            return
        began = held.began + held.excused
        if request.time is not None and now - began >= request.time and not held.run.node_rank:
            self._end(held, m.TIMEOUT, now)
        if signal is None or held.warned or held.warned_of_limit or held.ending:
            return
        deadline = math.inf if self.deadline is None else self.deadline
        limit = (
            began + request.time
            if request.time and request.time > request.signal_lead
            else math.inf
        )
        if now >= min(limit, deadline) - request.signal_lead:
            held.warned, held.warned_of_limit = deadline < limit, deadline >= limit
            self.effects.append(Signal(held.run.id, signal))

    def _may_be_signalled(self, ended: m.Ended, now: float) -> bool:
        if ended.exit_code in _SIGNALLED_CODES:
            return True
        # A launcher or a trap can turn a signal into any exit code. Failures within the first
        # second are reported at once, since they are most likely the task's own.
        is_suspect = bool(ended.exit_code) or (self.doubts_successes and ended.exit_code == 0)
        return is_suspect and ended.duration >= HOLD_SIGNALLED and ended.value is None

    def _report(self, ended: m.Ended, when: float, now: float) -> None:
        self._results[ended.run] = (ended, when)
        self._outbox.append(ended if when == now else ended._replace(age=now - when))

    def _aged_results(self, now: float) -> list[m.Ended]:
        return [ended._replace(age=now - when) for ended, when in self._results.values()]

    def _leave(self, why: str, reason: str, now: float, was_signalled: bool = False) -> None:
        if self._leaving:
            return
        self._leaving = why
        self._outbox.append(m.Leaving(why))
        for ended, when in self._doubtful.values():
            is_sound = not (ended.exit_code or was_signalled)
            self._report(ended if is_sound else ended._replace(reason=reason), when, now)
        self._doubtful.clear()
        for held in list(self._held.values()):
            self._end(held, reason, now)
        self._leave_if_done(now)

    def _leave_if_done(self, now: float) -> None:
        if not self._leaving or self._held or self._exited:
            return
        if self._goodbye_at is None:
            self._goodbye_at = now
            self._outbox.append(m.Goodbye(self._leaving, self._is_replaced))
            return
        # A frame that arrives after the goodbye shows that a server is there to read it.
        heard = self._heard > self._goodbye_at and not self._results
        # A batch system's SIGKILL may be near, so a server that is known to be away is not awaited.
        is_away = now - self._heard > m.suspect_after(self._timeout)
        if heard or is_away or now - self._goodbye_at >= _GOODBYE_PATIENCE:
            self._exited = True
            results = tuple(self._aged_results(now))
            farewell = m.Farewell(self.profile.uid, self._leaving, results, self._is_replaced)
            self.effects.append(Exit(self._leaving, None if heard else farewell))


def _only_waits(held: _Held) -> bool:
    """True on another node of a run that its first node has dismissed, or has never joined."""
    return bool(held.run.node_rank) and (held.began is None or held.has_stopped)
