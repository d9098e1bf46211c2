"""The real server and worker machines, on a made-up clock, network and batch system."""

import heapq
import itertools
import random
from dataclasses import dataclass

from pilot.protocol import features
from pilot.version import __version__
from tests.simulation.batch import BatchSystem
from tests.simulation.nodes import Node
from tests.simulation.referee import Referee
from tests.simulation.server_host import ServerHost

START = 1_000_000.0


@dataclass
class Weather:
    """The chance of each mishap, per message, commit or batch command."""

    lost: float = 0.0
    late: float = 0.0
    repeated: float = 0.0
    crash: float = 0.0
    full_disk: float = 0.0
    batch_trouble: float = 0.0
    multi_node: float = 0.0  # per multi-node run
    slow_launch: float = 0.0


class World:
    def __init__(self, seed, config):
        self.random = random.Random(seed)
        self.now = START
        self.weather = Weather()
        self.config = config
        self.nodes = []
        self.upgraded_at = START  # workers that start earlier are of release 0.1.0
        self.full_until = {}  # by job: its folder has no space
        self.scripts = {}  # by job name: what its tasks do
        self.specs = {}  # by job name: when it was first sent, and as what
        self.memory_used = {}  # by job name: how much each run takes, if that matters
        self._events = []
        self._order = itertools.count()
        self._last_arrival = {}
        self.referee = Referee(self)
        self.batch = BatchSystem(self)
        self.server = ServerHost(self)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def run_until(self, condition, limit=3000):
        end = self.now + limit
        while not condition():
            assert self.now < end, f"never happened: {condition}\n{self.server.describe()}"
            self.run_for(1)

    def chance(self, probability):
        return probability > 0 and self.random.random() < probability

    def launch_delay(self):
        return self.random.choice((0.2, 4, 25)) if self.chance(self.weather.slow_launch) else 0

    def transmit(self, channel, deliver, *arguments):
        """In order within a channel, unless the weather says otherwise."""
        if self.chance(self.weather.lost):
            return
        delay = max(self.random.uniform(0.001, 0.01), self._last_arrival.get(channel, 0) - self.now)
        self._last_arrival[channel] = self.now + delay + 1e-6
        if self.chance(self.weather.repeated):
            self.after(delay + self.random.uniform(0, 10), deliver, *arguments)
        if self.chance(self.weather.late):
            delay += self.random.uniform(0, 10)
        self.after(delay, deliver, *arguments)

    def add_node(self, walltime=None, on_exit=None, **profile):
        number = len(self.nodes) + 1
        names = {"uid": f"{number} at {self.now}", "host": f"n{number}"}
        if self.now >= self.upgraded_at:
            names |= {"version": __version__, "features": tuple(features.OF_THIS_RELEASE)}
        node = Node(self, names | profile, walltime, on_exit)
        self.nodes.append(node)
        return node

    def live_nodes(self):
        return [node for node in self.nodes if node.is_alive]
