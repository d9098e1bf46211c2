"""A worker's machine. A one-node task only takes time; `multi_node` runs the others."""

import errno
import itertools
from dataclasses import dataclass

from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.worker import machine as w
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.task.first_node import EndCause
from tests.simulation.multi_node import RunHost

_TICK = 1.0
_PEERS = itertools.count()


@dataclass(eq=False)
class Execution:
    node: "Node"
    run: m.Run
    template: object
    started: float
    mark: int = 0  # reported as its peak memory, which ties an outcome to it
    exit_code: int | None = None
    ended: float | None = None
    is_out_of_time: bool = False
    has_begun: bool = False
    part: object = None  # of a multi-node run: its real `FirstNode` or `OtherNode`


class Node:
    def __init__(self, world, profile, walltime, on_exit):
        self.world = world
        self.profile = m.Profile(pid=1, contact=b"%d" % len(world.nodes), **profile)
        self.deadline = None if walltime is None else world.now + walltime
        self.machine = w.WorkerMachine(self.profile, world.now, self.deadline)
        self.host = RunHost(self)
        self.running = {}
        self.is_alive = True
        self.cut_until = 0.0
        self.is_short_until = 0.0  # of processes
        self.lacks_files = False
        self.stalled = {}
        self._peer = self._alarm = None
        self._on_exit = on_exit
        self.dial()
        world.after(world.random.uniform(0, _TICK), self._tick)

    def dial(self):
        self._peer = None
        self._try_to_connect()

    def die(self):
        self.is_alive = False
        # A killed worker's connections are closed for it, but not those of a node without power.
        self.host.peers.sever_all(is_silent=self.world.chance(self.world.weather.multi_node))
        for execution in self.running.values():
            execution.ended = self.world.now
        self.running.clear()
        if self._on_exit:
            self._on_exit()

    def shortage(self, run, what):
        """The error that a launch meets now, if any."""
        if self.world.now < self.is_short_until:
            return LaunchError(what, OSError(errno.EAGAIN, "try again"))
        if self.lacks_files:
            return LaunchError(what, OSError(errno.ENOTCONN, "Not connected"))
        if self.world.now < self.world.full_until.get(run.job, 0.0):
            return LaunchError(what, OSError(errno.ENOSPC, "No space left"), folder="/full")
        return None

    def terminate(self):
        if self.is_alive:
            self.machine.told_to_end("it got SIGTERM", self.world.now)
            self._carry_out()

    def deliver(self, peer, data):
        if self.is_alive and peer == self._peer and self.world.now >= self.cut_until:
            self.machine.received(m.read_frame(wire.decode(data)[1]), self.world.now)
            self._carry_out()

    def _try_to_connect(self):
        if self._peer is not None or not self.is_alive:
            return
        if self.world.server.answers and self.world.now >= self.cut_until:
            self._peer = b"%d" % next(_PEERS)
            self.world.server.peers[self._peer] = self
            self.machine.connected(self.world.now)
            self._carry_out()
        else:
            self.world.after(self.world.random.uniform(0.2, 1), self._try_to_connect)

    def _tick(self):
        if self.is_alive:
            self.machine.stalled(self.stalled, self.world.now)
            self.machine.tick(self.world.now)
            self._carry_out()
            self.world.after(_TICK, self._tick)

    def _wake(self):
        if self.is_alive:
            self._carry_out()

    def _carry_out(self):
        world, machine = self.world, self.machine
        frame = machine.take_frame(world.now)
        if frame and self._peer and world.now >= self.cut_until:
            data = wire.encode(wire.LINK, *frame.fields())
            world.transmit((self._peer, "up"), world.server.deliver, self._peer, data)
        if machine.send_by and machine.send_by != self._alarm:
            self._alarm = machine.send_by
            world.after(machine.send_by - world.now + 1e-6, self._wake)
        effects, machine.effects = machine.effects, []
        for effect in effects:
            match effect:
                case w.Start(run, template):
                    self._start(run, template)
                case w.End(run, reason):
                    self._end(run, reason)
                case w.Signal(run, number):
                    self._signal(run, number)
                case w.Redial():
                    if self._peer:
                        self.dial()
                case w.Exit(_, farewell):
                    if farewell:
                        world.server.farewells.append((farewell, world.now))
                    self.die()

    def _start(self, run, template):
        execution = self.running[run.id] = Execution(self, run, template, self.world.now)
        self.world.referee.started(execution)
        if run.nodes:
            execution.part = self.host.prepare(execution, self._part_ended)
            execution.part.start()
        elif delay := self.world.launch_delay():
            self.stalled[run.id] = "Cannot reach /slow: its file system does not answer."
            self.world.after(delay, self._begin, run)
        else:
            self._begin(run)

    def _begin(self, run):
        self.stalled.pop(run.id, None)
        if not (execution := self.running.get(run.id)):
            return
        if error := self.shortage(run, "run it"):
            self._part_ended(EndCause(m.LAUNCH).with_error(error).ended(run.id, 0.0, 0))
            return
        execution.has_begun = True
        self.machine.began(run.id, self.world.now)
        seconds, code = self.world.scripts[run.name](run)
        used = self.world.memory_used.get(run.name, lambda _: 0)(run)
        if used > (execution.template.request.mem or used):
            self.world.after(seconds / 2, self._exit, run.id, 137, m.MEMORY)
        else:
            self.world.after(seconds, self._exit, run.id, code)

    def _end(self, run, reason):
        if execution := self.running.get(run):
            execution.is_out_of_time = reason in (m.TIMEOUT, m.WALLTIME)
            if execution.part:
                execution.part.end(reason)
            elif not execution.has_begun:
                self._part_ended(m.Ended(run, reason))
            else:
                self.world.after(self.world.random.choice((0.01, 0.5, 3)), self._exit, run, 143)

    def _signal(self, run, number):
        if execution := self.running.get(run):
            if execution.part:
                execution.part.signal(number)
            else:
                self.world.after(0.5, self._exit, run, 75)

    def _exit(self, run, code, reason=m.EXIT):
        if execution := self.running.get(run):
            self._report(m.Ended(run, reason, exit_code=code, peak_mem=execution.mark))
            self._carry_out()

    def _part_ended(self, ended):
        self._report(ended)
        self.world.after(0, self._wake)  # it may have ended within `_carry_out`

    def _report(self, ended):
        execution = self.running.pop(ended.run)
        execution.exit_code, execution.ended = ended.exit_code, self.world.now
        self.machine.exited(ended, self.world.now)
