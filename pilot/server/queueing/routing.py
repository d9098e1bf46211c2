"""Where a request belongs: its own queues, the workers that may take it, or why there are none."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from autoalloc.allocation import Route
from autoalloc.queue import BATCH_BACKENDS, Queue
from autoalloc.supply import Supply
from pilot.model.config import Config
from pilot.model.errors import did_you_mean
from pilot.model.matching import Offer, Request, has_time, mismatches
from pilot.model.units import counted, format_duration, from_parts, to_parts
from pilot.protocol import features
from pilot.server.entities.task_class import Standing, TaskClass
from pilot.server.entities.worker import NEARLY_ALL, Group, Kind, Traits, Worker


class Router:
    """It needs a `refresh` after any change to queues, learned sizes or test allocations."""

    def __init__(self, supply: Supply, kinds: dict[Traits, Kind]) -> None:
        self.config = Config()
        self.offers: dict[str, Offer] = {}
        self.counters: dict[str, int] = {}  # their totals, in parts
        self.has_seen_hand_worker = False
        self.deadline: float | None = None  # if `local` runs in the user's batch job, its end
        self._supply = supply
        self._kinds = kinds
        self._pinned_only: set[str] = set()
        self._tests: dict[str, Route] = {}
        self._basis: object = None
        self._verdicts: dict[Request, str | None] = {}

    @property
    def has_workers(self) -> bool:
        return bool(self._kinds)

    def refresh(self) -> bool:
        """Recomputes the queues' offers. Returns whether any route may have changed."""
        queues = self.config.queues
        self.forget_verdicts()
        self.offers = {name: self.offer_of(queue) for name, queue in queues.items()}
        self.counters = {name: to_parts(n) for name, n in self.config.server.resources.items()}
        beside_batch = any(queue.backend in BATCH_BACKENDS for queue in queues.values())
        superseded = self.config.origin == "machine" and self.has_seen_hand_worker
        reserved = beside_batch or superseded or self.config.origin == "login"
        self._pinned_only = {n for n, q in queues.items() if reserved and q.backend == "local"}
        self._pinned_only |= {name for name, queue in queues.items() if queue.pinned_only}
        self._tests = {a.order.id: a.route for a in self._supply.live.values() if a.is_test}
        before, self._basis = self._basis, (self.config, self.offers, reserved, self._tests)
        return before != self._basis

    def offer_of(self, queue: Queue) -> Offer:
        learned = self._supply.account(queue.name)
        resources = tuple(sorted((name, to_parts(n)) for name, n in queue.resources.items()))
        return Offer(
            cpus=queue.cpus or learned.cpus,
            gpus=queue.gpus,
            mem=queue.mem or learned.mem,
            resources=resources,
            tags=queue.tags,
            nodes=queue.nodes[-1],
            time=queue.task_time,
        )

    def with_counters(self, request: Request) -> Request:
        """The request, with the resources that the server counts apart from those of nodes."""
        if not request.resources or self.counters.keys().isdisjoint(dict(request.resources)):
            return request
        return request._replace(
            resources=tuple(each for each in request.resources if each[0] not in self.counters),
            counters=tuple(each for each in request.resources if each[0] in self.counters),
        )

    def routes(self, request: Request) -> list[Route]:
        """The request's own queues with the size to buy, in order of preference."""
        queues, request = self.config.queues, self.with_counters(request)
        names = request.allocs or [name for name in queues if name not in self._pinned_only]
        fitting = [
            (queues[name], size)
            for name in dict.fromkeys(names)
            if name in queues
            and not mismatches(request, self.offers[name])
            and (size := queues[name].size_for(request.nodes))
        ]
        if not request.allocs:
            if not request.gpus:
                fitting = [each for each in fitting if not each[0].gpus] or fitting
            fewest = min((size for _, size in fitting), default=0)
            fitting = [each for each in fitting if each[1] == fewest]
        tests = [self._tests[name] for name in request.allocs if name in self._tests]
        return [(queue.name, size) for queue, size in fitting] + tests

    def with_min_time(self, request: Request, learned: float) -> Request:
        """The request with a learned `min_time`, capped so that it still fits its own queues."""
        queues = self.config.queues
        times = [queues[name].task_time for name, _ in self.routes(request) if name in queues]
        if None not in times:
            learned = min(learned, NEARLY_ALL * max(filter(None, times), default=0) // 10 * 10)
        return request._replace(min_time=learned) if learned > request.time_needed else request

    def standing(
        self, request: Request, routes: Sequence[Route], traits: Traits
    ) -> Standing | None:
        if mismatches(request, traits.offer):
            return None
        pinned_here = any(name in request.allocs for name in traits.names)
        if traits.route is None:
            if pinned_here or not (request.allocs or traits.names):
                return Standing.OWN
            return Standing.GUEST if traits.backfill and not request.allocs else None
        name = traits.route[0]
        is_own_queue = pinned_here or any(route[0] == name for route in routes)
        if is_own_queue:
            is_own_size = request.nodes > traits.next_smaller_size or traits.route in routes
            return Standing.OWN if is_own_size else Standing.SMALLER
        queue = self.config.queues.get(name)
        lends = queue is not None and queue.backfill
        may_borrow = not (request.allocs or name in self._pinned_only)
        return Standing.GUEST if lends and may_borrow else None

    def why_not(self, request: Request, name: str) -> str | None:
        """Why this is not one of the request's own queues; None if it is."""
        if request.allocs and name not in request.allocs:
            return "not named by --alloc"
        if found := mismatches(request, self.offers[name]):
            return "; ".join(found)
        if not request.allocs and name in self._pinned_only:
            return f"takes only tasks pinned with --alloc {name}"
        routes = self.routes(request)
        if any(route[0] == name for route in routes):
            return None
        if self.config.queues[name].gpus and not self.config.queues[routes[0][0]].gpus:
            return "fits, but is kept for tasks that need GPUs"
        return f"fits, but is kept for wider tasks; {routes[0][0]} has smaller allocations"

    def useless_pins(self, request: Request) -> list[str]:
        """A note for each queue in `--alloc` that can never run the request, if another can."""
        if len(request.allocs) < 2 or not self.routes(request):
            return []
        request = self.with_counters(request)
        named = (name for name in dict.fromkeys(request.allocs) if name in self.offers)
        return [
            f"Queue {name} can never run this: it {'; '.join(found)}."
            for name in named
            if (found := mismatches(request, self.offers[name]))
        ]

    def beyond(self, request: Request, name: str | None) -> float | None:
        """A `min_time` that leaves the request only those of its queues that outlast this one."""
        queues = self.config.queues
        outlasted = queues[name].task_time if name in queues else None
        times = [queues[own].task_time for own, _ in self.routes(request) if own in queues]
        if outlasted is None or all(time is not None and time <= outlasted for time in times):
            return None
        return outlasted + 1

    def waits_for_workers(self) -> bool:
        """True if the user relies on hand-started workers, so that tasks should wait for one."""
        config = self.config
        return not config.queues or (config.origin == "machine" and self.has_seen_hand_worker)

    def class_stuck(self, task_class: TaskClass, now: float) -> str | None:
        """Why nothing known can run the class, outdated workers included; None if something can."""
        verdicts = (self.way_stuck(way, now) for way in task_class.first.others)
        verdict = self.way_stuck(task_class.first, now)
        return verdict if verdict and all(verdicts) else None

    def way_stuck(self, task_class: TaskClass, now: float) -> str | None:
        """`class_stuck`, apart from the other ways of the same tasks."""
        request = task_class.request
        if request.counters and (verdict := self._over_a_counter(request)):
            return verdict
        if not task_class.routes:
            verdict = self.stuck(request, now) if self.config.queues else None
            return verdict or _only_outdated(task_class)
        if self.deadline is None or has_time(request, self.deadline - now):
            return None
        return self.stuck(request, now)

    def could_run(self, task_class: TaskClass, now: float) -> bool:
        """Whether there are workers for the class, or a queue that may yet buy them."""
        if self.way_stuck(task_class, now):
            return False
        supply = self._supply
        for name, size in task_class.routes:
            queue = supply.queues.get(name)
            if queue and not (supply.account(name).paused or supply.over_budget(queue, size, now)):
                return True
        own = [kind for kind, each in task_class.standing.items() if each is Standing.OWN]
        workers = _with_time(own, task_class.request, now)
        able = (w for w in workers if w.is_usable and task_class.needs <= w.features)
        return _has_group_of(task_class.request.nodes, able)

    def all_stuck(self, requests: Sequence[Request], now: float) -> str | None:
        verdicts = [self.stuck(request, now) for request in requests]
        return verdicts[0] if all(verdicts) else None

    def stuck(self, request: Request, now: float) -> str | None:
        """`unrunnable`, remembered until `forget_verdicts`: listings ask it of every job."""
        if request not in self._verdicts:
            self._verdicts[request] = self.unrunnable(request, now)
        return self._verdicts[request]

    def forget_verdicts(self) -> None:
        self._verdicts.clear()

    def unrunnable(self, request: Request, now: float) -> str | None:
        """Why no queue and no live worker could ever run the request, if that is so."""
        request = self.with_counters(request)
        if verdict := self._over_a_counter(request):
            return verdict
        routes = self.routes(request)
        if routes and self.deadline is not None and not has_time(request, self.deadline - now):
            left = format_duration(max(self.deadline - now, 0))
            return (
                f"your batch job has {left} left, and the task needs "
                f"{format_duration(request.time_needed)}."
            )
        if routes or not self.config.queues:
            return None
        hand = [kind for kind in self._kinds.values() if kind.traits.route is None]
        # A worker in its last moments takes nothing, so it counts as gone.
        hand = [kind for kind in hand if any(_with_time([kind], Request(), now))]
        able = [kind for kind in self._kinds.values() if self.standing(request, (), kind.traits)]
        # Without a queue file workers are started one by one, so a group may yet grow.
        nodes = request.nodes if self.config.origin == "file" else 1
        if _has_group_of(nodes, _with_time(able, request, now)):
            return None
        if self.waits_for_workers() and not hand and not request.allocs:
            return None
        if self.config.origin == "login" and not hand and not request.allocs:
            return (
                "this is a login node, and there is no queue file. Write one with `pq init`, "
                "start workers by hand, or run right here with `--alloc local`."
            )
        reasons = (f"  {name}: {reason}" for name, reason in self._reasons(request, hand, now))
        return "\n".join(["no queue or live worker can run it.", *reasons])

    def unknown_name(self, request: Request) -> str | None:
        """A complaint about an `--alloc` name that is probably a slip."""
        if not request.allocs or not self.config.queues:
            return None
        known = [*self.config.queues, *self._tests]
        known += [name for traits in self._kinds for name in traits.names]
        for name in request.allocs:
            if name not in known:
                return (
                    f"there is no queue '{name}', and no worker of that name."
                    f"{did_you_mean(name, known)} The queues are: {', '.join(self.config.queues)}."
                )
        return None

    def _over_a_counter(self, request: Request) -> str | None:
        for name, amount in request.counters:
            if amount > (total := self.counters.get(name, 0)):
                return (
                    f"it needs {name}={from_parts(amount)}, and `server: resources` has only "
                    f"{from_parts(total)}."
                )
        return None

    def _reasons(self, request: Request, hand: list[Kind], now: float) -> list[tuple[str, str]]:
        queues = self.config.queues
        known = {*queues, *(name for kind in hand for name in kind.traits.names)}
        found = [(name, "no such queue (any more)") for name in request.allocs if name not in known]
        found += [(name, self.why_not(request, name) or "") for name in queues]
        return found + [(first_label(k), self.why_not_kind(request, k, now)) for k in hand[:8]]

    def why_not_kind(self, request: Request, kind: Kind, now: float) -> str:
        """Why these hand-started workers cannot run the request."""
        deadlines = [worker.deadline for worker in kind.workers.values()]
        time = None if None in deadlines else max(d or 0.0 for d in deadlines) - now
        if found := mismatches(request, kind.traits.offer._replace(nodes=request.nodes, time=time)):
            return "; ".join(found)
        if self.standing(request, (), kind.traits):
            sizes = Counter(worker.group for worker in _with_time([kind], request, now))
            if not sizes:
                return "has too little walltime left"
            able = counted(max(sizes.values()), "such worker")
            return f"in a group with {able} ({request.nodes} needed)"
        if request.allocs:
            return f"not started with --alloc {request.allocs[0]}"
        return f"takes only tasks pinned to {', '.join(kind.traits.names)}"


def _with_time(kinds: Sequence[Kind], request: Request, now: float) -> Iterator[Worker]:
    return (w for kind in kinds for w in kind.workers.values() if w.has_time(request, now))


def _has_group_of(size: int, workers: Iterable[Worker]) -> bool:
    sizes: Counter[Group] = Counter()
    for worker in workers:
        sizes[worker.group] += 1
        if sizes[worker.group] >= size:
            return True
    return False


def _only_outdated(task_class: TaskClass) -> str | None:
    """A complaint, if workers fit the class but all of them are too old for it."""
    missing: set[str] = set()
    for kind in task_class.standing:
        for worker in kind.workers.values():
            if task_class.needs <= worker.features:
                return None
            missing |= task_class.needs - worker.features
    if not missing:
        return None
    return (
        f"the workers that fit it are outdated, and cannot take {features.listed(missing)}. "
        "Start a new one with `pq worker start`."
    )


def first_label(kind: Kind) -> str:
    label = next(iter(kind.workers.values())).label
    others = len(kind.workers) - 1
    return f"{label} and {counted(others, 'other')} like it" if others else label
