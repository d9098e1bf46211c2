"""All that a server knows, wired together. Each part depends only on those above it."""

import os

from autoalloc.allocator import Allocator
from pilot.model.config import Config
from pilot.server.entities.worker import Kind, Traits
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.modifying import Modifying
from pilot.server.execution.node_health import NodeHealth
from pilot.server.execution.outcomes import Outcomes
from pilot.server.execution.sessions import Sessions
from pilot.server.execution.throttles import Throttles
from pilot.server.execution.verdicts import Verdicts
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.call_parents import CallParents
from pilot.server.jobs.calls import Calls
from pilot.server.jobs.canceling import Canceling
from pilot.server.jobs.downstream import Downstream
from pilot.server.jobs.faults import Faults
from pilot.server.jobs.forgetting import Forgetting
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.request_checks import RequestChecks
from pilot.server.jobs.reruns import Reruns
from pilot.server.jobs.reviving import Reviver
from pilot.server.jobs.slices import Slicer
from pilot.server.jobs.submission import Submissions
from pilot.server.jobs.task_parents import TaskParents
from pilot.server.placement.placer import Placer
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import EventLog
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter
from pilot.server.supply.alerts import Alerts
from pilot.server.supply.buyer import Buyer


class State:
    """Empty until `recovery.restored_state` has filled it from the store."""

    def __init__(
        self, writer: StoreWriter, faults: Faults, epoch: int, last_run: int, slicer: Slicer
    ) -> None:
        self.faults = faults
        self.slicer = slicer
        self.reader = reader = StoreReader(writer)
        self.store_id: str = reader.meta("store_id", "")
        if not self.store_id:
            self.store_id = os.urandom(8).hex()
            writer.put_meta("store_id", self.store_id)
        kinds: dict[Traits, Kind] = {}
        self.events = events = EventLog(writer, reader)
        self.lookup = lookup = JobLookup(writer, reader, slicer)
        self.allocator = allocator = Allocator(self.store_id)
        self.supply = allocator.supply
        self.router = router = Router(allocator.supply, kinds)
        self.backlog = backlog = Backlog(router, kinds, faults.set_aside)
        self.registry = registry = WorkerRegistry(writer, backlog, kinds, events)
        self.lifecycle = lifecycle = Lifecycle(writer, reader, lookup, backlog, events, slicer)
        self.throttles = throttles = Throttles(lifecycle, registry, allocator)
        self.verdicts = verdicts = Verdicts(lifecycle, registry, allocator, events)
        self.health = health = NodeHealth(lifecycle, registry, throttles, verdicts)
        self.outcomes = outcomes = Outcomes(lifecycle, backlog, registry, health, throttles, events)
        self.dispatcher = dispatcher = RunDispatcher(
            lookup, lifecycle, backlog, registry, allocator, outcomes, events, last_run
        )
        self.placer = Placer(backlog, registry, dispatcher, slicer.units)
        self.sessions = Sessions(
            reader, lifecycle, registry, dispatcher, allocator, events, (epoch, self.store_id)
        )
        self.buyer = Buyer(writer, allocator, router, backlog, lifecycle, registry, events)
        self.alerts = Alerts(
            writer, reader, allocator, router, backlog, registry, lookup, faults, events
        )
        self.call_parents = CallParents(lookup, lifecycle, slicer)
        self.calls = calls = Calls(writer, reader, lookup, lifecycle, backlog, self.call_parents)
        self.submissions = submissions = Submissions(
            writer, reader, lookup, lifecycle, calls, router, events, slicer
        )
        self.task_parents = task_parents = TaskParents(reader, lookup, lifecycle, slicer)
        self.downstream = downstream = Downstream(reader, lookup)
        self.canceling = Canceling(reader, lookup, lifecycle, task_parents, faults, slicer)
        checks = RequestChecks(router, slicer)
        reviver = Reviver(writer, reader, lookup, lifecycle, task_parents)
        self.reruns = Reruns(
            reader,
            lookup,
            lifecycle,
            task_parents,
            downstream,
            reviver,
            router,
            checks,
            events,
            slicer,
        )
        self.modifying = Modifying(
            writer, lookup, lifecycle, downstream, checks, dispatcher, events, slicer
        )
        self.forgetting = Forgetting(
            writer, reader, lookup, lifecycle, submissions, task_parents, calls, events, slicer
        )

    def configure(self, config: Config, now: float) -> None:
        self.events.notices.line = config.server.notify
        self.buyer.configure(config, now)
        self._set_counters()
        self.forgetting.set_keep(config.server.keep)
        self.sessions.set_timeout(config.server.worker_timeout, now)
        self.placer.reservations.startup_grace = self.supply.settings.startup_grace

    def _set_counters(self) -> None:
        """A resource that becomes a counter, or ceases to be one, puts its tasks in new classes."""
        renamed = self.router.counters.keys() ^ self.backlog.counters.totals.keys()
        self.backlog.set_counters(self.router.counters)
        for job in self.lookup.unended.values() if renamed else ():
            if any(request.resources for request in job.template.value.requests):
                self.lifecycle.dequeue(job)
                self.lifecycle.enqueue(job)
