"""Frames that wait for the machine.

Clients have a queue of their own, so that they never wait behind busy workers. Heartbeats gather
for a moment, since a turn for each would keep a core of the login node busy.
"""

import math
from collections import deque
from collections.abc import Iterator

from pilot.protocol import wire
from pilot.protocol.connection import FIRST_PING
from pilot.protocol.listener import Listener
from pilot.server.io.clock import Clock
from pilot.server.io.descriptors import Descriptors

_LONGEST_INTAKE = 0.01  # seconds per queue and turn, which bounds every reply's delay
_MOST_QUEUED = 20_000
_PAUSE = 0.02
_QUIET = 0.5  # seconds with nothing but heartbeats
_MANY_HEARTBEATS = 25


class Inbox:
    def __init__(self, listener: Listener, descriptors: Descriptors, clock: Clock) -> None:
        self.due = math.inf  # when a turn should take them
        self._listener = listener
        self._descriptors = descriptors
        self._clock = clock
        self._workers_lag = False
        self._last_message = -math.inf  # when a frame came that was no heartbeat
        self._of_clients: deque[tuple[bytes, bytes]] = deque()
        self._of_workers: deque[tuple[bytes, bytes]] = deque()

    def fill(self, heartbeats_due: float) -> None:
        for _ in range(_MOST_QUEUED - len(self._of_clients) - len(self._of_workers)):
            if not (message := self._listener.receive()):
                return
            if message[1] == FIRST_PING and self._descriptors.turns_away(
                message[0], self._clock.now()
            ):
                continue
            is_link = wire.is_link(message[1])
            (self._of_workers if is_link else self._of_clients).append(message)
            is_heartbeat = is_link and wire.ends_empty(message[1])
            self.due = min(self.due, heartbeats_due if is_heartbeat else 0.0)
            if not is_heartbeat:
                self._last_message = self._clock.now()

    def pause(self, now: float) -> float:
        """For how long not to listen. Waking for each of very many heartbeats takes much CPU."""
        is_idle = now - self._last_message > _QUIET
        return _PAUSE if is_idle and len(self._of_workers) >= _MANY_HEARTBEATS else 0.0

    def take(self) -> Iterator[tuple[bytes, bytes, float]]:
        """One turn's worth: each peer and frame, with the time."""
        queues = [frames for frames in (self._of_clients, self._of_workers) if frames]
        if self._workers_lag:  # the workers' backlog would delay the clients' replies
            del queues[1:]
        has_served_workers = any(frames is self._of_workers for frames in queues)
        for frames in queues:
            began = now = self._clock.now()
            while frames and now - began < _LONGEST_INTAKE:
                yield *frames.popleft(), now
                now = self._clock.now()
        self._workers_lag = has_served_workers and bool(self._of_workers)
        self.due = 0.0 if self._of_clients or self._of_workers else math.inf
