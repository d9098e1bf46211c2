"""The network between workers. A connection keeps order and loses nothing, until it breaks."""

import itertools
import math
from collections import deque

from pilot.protocol import wire
from pilot.worker.io.joins import Joins
from pilot.worker.io.peer_messages import code_of, read_message

_DIAL_PATIENCE = 5.0
_LATENCY = 0.001


class Link:
    """One connection from a first node to another node. The first node uses it as its `Link`."""

    def __init__(self, first, other, peer, on_message, on_broken):
        self.world, self.first, self.other, self.peer = first.world, first, other, peer
        self.run = None  # known from its `Join`
        self.is_closed = False  # at the first node
        self._on_message, self._on_broken = on_message, on_broken
        self._is_broken = False
        self._to_first, self._to_other = deque(), deque()
        first.dialled.append(self)
        other.accepted[peer] = self

    def send(self, message):
        if not self.is_closed:
            self.run = self.run or message.run
            self._transmit(self._to_other, message)

    def send_to_first(self, message):
        self._transmit(self._to_first, message)

    def close(self):
        if not self.is_closed:
            self.is_closed = self._is_broken = True
            self.first.dialled.remove(self)
            self.world.after(_LATENCY, self.other.accepted.pop, self.peer, None)

    def sever(self, is_silent):
        """Drops what is in flight. If that is silent, the ends learn of it late.

        An end finds out only by sending. The other node sends heartbeats; the first does not.
        """
        self._is_broken = True
        self.other.disturbed.add(self.run)
        dice = self.world.random
        first, other = _LATENCY, _LATENCY
        if is_silent:
            first = dice.choice((3, 30, 60 if self._to_other else math.inf))
            other = dice.choice((3, 30, 60))
        self.world.after(first, self._tell_first)
        self.world.after(other, self.other.accepted.pop, self.peer, None)

    def _tell_first(self):
        if not self.is_closed and self.first.node.is_alive:
            self.close()
            self._on_broken()

    def _transmit(self, queue, message):
        world = self.world
        queue.append(wire.encode(code_of(message), *message))
        delay = _LATENCY * (1 + world.random.random())
        if world.chance(world.weather.late):
            self.other.disturbed.add(self.run)
            delay = world.random.uniform(0, 10)
        world.after(delay, self._deliver_oldest, queue)

    def _deliver_oldest(self, queue):
        if self._is_broken:
            return
        if (wait := max(self.first.cut_until, self.other.cut_until) - self.world.now) > 0:
            self.other.disturbed.add(self.run)
            self.world.after(wait + _LATENCY, self._deliver_oldest, queue)
            return
        message = read_message(*wire.decode(queue.popleft()))
        if queue is self._to_first and self.first.node.is_alive:
            self._on_message(message)
        elif queue is self._to_other and self.other.node.is_alive:
            self.other.joins.received(self.peer, message)


class Network:
    """One worker's connections, with the real `Joins`. A contact is an index of `world.nodes`."""

    def __init__(self, node, clock):
        self.node, self.world = node, node.world
        self.joins = Joins(clock, self._send)
        self.dialled = []
        self.accepted = {}  # by peer
        self.disturbed = set()  # runs whose link to this node was slow, cut or broken
        self.cut_until = 0.0  # from other workers; `Node.cut_until` is from the server
        self._clock = clock
        self._peers = itertools.count()

    def dial(self, contact, then, on_message, on_broken):
        other = self.world.nodes[int(contact)].host.peers

        def connect():
            if other.node.is_alive and self.world.now >= max(self.cut_until, other.cut_until):
                then(Link(self, other, b"%d" % next(other._peers), on_message, on_broken))
            else:
                self._clock.after(_DIAL_PATIENCE, lambda: then(None))

        self._clock.after(self.world.random.uniform(_LATENCY, 0.01), connect)

    def sever_all(self, is_silent=False):
        for link in [*self.dialled, *self.accepted.values()]:
            link.sever(is_silent)

    def _send(self, peer, message):
        if link := self.accepted.get(peer):
            link.send_to_first(message)
        return link is not None
