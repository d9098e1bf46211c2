"""A batch system with random queue waits, and commands that fail in every known way."""

import math
from dataclasses import dataclass, field

from autoalloc import effects
from autoalloc.backends.base import Accepted, BackendError, Listed, Order, Rejected, Unknown
from pilot.model.units import to_parts

NODE_CPUS = 4  # of a queue that does not say
NODE_MEM = 64
_KILL_WAIT = 10.0
_REMEMBERED = 20.0


@dataclass(eq=False)
class BatchJob:
    order: Order
    id: str
    submitted: float
    walltime: float | None = None  # as granted
    waits_for_nodes: bool = False
    started: float | None = None
    ended: float | None = None
    interrupted: bool = False
    is_suspended: bool = False
    nodes: list = field(default_factory=list)


class BatchSystem:
    def __init__(self, world):
        self.world = world
        self.jobs = {}
        self.listings = 0
        self.skew = 0.0  # of the dates in listings
        self.waits = {}  # by queue: the shortest and the longest
        self.broken_queues = set()  # their workers die at start-up
        self.rejections = {}  # by queue
        self.dropped = {}  # by queue: why its jobs are thrown out after they were taken
        self.most_nodes = self.most_jobs = math.inf  # running; submitted
        self.maintenance = (math.inf, math.inf)  # no job runs between these times
        self.log = "module: command not found"

    def live(self):
        return [job for job in self.jobs.values() if job.ended is None]

    def node_seconds_paid(self, queue=None):
        return sum(
            ((job.ended or self.world.now) - job.started) * job.order.nodes
            for job in self.jobs.values()
            if job.started and queue in (None, job.order.queue.name)
        )

    def perform(self, effect):
        """What the command answers."""
        is_troubled = self.world.chance(self.world.weather.batch_trouble)
        match effect:
            case effects.Submit(order):
                return self._submit(order, is_troubled)
            case effects.List(_, orders):
                self.listings += 1
                return BackendError("timed out") if is_troubled else self._list(orders)
            case effects.Cancel(order, batch_id):
                assert self.jobs[order.token].id == batch_id
                if not is_troubled:
                    self.interrupt(self.jobs[order.token])
                return not is_troubled
        return self.log

    def interrupt(self, job):
        job.interrupted = job.ended is None
        self._signal(job)

    def suspend(self, job, is_suspended=True):
        """To the server, it is all one whether workers are stopped or cut off."""
        job.is_suspended = is_suspended
        for node in job.nodes:
            node.cut_until = math.inf if is_suspended else self.world.now

    def restart_worker(self, job, node):
        """Kills a worker, and has its node script start another."""
        self._start_worker(job, node.profile.node_script)
        node.die()

    def _submit(self, order, is_troubled):
        assert order.token not in self.jobs, f"{order.id} was submitted twice"
        if rejection := self.rejections.get(order.queue.name):
            return rejection
        if len(self.live()) >= self.most_jobs:
            return Rejected("QOSMaxSubmitJobPerUserLimit", permanent=False, at_cap=True)
        fate = self.world.random.choice(("limit", "vanished", "queued")) if is_troubled else None
        if fate == "limit":
            return Rejected("too many jobs", permanent=False)
        if fate != "vanished":
            job = BatchJob(order, str(len(self.jobs) + 1), self.world.now)
            self.jobs[order.token] = job
            wait = self.world.random.uniform(*self.waits.get(order.queue.name, (0, 15)))
            self.world.after(wait, self._start, job)
        return Unknown("timed out") if fate else Accepted(job.id)

    def _list(self, orders):
        found = []
        for job in filter(None, (self.jobs.get(order.token) for order in orders)):
            if reason := self.dropped.get(job.order.queue.name):
                self._end(job)
                found.append(Listed(job.order.token, job.id, "ended", reason, rejected=True))
            elif job.ended is None or self.world.now < job.ended + _REMEMBERED:
                state = "ended" if job.ended else "running" if job.started else "pending"
                state = "suspended" if job.is_suspended and not job.ended else state
                times = {"started": job.started, "ended": job.ended}
                facts = {name: time and time + self.skew for name, time in times.items()}
                if job.waits_for_nodes and not job.ended:
                    facts["held_up_by"] = tuple(each.order.token for each in self._running())
                found.append(
                    Listed(job.order.token, job.id, state, interrupted=job.interrupted, **facts)
                )
        return found

    def _running(self):
        return [job for job in self.live() if job.started]

    def _start(self, job):
        if job.ended is not None or job.order.queue.name in self.dropped:
            return
        order, now, (closes, opens) = job.order, self.world.now, self.maintenance
        job.walltime = min(order.queue.walltime, closes - now if now < opens else math.inf)
        taken = sum(each.order.nodes for each in self._running())
        job.waits_for_nodes = taken + order.nodes > self.most_nodes
        if job.waits_for_nodes or job.walltime < (order.min_walltime or order.queue.walltime):
            self.world.after(1, self._start, job)
            return
        job.started = now
        for _ in range(order.nodes):
            self.world.after(self.world.random.uniform(0.2, 1.5), self._start_worker, job)
        self.world.after(job.walltime, self._signal, job)

    def _start_worker(self, job, node_script=None):
        queue = job.order.queue
        if queue.name in self.broken_queues:
            self._end(job)
        if job.ended is None and not job.interrupted:
            node = self.world.add_node(
                walltime=job.started + job.walltime - self.world.now,
                on_exit=lambda: self._end_if_empty(job),
                cpus=queue.cpus or NODE_CPUS,
                gpus=tuple(map(str, range(queue.gpus))),
                mem=queue.mem or NODE_MEM,
                resources=tuple((name, to_parts(n)) for name, n in queue.resources.items()),
                tags=queue.tags,
                allocation=job.order.token,
                batch_id=job.id,
                node_script=node_script or f"{job.id}.{len(job.nodes)}",
                idle_timeout=queue.idle_timeout,
            )
            job.nodes.append(node)

    def _signal(self, job):
        for node in job.nodes:
            node.terminate()
        self.world.after(_KILL_WAIT if job.nodes else 0, self._end, job)

    def _end_if_empty(self, job):
        if len(job.nodes) >= job.order.nodes and not any(node.is_alive for node in job.nodes):
            self._end(job)

    def _end(self, job):
        if job.ended is None:
            job.ended = self.world.now
            if job.started:
                job.ended = min(job.ended, job.started + job.walltime)
            for node in job.nodes:
                if node.is_alive:
                    node.die()
