"""Workers, queues and allocations."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from autoalloc.allocation import Allocation
from pilot.model.matching import Pool, Request
from pilot.model.units import PARTS, from_parts
from pilot.protocol.messages import Present, Profile
from pilot.protocol.views import AllocationView, PoolView, QueueView, Recipe, WorkerView
from pilot.server.api.views.outcomes import use_view
from pilot.server.entities.worker import Worker
from pilot.server.state import State
from pilot.server.store.records import WorkerRecord

_TRY_TAKES = 10.0  # seconds for which a refusal stays in view once the next try is due
_SHOWN_ENDED = 5  # allocations per queue


def worker_views(state: State, everything: bool, now: float) -> list[WorkerView]:
    views = [_live_worker(worker, now) for worker in state.registry.workers.values()]
    if everything:
        views += [_worker(*gone) for gone in state.reader.workers(live=False)]
    return sorted(views, key=lambda view: view["id"])


def _worker(worker_id: int, record: WorkerRecord) -> WorkerView:
    profile = record.profile
    return {
        "id": worker_id,
        "host": profile.host,
        "pid": profile.pid,
        "state": record.state or "",
        "reason": record.reason,
        "allocs": [record.allocation.rpartition(".")[0]] if record.allocation else profile.allocs,
        "allocation": record.allocation,
        "batch_id": profile.batch_id,
        "group": profile.group,
        "cpus": profile.cpus,
        "gpus": len(profile.gpus),
        "gpu_ids": profile.gpus,
        "mem": profile.mem,
        "tags": profile.tags,
        "resources": {name: from_parts(parts) for name, parts in profile.resources},
        "tasks": 0,
        "cpus_used": 0,
        "gpus_used": 0,
        "time_left": None,
        "version": profile.version,
        "outdated": False,
        "pools": {pool.name: _pool(pool, profile) for pool in profile.pools},
        "use": None,
    }


def _pool(pool: Pool, profile: Profile) -> PoolView:
    return {
        "cpus": sum(profile.zones[zone] for zone in pool.zones),
        "cpu_ids": pool.cpu_ids or None,
        "gpus": len(pool.gpus),
        "gpu_ids": [profile.gpus[place] for place in pool.gpus],
        "tasks": 0,
        "cpus_used": 0,
        "gpus_used": 0,
    }


def _live_worker(worker: Worker, now: float) -> WorkerView:
    reason = worker.stop_reason or worker.leaving or worker.set_aside
    if worker.is_outdated and not reason:
        by_hand = None if worker.group.allocation else "start it anew to upgrade it"
        notes = (f"outdated (pq {worker.profile.version})", worker.draining or by_hand)
        reason = "; ".join(filter(None, notes))
    view = _worker(worker.id, worker.record(worker.state, reason))
    if allocation := worker.group.allocation:
        view["batch_id"] = view["batch_id"] or allocation.batch_id
    view["outdated"] = worker.is_outdated
    view["tasks"] = len(worker.slots)
    view["cpus_used"] = worker.profile.cpus - worker.free.cpus
    view["gpus_used"] = from_parts(len(worker.free.gpus) * PARTS - sum(worker.free.gpus))
    view["time_left"] = None if worker.deadline is None else max(worker.deadline - now, 0.0)
    view["use"] = use_view(_present_use(worker))
    for pool in worker.profile.pools:
        shown, free = view["pools"][pool.name], worker.free.within(pool)
        shown["tasks"] = sum(slot.share.pool == pool.name for slot in worker.slots.values())
        shown["cpus_used"] = free.total_cpus - free.cpus
        shown["gpus_used"] = from_parts(len(free.gpus) * PARTS - sum(free.gpus))
    return view


def _present_use(worker: Worker) -> Present:
    use = worker.samples.of_worker() if worker.samples else Present()
    if not worker.slots:
        use = use._replace(cpus=0.0, mem=0)
    if worker.profile.gpus and not any(slot.gpus for slot in worker.slots.values()):
        use = use._replace(gpu=0.0, gpu_mem=0)
    return use


def allocation_view(allocation: Allocation) -> AllocationView:
    return {
        "id": allocation.order.id,
        "batch_id": allocation.batch_id,
        "nodes": allocation.order.nodes,
        "state": allocation.shown_state,
        "reason": allocation.reason,
        "hopeless": allocation.hopeless and allocation.is_live,
        "workers": allocation.workers,
        "submitted": allocation.submitted,
        "estimated_start": allocation.estimated_start if allocation.is_live else None,
        "started": allocation.started,
        "ended": allocation.ended,
    }


def every_allocation(state: State) -> list[Allocation]:
    """All allocations, ended or live. Those in memory win, as the store may be a turn behind."""
    found = {each.order.token: each for each in state.reader.allocations(live=False)}
    found |= {each.order.token: each for each in state.supply.past}
    return list((found | state.supply.live).values())


def recent_allocations(state: State) -> list[Allocation]:
    ended = _by_queue(state.supply.past).values()
    return [*(each for some in ended for each in some[-_SHOWN_ENDED:]), *state.supply.live.values()]


def queue_views(state: State, allocations: Iterable[Allocation], now: float) -> list[QueueView]:
    queues, by_queue = state.supply.queues, _by_queue(allocations)
    views: list[QueueView] = []
    for name in dict.fromkeys([*queues, *(each.queue.name for each in state.supply.live.values())]):
        queue, account = queues.get(name), state.supply.account(name)
        reason = None
        if queue:
            reason = (
                account.paused
                or state.supply.over_budget(queue, queue.nodes[0], now)
                or (account.trouble if now < account.retry_at + _TRY_TAKES else None)
                or state.allocator.site_trouble.get(queue.site)
            )
        views.append(
            {
                "name": name,
                "state": "removed" if not queue else "paused" if account.paused else "active",
                "reason": reason,
                "backend": (queue or by_queue[name][-1].queue).backend,
                "allocations": [allocation_view(each) for each in by_queue[name]],
            }
        )
    return views


def recipes(state: State) -> list[Recipe]:
    return [
        {
            "name": name,
            "partition": queue.partition,
            "constraint": queue.constraint,
            "gpu_type": queue.gpu_type,
            "sizes": queue.nodes,
            "offer": state.router.offers[name],
            "backend": queue.backend,
            "is_remote": queue.submit_host is not None,
            "exclusive": queue.exclusive,
            "hyperthreads": queue.hyperthreads,
            "pinned_only": queue.pinned_only,
            "walltime": queue.walltime,
            "extra_args": queue.extra_args,
        }
        for name, queue in state.supply.queues.items()
    ]


def default_queue(state: State, request: Request) -> str | None:
    """Where such a task would buy. Without such a queue, any name that `--alloc` can take."""
    routes = (name for name, _ in state.router.routes(request))
    by_hand = (name for each in state.registry.workers.values() for name in each.profile.allocs)
    return next(chain(routes, state.supply.queues, by_hand), None)


def _by_queue(allocations: Iterable[Allocation]) -> dict[str, list[Allocation]]:
    found = defaultdict(list)
    for allocation in sorted(allocations, key=lambda each: each.order.number):
        found[allocation.queue.name].append(allocation)
    return found
