"""What users do to queues, allocations and workers."""

from collections.abc import Sequence
from dataclasses import replace

from autoalloc.allocation import Allocation
from autoalloc.allocator import shortened
from autoalloc.backends.base import Order
from autoalloc.queue import Queue
from pilot.model.errors import Refused, did_you_mean
from pilot.protocol.views import TestedAllocation, TestedNode
from pilot.server.api.views.supply import every_allocation
from pilot.server.state import State


def queue_named(state: State, name: str) -> Queue:
    queues = state.supply.queues
    if name not in queues:
        raise Refused(
            f"There is no queue '{name}'.{did_you_mean(name, queues)} See `pq alloc list`."
        )
    return queues[name]


def resume_queue(state: State, name: str) -> None:
    state.allocator.resume(queue_named(state, name).name)
    state.backlog.has_grown = True
    for allocation in state.supply.live_in(name):
        for worker in state.registry.in_allocation(allocation):
            if worker.set_aside:
                state.registry.take_back(worker)


def order_to_check(state: State, name: str) -> Order:
    """Like the next one that the queue would place."""
    queue, account = queue_named(state, name), state.supply.account(name)
    return Order(queue, account.last_number + 1, "pq-check", queue.nodes[0], account.excluded)


def test_queue(
    state: State, name: str, nodes: int | None, repeat_after: int | None, now: float
) -> Allocation:
    """Buys a test allocation, even for a paused queue: that shows whether it has been mended."""
    queue = queue_named(state, name)
    nodes = queue.nodes[0] if nodes is None else nodes
    if repeat_after is not None:
        for each in reversed(allocations_named(state, name)):
            if each.is_test and each.order.number > repeat_after:
                return each
    if nodes not in queue.nodes:
        raise Refused(f"Queue {name} cannot be tested: {nodes} is not among its `nodes`.")
    if spent := state.supply.over_budget(shortened(queue), nodes, now):
        raise Refused(f"Queue {name} cannot be tested: {spent}.")
    allocation = state.allocator.buy_test(replace(queue, nodes=(nodes,)), now)
    state.buyer.refresh_routes()
    return allocation


def tested_allocation(state: State, target: str) -> TestedAllocation:
    found = allocations_named(state, target)
    if not found:
        raise Refused(f"Queue {target} has bought no allocation yet. See `pq alloc list`.")
    queue = found[-1].queue
    nodes: list[TestedNode] = [
        {
            "worker": worker.id,
            "host": worker.profile.host,
            "cpus": worker.profile.cpus,
            "gpus": len(worker.profile.gpus),
            "mem": worker.profile.mem,
            "pins": bool(worker.profile.cpu_ids),
        }
        for worker in state.registry.in_allocation(found[-1])
    ]
    return {"backend": queue.backend, "gpus": queue.gpus, "scratch": queue.scratch, "nodes": nodes}


def cancel_allocations(state: State, target: str, now: float) -> list[str]:
    live = [each for each in allocations_named(state, target) if each.is_live]
    for allocation in live:
        why = "its test is over" if allocation.is_test else "canceled by `pq alloc cancel`"
        state.allocator.release(allocation, why, now)
    state.buyer.next_plan = now
    return [allocation.order.id for allocation in live]


def allocations_named(state: State, target: str) -> list[Allocation]:
    """The allocations of queue `NAME`, oldest first, or the single one named `NAME.N`."""
    supply = state.supply
    known = sorted((*supply.past, *supply.live.values()), key=lambda each: each.order.number)
    of_queue = [each for each in known if each.queue.name == target]
    name, _, number = target.rpartition(".")
    if of_queue or target in supply.queues:
        return of_queue
    if not number.isdecimal() or name not in supply.accounts:
        queue_named(state, name if name and number.isdecimal() else target)
    found = [each for each in known if each.order.id == target]
    found = found or [each for each in every_allocation(state) if each.order.id == target]
    if not found:
        raise Refused(f"There is no allocation {target}. See `pq alloc list --all`.")
    return found


def stop_workers(state: State, ids: Sequence[int] | None) -> int:
    workers = state.registry.workers
    chosen = list(workers if ids is None else dict.fromkeys(ids))
    for worker_id in chosen:
        if worker_id not in workers:
            raise Refused(f"There is no live worker {worker_id}. See `pq worker list`.")
    for worker_id in chosen:
        state.registry.stop(workers[worker_id], "told to by `pq worker stop`")
    return len(chosen)
