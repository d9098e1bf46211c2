"""The nodes that were held: allocations that pq bought, and workers that were started by hand."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autoalloc.allocation import Allocation
from pilot.protocol.report import QUEUE, WORKERS
from pilot.protocol.views import AllocationUse, QueueUse, total_hours
from pilot.server.api.report.window import HOUR, Window
from pilot.server.api.views.supply import allocation_view
from pilot.server.jobs.attempts import Source
from pilot.server.jobs.slices import Steps
from pilot.server.state import State
from pilot.server.store.records import WorkerRecord
from pilot.server.supply import usage

_PAGE = 100


class Home(NamedTuple):
    """A queue, or the hand-started workers that have one of some `--alloc` names."""

    kind: str
    name: str | None


class Stay(NamedTuple):
    """A node, for as long as it was held."""

    host: str
    cpus: int
    gpus: int
    start: float
    end: float | None  # None if an older release did not store it


@dataclass
class Bought:
    """An allocation. The amounts in `use` are those within the window."""

    use: AllocationUse
    number: int
    waited_until: float
    life: tuple[float, float] | None  # None unless it started
    began_earlier: bool  # than the window
    cpus: int | None  # of a node, for as long as no worker has told
    stays: list[Stay] = field(default_factory=list)  # each from when its worker joined


class Holdings:
    def __init__(self, state: State, window: Window) -> None:
        self.bought: dict[str, list[Bought]] = {name: [] for name in state.supply.queues}
        self.by_hand: dict[Home, list[Stay]] = defaultdict(list)
        self.node_mem: dict[str, int] = {}  # by host; the most that a worker has offered
        self._state, self._window = state, window
        self._by_token: dict[str, Bought] = {}
        self._homes: dict[str | None, Home] = {}  # of hand-started workers, by name

    def read_allocations(self, with_timelines: bool) -> Steps[None]:
        supply, after = self._state.supply, ""
        while rows := self._state.reader.allocations_after(after, _PAGE // 4):
            for stored in rows:  # one in memory may be ahead of the store
                self._add(supply.live.get(stored.order.token, stored), with_timelines)
            after = rows[-1].order.token
            yield sum(4 + len(each.usage.samples) // 10 for each in rows)
        for allocations in self.bought.values():
            allocations.sort(key=lambda each: each.number)

    def read_workers(self) -> Steps[None]:
        by_names: dict[frozenset[str | None], list[Stay]] = defaultdict(list)
        after = 0
        while rows := self._state.reader.workers_after(after, _PAGE):
            for _, record in rows:
                profile, stay = record.profile, self._stay(record)
                self.node_mem[profile.host] = max(self.node_mem.get(profile.host, 0), profile.mem)
                if bought := self._by_token.get(profile.allocation or ""):
                    bought.stays.append(stay)
                elif not profile.allocation and (stay.end or self._window.now) > self._window.since:
                    takes_unnamed = not profile.allocs or (profile.pools and profile.backfill)
                    names = frozenset([*profile.allocs, *([None] if takes_unnamed else [])])
                    by_names[names].append(stay)
            after = rows[-1][0]
            yield len(rows)
        self._homes = dict(_homes_of(list(by_names)))
        for names, stays in by_names.items():
            self.by_hand[self._homes[next(iter(names))]] += stays

    def home(self, source: Source) -> Home:
        name, is_by_hand = source
        return (self._homes.get(name) or Home(WORKERS, name)) if is_by_hand else Home(QUEUE, name)

    def settle_gpu_use(self, queue: str, by_attempts: float) -> None:
        """Allocations keep no history of GPUs, so those that the window cuts share what is left."""
        cut = [each.use for each in self.bought[queue] if each.began_earlier]
        whole = (each.use for each in self.bought[queue] if not each.began_earlier)
        left = max(by_attempts - sum(use["gpu_hours"]["used"] for use in whole) * HOUR, 0.0)
        weights = [use["node_hours"]["used"] if use["gpu_hours"]["used"] else 0.0 for use in cut]
        total = sum(weights)
        for use, weight in zip(cut, weights, strict=True):
            share = weight / total if total else 0.0
            use["gpu_hours"] = usage.hours(use["gpu_hours"]["paid"] * HOUR, left * share)

    def queue_uses(self) -> list[QueueUse]:
        queues, uses = self._state.supply.queues, list[QueueUse]()
        for name, allocations in self.bought.items():
            started = [each.use for each in allocations if each.life]
            if started or name in queues:
                uses.append(
                    {
                        "name": name,
                        "node_hours": total_hours(each["node_hours"] for each in started),
                        "gpu_hours": total_hours(each["gpu_hours"] for each in started),
                        "budget": queues[name].budget if name in queues else None,
                        "allocations": started,
                    }
                )
        return uses

    def _add(self, allocation: Allocation, with_timeline: bool) -> None:
        since, now = self._window
        if (allocation.ended or now) < since:
            return
        life, share, nodes, gpus, timeline = None, 0.0, 0.0, 0.0, []
        if allocation.started is not None:
            life = usage.lifetime(allocation, now)
            group = self._state.registry.groups.get(allocation)
            nodes, gpus = usage.used_by_now(allocation, group, allocation.ended or now)
            timeline = usage.timeline(allocation, nodes, since, now) if with_timeline else []
            share = 1.0
            if life[0] < since:
                share = self._window.overlap(*life) / ((life[1] - life[0]) or 1.0)
                nodes = usage.used_since(allocation, nodes, since, now)
        paid = allocation.seconds_paid(now) * allocation.order.nodes * share
        account = self._state.supply.accounts.get(allocation.queue.name)
        bought = self._by_token[allocation.order.token] = Bought(
            use={
                **allocation_view(allocation),
                "node_hours": usage.hours(paid, nodes),
                "gpu_hours": usage.hours(paid * allocation.queue.gpus, gpus),
                "timeline": timeline,
            },
            number=allocation.order.number,
            waited_until=allocation.started or allocation.ended or now,
            life=life,
            began_earlier=life is not None and life[0] < since,
            cpus=allocation.queue.cpus or (account.cpus if account else None),
        )
        self.bought.setdefault(allocation.queue.name, []).append(bought)

    def _stay(self, record: WorkerRecord) -> Stay:
        profile, end = record.profile, self._window.now if record.state is None else record.left
        return Stay(profile.host, profile.cpus, len(profile.gpus), record.joined, end)


def _homes_of(workers: list[frozenset[str | None]]) -> Iterator[tuple[str | None, Home]]:
    """Names that share a worker share a home, since its idle time belongs to none of them alone."""
    joined: dict[str | None, frozenset[str | None]] = {}
    for names in workers:
        merged = names.union(*(joined.get(name, ()) for name in names))
        joined |= dict.fromkeys(merged, merged)
    for name, names in joined.items():
        yield name, Home(WORKERS, ",".join(sorted(filter(None, names))) or None)
