"""The server's machine over a real store, on a host that crashes, stalls and fills its disk."""

import itertools
import json
import sqlite3

from autoalloc import effects
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol import features, wire
from pilot.queuefile.parse import parse_config
from pilot.server.api.leases import RemoveValues
from pilot.server.api.notifier import LineEnd, Notify
from pilot.server.machine import ServerMachine
from pilot.server.store import format as store_format
from pilot.server.store.writer import StoreWriter
from pilot.server.validation import validate
from pilot.version import __version__

_CLIENT = b"client"
_SHORTAGE = 3.0
_SLICE_SECONDS = 0.004  # so that other events fall between slices


class Crash(BaseException):
    pass


class DiskFull(sqlite3.OperationalError):
    pass


class _FragileWriter(StoreWriter):
    def __init__(self, database, host):
        super().__init__(database)
        self._host = host

    def commit(self):
        self._flush()
        if self._database.in_transaction:
            mishap = self._host.mishap_of_next_write()
            if mishap == "full":
                raise DiskFull("database or disk is full")
            if mishap == "before":
                raise Crash
            super().commit()
            if mishap == "after":
                raise Crash


class ServerHost:
    def __init__(self, world):
        self.world = world
        self.database = store_format.in_memory()
        self.machine = None
        self.peers = {}
        self.farewells = []
        self.writes = 0
        self.planned_mishaps = {}  # by the number of the write
        self.stalled_until = 0.0
        self.short_until = 0.0  # when the reserve can be made again
        self.pushes = []
        self.value_folders = set()  # by lease
        self.notified = []  # the events for which the notify line has been started
        self.run_line = lambda event: (0.01, LineEnd())  # its seconds, and how it ends
        self.slice_units = 3  # tiny, so that nearly every edit takes several turns
        self._epoch = 0
        self._calls = itertools.count(1)
        self._answers = {}
        self._latest_calls = {}
        self._alarm = None
        self.start()

    @property
    def answers(self):
        return self.machine is not None and self.world.now >= self.stalled_until

    @property
    def state(self):
        return self.machine.state

    def start(self):
        if self.machine is None:
            self._epoch += 1
            info = {"host": "login", "pid": 1, "port": 1, "version": __version__, "started": 0.0}
            info |= {"epoch": self._epoch, "features": sorted(features.OF_THIS_RELEASE)}
            writer = _FragileWriter(self.database, self)
            config, now = self.world.config, self.world.now
            self.machine = ServerMachine(writer, info, config, self, now, self.slice_units)
            self._alarm, self.stalled_until = None, 0.0
            self._turn(self.machine)

    def crash(self, downtime=None):
        self.machine = None
        if self.database.in_transaction:
            self.database.execute("ROLLBACK")
        peers, self.peers = self.peers, {}
        for node in dict.fromkeys(peers.values()):
            self.world.after(0.01, node.dial)
        self.world.after(downtime or self.world.random.choice((0.1, 1, 5, 30)), self.start)

    def mishap_of_next_write(self):
        self.writes += 1
        if self.world.chance(self.world.weather.crash):
            return self.world.random.choice(("before", "after"))
        if self.world.chance(self.world.weather.full_disk):
            return "full"
        return self.planned_mishaps.get(self.writes)

    def deliver(self, peer, data):
        machine = self.machine
        if machine and peer in self.peers:
            self._turn(machine, lambda: machine.received(peer, data, self.world.now))

    def send_call(self, method, arguments, on_answer):
        """`on_answer` gets a value or an exception, or nothing at all if it is lost.

        A real client closes its connection before it repeats an RPC. So only the latest copy with
        this `on_answer` is read, if a stalled server finds several.
        """
        call = self._latest_calls[on_answer] = next(self._calls)
        self._answers[call] = on_answer
        machine, data = self.machine, wire.encode(wire.RPC, call, method, arguments, __version__)

        def read():
            if self._latest_calls[on_answer] == call:
                machine.received(_CLIENT, data, self.world.now)

        if machine:
            self._turn(machine, read)

    def call(self, method, *arguments):
        """To a server in good health."""
        answers = []
        self.send_call(method, arguments, answers.append)
        while not answers and self.answers and self.machine.is_busy:
            self._turn(self.machine)
        if isinstance(answers[0], Exception):
            raise answers[0]
        return answers[0]

    def describe(self):
        if not self.answers or self.machine.trouble:
            return "no server"
        whys = [self.call("why", str(job), None) for job in self.state.lookup.unended]
        return "\n".join(map(str, [*whys, self.call("queues", False), self.call("workers", False)]))

    def adopt_queue_file(self, text, path):
        self.world.config = parse_config(text, "queues")
        return self.world.config

    def describe_failure(self, error):
        if not isinstance(error, DiskFull):
            raise error
        return str(error)

    def shortage(self):
        return "The disk is full." if self.world.now < self.short_until else None

    def leases_with_folders(self):
        return sorted(self.value_folders)

    def use_reserve(self):
        self.short_until = max(self.short_until, self.world.now + _SHORTAGE)

    def log(self, text):
        assert "again" in text, text

    def _turn(self, machine, event=None):
        world = self.world
        if machine is not self.machine:
            return
        if world.now < self.stalled_until:
            world.after(self.stalled_until - world.now + 1e-6, self._turn, machine, event)
            return
        farewells = 0 if machine.trouble else len(self.farewells)
        try:
            for farewell, saved in self.farewells[:farewells]:
                machine.farewell(farewell, world.now - saved, world.now)
            if event:
                event()
            turn = machine.end_turn(world.now)
        except Crash:
            self.crash()
            return
        validate(machine.state)
        if turn.is_whole:
            del self.farewells[:farewells]
        for effect in turn.effects:
            self._begin(machine, effect)
        if self._alarm is None or machine.next_turn < self._alarm:
            self._alarm = machine.next_turn
            delay = max(self._alarm - world.now, _SLICE_SECONDS if machine.is_busy else 0)
            world.after(delay + 1e-6, self._wake, machine, self._alarm)
        if machine.is_done:
            self.machine = None
        for peer, data in turn.frames:
            if peer == _CLIENT:
                self._answer(*wire.decode(data))
            elif node := self.peers.get(peer):
                world.transmit((peer, "down"), node.deliver, peer, data)

    def _wake(self, machine, alarm):
        if machine is self.machine and alarm == self._alarm:
            self._alarm = None
            self._turn(machine)

    def _begin(self, machine, effect):
        world = self.world
        if isinstance(effect, effects.Submit):
            world.referee.bought(effect.order)
        if isinstance(effect, Notify):
            assert not self.database.in_transaction
            self.notified.append(json.loads(effect.text))
            seconds, result = self.run_line(self.notified[-1])
        elif isinstance(effect, RemoveValues):
            assert not self.database.in_transaction
            self.value_folders -= set(effect.leases)
            seconds, result = 0.0, None
        else:
            result = world.batch.perform(effect)
            seconds = world.random.uniform(0.01, 0.3)

        def answer():
            machine.answered(effect, result, world.now)

        world.after(seconds, self._turn, machine, answer)

    def _answer(self, kind, fields):
        if kind == wire.PUSH:
            self.pushes.append(fields)
        elif kind == wire.REPLY:
            self._answers.pop(fields[0])(fields[1])
        elif kind == wire.ERROR:
            error = Refused if fields[1] == "refused" else ServerUnavailable
            self._answers.pop(fields[0])(error(fields[2]))
