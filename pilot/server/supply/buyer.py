"""Joins the allocator to the rest of the server: when to plan, and what follows from it."""

import math
from collections.abc import Iterator

from autoalloc.allocation import RUNNING, Account, Allocation
from autoalloc.allocator import Allocator
from autoalloc.releasing import MOMENT
from autoalloc.supply import Settings
from pilot.model.config import Config
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.queueing import lending
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.chore import Chore
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import AllocationChanged, EventLog, QueueChanged
from pilot.server.store.writer import StoreWriter
from pilot.server.supply.demand import BacklogDemand
from pilot.server.supply.draining import drain
from pilot.server.supply.forecast import forecast
from pilot.server.supply.usage import used_by_now

_GATHER = 0.2  # seconds between plans, in which a burst of submissions adds up
_CLASSES_PER_SECOND = 5000  # so that planning for very many leaves time for all else
_LONGEST_PLACING = 10.0  # seconds for which a plan waits until waiting tasks have been placed
_SAVE_USAGE = 30.0
_SHORTEST_NEGLECT = 2.0  # seconds; an allocation that is needed is marked so each second
_SHORTEST_STARTUP_GRACE = 60.0


class Buyer:
    def __init__(
        self,
        writer: StoreWriter,
        allocator: Allocator,
        router: Router,
        backlog: Backlog,
        lifecycle: Lifecycle,
        registry: WorkerRegistry,
        events: EventLog,
    ) -> None:
        self.next_plan: float | None = None
        self._writer = writer
        self._allocator = allocator
        self._supply = allocator.supply
        self._router = router
        self._backlog = backlog
        self._lifecycle = lifecycle
        self._registry = registry
        self._events = events
        self._announced: dict[Allocation | Account, str] = {}
        self._last_plan = self._rests_until = self._usage_saved = 0.0
        self._planning = Chore()
        self._planned = 0.0  # when the last plan was made

    def note_restored(self) -> None:
        for known in self._supply.live, self._supply.accounts:
            self._announced.update((each, _state_of(each)) for each in known.values())

    def configure(self, config: Config, now: float) -> None:
        server = config.server
        grace = max(5 * server.worker_timeout, _SHORTEST_STARTUP_GRACE)
        settings = Settings(server.max_allocations, server.poll_interval, grace)
        self._allocator.configure(config.queues, settings, now)
        self._router.config = config
        self.refresh_routes()

    def refresh_routes(self) -> None:
        router = self._router
        router.has_seen_hand_worker |= any(traits.route is None for traits in self._registry.kinds)
        if router.config.origin != "allocation":
            router.deadline = None
        elif ends := [w.deadline for w in self._registry.workers.values() if w.deadline]:
            router.deadline = max(ends)
        if router.refresh():
            self._backlog.reroute()

    def tick(self, now: float) -> None:
        self.next_plan = now
        is_due = now - self._usage_saved >= _SAVE_USAGE
        for allocation in self._supply.live.values():
            if allocation.state == RUNNING and allocation.joined:
                group = self._registry.groups.get(allocation)
                allocation.usage.sample(now, used_by_now(allocation, group, now)[0])
                if is_due:
                    self._allocator.changed[allocation] = None
        if is_due:
            self._usage_saved = now

    def plan_if_due(self, now: float, may_buy: bool) -> None:
        """Buys and releases allocations, if it is time. It follows placement in a turn."""
        if self._backlog.has_grown and self._supply.queues:
            self.next_plan = min(max(now, self._last_plan + _GATHER), self.next_plan or math.inf)
        if self.next_plan is None or now < self.next_plan:
            return
        is_placing = any(kind.is_partly_filled for kind in self._registry.kinds.values())
        if is_placing and now - self._last_plan < _LONGEST_PLACING:
            return
        self.next_plan, self._last_plan, self._backlog.has_grown = None, now, False
        if may_buy and now >= self._rests_until:
            self._review_lending(now)
            classes = len(self._backlog.classes)
            if self._planning.is_due(now, classes, lambda: self._basis(now)):
                self._rests_until = now + classes // _CLASSES_PER_SECOND
                self._plan(now)
            else:
                self._keep_plan(now)
        self._allocator.tick(now)

    def release_idle(self, now: float) -> None:
        """For a time in which nothing can start, so that no waiting work needs an allocation."""
        for allocation in list(self._supply.live.values()):
            since = allocation.idle_since if allocation.joined else allocation.last_needed
            if since is not None and now - since > allocation.queue.idle_timeout:
                self._allocator.release(allocation, "nothing could start on a full disk", now)

    def settle(self, now: float) -> None:
        """Act on what the allocator has decided in this turn."""
        allocator = self._allocator
        if not allocator.changed:
            return
        for allocation in allocator.dismissed:
            why = f"its allocation {allocation.order.id} was given up: {allocation.reason}"
            for worker in self._registry.in_allocation(allocation):
                self._registry.stop(worker, why)
        if allocator.dismissed:
            allocator.dismissed.clear()
            self.refresh_routes()
            self.next_plan = self.next_plan or now + _GATHER
        for each in allocator.changed:
            if isinstance(each, Account):
                self._writer.put_account(each)
            else:
                self._writer.put_allocation(each)
            self._announce(each, now)
        allocator.changed.clear()

    def _plan(self, now: float) -> None:
        self._planned = now
        drain(self._registry, self._allocator, now)
        expected = forecast(self._backlog, self._lifecycle, self._supply, now)
        demand = BacklogDemand(self._backlog, self._router, self._supply, expected)
        self._allocator.buy_for(demand, now, self._on_hold())
        if demand.holds_until < math.inf:
            self._planning.hasten(demand.holds_until)
            self.next_plan = max(demand.holds_until, now + _GATHER)

    def _review_lending(self, now: float) -> None:
        for group in self._registry.groups.values():
            allocation = group.allocation
            may_lend = allocation and allocation.queue.nodes[0] < allocation.order.nodes
            if not (allocation and may_lend) or group.own_slots:
                continue
            if allocation.spare_since is None or (group.slots and lending.is_full(group, now)):
                allocation.spare_since = now
            elif lending.is_cheaper_to_move(group, self._supply, now):
                why = "it ran only smaller tasks, which cost less in a smaller allocation"
                self._allocator.release(allocation, why, now)

    def _keep_plan(self, now: float) -> None:
        for allocation in self._supply.live.values():
            if allocation.last_needed >= self._planned:
                allocation.last_needed = now
            if allocation.last_awaited >= self._planned:
                allocation.last_awaited = now

    def _basis(self, now: float) -> object:
        """All that a plan depends on, except for how long tasks have run and waited."""
        supply = self._supply
        return (
            *(self._backlog.revision, supply.queues, supply.settings, self._on_hold()),
            [(w.id, w.is_usable, len(w.slots)) for w in self._registry.workers.values()],
            [
                (a.paused, a.strikes, now < a.retry_at, now < a.probe_at)
                for a in supply.accounts.values()
            ],
            [tuple(self._facts(allocation, now)) for allocation in supply.live.values()],
        )

    def _facts(self, allocation: Allocation, now: float) -> Iterator[object]:
        supply = self._supply
        queue = supply.queues.get(allocation.queue.name, allocation.queue)
        yield from (allocation, allocation.joined, allocation.worked, allocation.released)
        yield from (allocation.started, allocation.hopeless, allocation.held_up_by)
        yield allocation.is_coming(now, supply.settings.startup_grace)
        yield now - allocation.submitted >= queue.hedge_after
        yield now - allocation.last_needed >= max(queue.idle_timeout, _SHORTEST_NEGLECT)
        idle_since = allocation.idle_since
        for patience in queue.idle_timeout, MOMENT:
            yield idle_since is not None and now - idle_since >= patience
        yield queue.budget is not None and (supply.budget_left(queue, now) or 0.0) <= 0

    def _announce(self, each: Allocation | Account, now: float) -> None:
        state = _state_of(each)
        if isinstance(each, Account):
            if state != self._announced.get(each, "active"):
                event = QueueChanged(queue=each.name, state=state, reason=each.paused)
                self._events.notify(now, event, is_wanted=bool(each.paused))
        elif state != self._announced.get(each, None if each.is_live else state):
            self._events.add(
                now,
                AllocationChanged(
                    allocation=each.order.id,
                    state=state,
                    batch_id=each.batch_id,
                    reason=each.reason,
                ),
            )
        if isinstance(each, Account) or each.is_live:
            self._announced[each] = state
        else:
            self._announced.pop(each, None)

    def _on_hold(self) -> set[str]:
        """Queues whose workers are still on their way back to this new server."""
        return {
            allocation.queue.name
            for group in self._registry.groups.values()
            if (allocation := group.allocation) and allocation.is_live
            if any(w.peer is None and not w.is_suspect for w in group.workers.values())
        }


def _state_of(each: Allocation | Account) -> str:
    if isinstance(each, Account):
        return "paused" if each.paused else "active"
    return each.shown_state
