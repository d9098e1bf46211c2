"""The tasks that cannot run yet, but will need an allocation soon. `buy_ahead` buys for these."""

from itertools import islice

from autoalloc.supply import Supply
from pilot.server.entities.run import Slot
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.queueing.backlog import Backlog
from pilot.server.supply.chains import SAMPLED, Chains, Need


def forecast(backlog: Backlog, lifecycle: Lifecycle, supply: Supply, now: float) -> list[Need]:
    """The earliest first, and only as far as any queue buys ahead."""
    until = now + max((queue.buy_ahead for queue in supply.queues.values()), default=0.0)
    if until == now:
        return []
    needs: list[Need] = []
    chains = Chains(backlog, lifecycle, supply, now)
    for task_class in list(backlog.every_way()):
        if task_class.first is task_class:
            chains.begin_with_waiting(task_class)
        sample = list(islice(task_class.slots, SAMPLED))
        for slot in sample:
            chains.begin_with_running(slot.runs[0].task.job)
            if (need := _successor(slot, now)) and need.when <= until:
                needs.append(need._replace(tasks=len(task_class.slots) / len(sample)))
    return sorted([*needs, *chains.needs(until)], key=lambda need: need.when)


def _successor(slot: Slot, now: float) -> Need | None:
    """What will be left of the slot's work when its allocation has no more time for that."""
    run, worker = slot.runs[0], slot.worker
    job, request, deadline = run.task.job, run.request, worker.deadline
    if deadline is None or run.is_void or job.on_hold:
        return None
    if job.template.value.signal is not None:
        return Need(slot.task_class, 1, max(_last_checkpoint(slot, deadline, now), now))
    if slot.may_be_restarted(now):
        return Need(slot.task_class, 1, max(deadline, now), may_take_all=True)
    line, end = job.task_class, slot.expected_end(now)
    if line and line.own_headroom <= 0 and end and (length := line.expected_length):
        # Its waiting tasks are held by --max-parallel, and so are no demand yet.
        last_start = deadline - max(request.time_needed, length)
        rounds = max((last_start - end) // length + 1, 0)
        if rounds * job.active < line.waiting:
            return Need(line, 1, end + rounds * length)
    return None


def _last_checkpoint(slot: Slot, deadline: float, now: float) -> float:
    run = slot.runs[0]
    request, started = run.request, run.started or now
    latest, attempt = deadline - request.signal_lead, (request.time or 0.0) - request.signal_lead
    if attempt <= 0:
        return latest
    attempts = max((deadline - request.time_needed - started) // attempt, 0) + 1
    return min(started + attempts * attempt, latest)
