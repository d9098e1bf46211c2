"""Submits work to a simulated server, repeating each call until it is answered."""

import itertools

from pilot.model.errors import ServerUnavailable
from pilot.model.job import Interpreter, JobSpec, Template
from pilot.model.matching import Request
from pilot.model.units import to_parts
from pilot.protocol.calls import Packed
from pilot.queuefile.parse import parse_config
from tests.simulation.world import World

_PYTHON = Interpreter("python", "3.11", ())


def world_with(queue_file="queues: {}", seed=0):
    return World(seed, parse_config(queue_file, "queues"))


class User:
    def __init__(self, world):
        self.world = world
        self.jobs = {}  # acknowledged: the number of tasks, by id
        self.refusals = []
        self.notes = []
        self.unanswered = 0
        self._names = itertools.count()

    def submit(self, seconds=1.0, code=0, tasks=None, gpus=0, **options):
        """The id, if it is answered at once.

        `seconds` and `code` may be functions of the run, as `uses` is: the memory that it takes.
        """
        nonce = f"job{next(self._names)}"
        name = options.pop("name", nonce)
        self.world.scripts[name] = lambda run: tuple(
            value(run) if callable(value) else value for value in (seconds, code)
        )
        if "uses" in options:
            self.world.memory_used[name] = options.pop("uses")
        request, template, spec = (
            {key: options.pop(key) for key in list(options) if key in kind._fields}
            for kind in (Request, Template, JobSpec)
        )
        assert not options
        template = Template(Request(gpus=to_parts(gpus), **request), "/", **template)
        spec = JobSpec(0, ("true",), name, tasks and ((0, tasks, 1),), **spec)
        ids = []
        if name == nonce:  # so that no other job has it
            self.world.specs[name] = self.world.now, spec

        def note(answer):
            ids.extend(answer["jobs"])
            self.notes += answer["notes"]
            self.jobs[ids[0]] = tasks or len(spec.entries or ()) or 1

        self.insist("submit", nonce, [template], [spec], then=note)
        return ids[0] if ids else None

    def submit_calls(self, count, **options):
        """A job of function calls, as an executor's first batch makes it."""
        return self.submit(interpreter=_PYTHON, entries=(b"call",) * count, **options)

    def add_calls(self, job, count):
        first = self.jobs[job]

        def note(_):
            self.jobs[job] = max(self.jobs[job], first + count)

        self.insist("extend", job, first, (b"call",) * count, then=note)

    def open_executor_job(self, lease, count, shares_limits, **options):
        python = _PYTHON._replace(lease=lease, executor="e1", shares_limits=shares_limits)
        self.submit(interpreter=python, entries=(Packed(b"call").to_bytes(),) * count, **options)

    def add_to_open_job(self, job, parents):
        """A call for each tuple of parents."""
        first = self.jobs[job]

        def note(closed):
            self.jobs[job] = max(self.jobs[job], first + (0 if closed else len(parents)))

        calls = [Packed(b"call", (), each).to_bytes() for each in parents]
        self.insist("add_calls", [(job, first, calls)], then=note)

    def insist(self, method, *arguments, then=None):
        answered = []

        def take(answer):
            is_lost = self.world.chance(self.world.weather.lost)
            if not (answered or is_lost or isinstance(answer, ServerUnavailable)):
                answered.append(answer)
                self.unanswered -= 1
                if isinstance(answer, Exception):
                    self.refusals.append(str(answer))
                elif then:
                    then(answer)

        def send():
            if not answered:
                self.world.server.send_call(method, arguments, take)
            if not answered:
                self.world.after(2, send)

        self.unanswered += 1
        send()

    def tasks(self, job):
        return self.world.server.call("tasks", str(job), None, (), 0)["rows"]

    def task(self, job):
        (task,) = self.tasks(job)
        return task

    def wait(self, limit=3000):
        """Until all work has ended and all allocations are gone; then the last checks."""
        self.world.run_until(self._is_quiet, limit)
        self.world.referee.check_the_end(self.jobs)

    def _is_quiet(self):
        world, server = self.world, self.world.server
        if self.unanswered or not server.answers or server.machine.trouble:
            return False
        state = server.state
        return not (
            state.lookup.unended
            or server.machine.is_busy
            or state.supply.live
            or world.batch.live()
            or any(worker.slots for worker in state.registry.workers.values())
            or any(node.running for node in world.nodes)
        )
