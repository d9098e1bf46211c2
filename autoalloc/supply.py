"""The queues and their allocations, and the limits on buying another."""

import hashlib
import math
import re
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from autoalloc.allocation import Account, Allocation, recipe_of
from autoalloc.backends.base import Order
from autoalloc.queue import BATCH_BACKENDS, Queue

MOST_STRIKES = 3

_WAITS_REMEMBERED = 8
_SHORTEST_HORIZON = 2.0


@dataclass(frozen=True)
class Settings:
    max_allocations: int | None = None
    poll_interval: float = 30.0
    startup_grace: float = 600.0  # the time for `setup`, by when a first worker must have joined


class Supply:
    def __init__(self, owner: str) -> None:
        """`owner` is a random text that makes the names of this server's batch jobs unique."""
        self.queues: Mapping[str, Queue] = {}
        self.settings = Settings()
        self.accounts: dict[str, Account] = {}
        self.live: dict[str, Allocation] = {}  # by token, oldest first
        self.past: deque[Allocation] = deque()  # ended ones whose files are kept
        self._owner = owner

    def account(self, name: str) -> Account:
        if name not in self.accounts:
            self.accounts[name] = Account(name)
        return self.accounts[name]

    def live_in(self, name: str) -> list[Allocation]:
        return [allocation for allocation in self.live.values() if allocation.queue.name == name]

    def queue_has_changed(self, allocation: Allocation) -> bool:
        """True if its queue has been redefined or removed since it was bought."""
        queue = self.queues.get(allocation.queue.name)
        if queue is allocation.queue:
            return False
        return queue is None or recipe_of(queue) != recipe_of(allocation.queue)

    def latest_waits(self, name: str) -> list[float]:
        """How long the queue's latest allocations took to start."""
        known = (each for each in (*self.past, *self.live.values()) if each.queue.name == name)
        times = sorted((a.started, a.submitted) for a in known if a.started and not a.is_test)
        return [started - submitted for started, submitted in times[-_WAITS_REMEMBERED:]]

    def longest_wait(self, queue: Queue, nodes: int, now: float) -> float:
        """How long a new allocation may take to start, going by the latest. Infinite if unknown."""
        if queue.backend not in BATCH_BACKENDS or not (waits := self.latest_waits(queue.name)):
            return math.inf
        alike = (each for each in self.live.values() if each.route == (queue.name, nodes))
        return max([*waits, *((each.first_joined or now) - each.submitted for each in alike)])

    def horizon(self, queue: Queue, nodes: int, now: float) -> float:
        """For how long tasks are left to wait for live workers, rather than bought for.

        Another allocation costs its `idle_timeout`. But where they start quickly, spare ones are
        released early. One is then worth having if it would work for as long as it took to start.
        """
        doubled = max(2 * self.longest_wait(queue, nodes, now), _SHORTEST_HORIZON)
        return min(queue.idle_timeout, doubled)

    def add(
        self, queue: Queue, nodes: int, now: float, shortest: float | None = None
    ) -> Allocation:
        account = self.account(queue.name)
        if account.strikes or not shortest or shortest == queue.walltime:
            shortest = None  # a strike may mean that the workers' start left too little of it
        account.last_number += 1
        readable = re.sub(r"[^A-Za-z0-9]", "-", queue.name)[:24]
        unique = hashlib.sha256(f"{self._owner}{queue.name}".encode()).hexdigest()[:10]
        token = f"pq-{readable}-{account.last_number}-{unique}"
        order = Order(queue, account.last_number, token, nodes, account.excluded, shortest)
        allocation = self.live[token] = Allocation(order, now, last_needed=now, last_awaited=now)
        allocation.is_probe = bool(account.paused)
        return allocation

    def budget_left(
        self, queue: Queue, now: float, without: Collection[Allocation] = ()
    ) -> float | None:
        """The node-hours left, with each live allocation counted to the end of its walltime."""
        if queue.budget is None:
            return None
        committed = sum(
            each.node_hours_paid(now) if each in without else each.node_hours_committed(now)
            for each in self.live_in(queue.name)
        )
        return queue.budget - self.account(queue.name).spent - committed

    def over_budget(
        self, queue: Queue, nodes: int, now: float, without: Collection[Allocation] = ()
    ) -> str | None:
        left = self.budget_left(queue, now, without)
        price = nodes * (queue.walltime or 0.0) / 3600
        if left is None or (left > 0 and price <= left + 1e-9):
            return None
        need = f", and an allocation may take {price:.3g}" if price else ""
        return (
            f"its budget of {queue.budget:g} node-hours has {max(left, 0):.3g} left{need}; "
            "raise `budget` and run `pq alloc load`"
        )

    def why_not_spend(self, queue: Queue, nodes: int, now: float) -> str | None:
        """The part of `obstacle` that is about money: a pause, or a budget that is spent."""
        if paused := self.account(queue.name).paused:
            return f"paused: {paused}"
        return self.over_budget(queue, nodes, now)

    def obstacle(
        self, queue: Queue, nodes: int, now: float, without: Collection[Allocation] = ()
    ) -> str | None:
        """Why the queue may not buy this size now, or once the allocations `without` have ended."""
        account = self.account(queue.name)
        everywhere = [each for each in self.live.values() if each not in without]
        live = [each for each in everywhere if each.queue.name == queue.name]
        if account.paused and (now < account.probe_at or any(each.is_probe for each in live)):
            return f"paused: {account.paused}"
        if reason := self.over_budget(queue, nodes, now, without):
            return reason
        if now < account.retry_at:
            return f"tries again in {account.retry_at - now:.0f}s: {account.trouble}"
        if len(live) >= queue.max_allocations:
            return f"at its max_allocations of {queue.max_allocations}"
        cap = self.settings.max_allocations
        if cap is not None and len(everywhere) >= cap:
            return f"the server is at its max_allocations of {cap}"
        unproven = [each for each in live if not each.worked and not self.queue_has_changed(each)]
        if sum(not each.joined for each in unproven) >= queue.max_pending:
            return f"at its max_pending of {queue.max_pending}"
        strikes = 0 if account.paused else account.strikes
        if strikes and strikes + len(unproven) >= MOST_STRIKES:
            return "its last allocations ran nothing, so it waits to see the next one work"
        if queue.hosts:
            usable = len([host for host in queue.hosts if host not in account.excluded])
            if sum(each.order.nodes for each in live) + nodes > usable:
                return "too few of its hosts are free" + (
                    f"; set aside: {', '.join(account.excluded)}" if account.excluded else ""
                )
        return None
