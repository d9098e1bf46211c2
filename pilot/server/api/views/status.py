"""The figures and warnings of `pq status`."""

from collections.abc import Iterator
from itertools import chain, islice

from pilot.model.units import PARTS, from_parts
from pilot.protocol.calls import ServerInfo, Status
from pilot.server.api.views.jobs import job_view
from pilot.server.api.views.supply import queue_views
from pilot.server.jobs.lifecycle import RECENT_JOBS
from pilot.server.state import State

_MOST_WARNINGS = 50


def status(state: State, server: ServerInfo, trouble: str | None, now: float) -> Status:
    jobs = chain(state.catalog.unended.values(), reversed(state.ledger.recent))
    warnings = chain(filter(None, [trouble]), _warnings(state, now), state.fleet.overlaps())
    return {
        "server": server,
        "jobs": state.ledger.job_totals(),
        "tasks": state.ledger.task_totals(),
        "workers": _capacity(state),
        "queues": queue_views(state, state.supply.live.values(), now),
        "recent": [job_view(state, job, now) for job in islice(jobs, RECENT_JOBS)],
        "warnings": list(islice(warnings, _MOST_WARNINGS)),
    }


def _capacity(state: State) -> dict[str, float]:
    rooms = [worker.room for worker in state.fleet.workers.values()]
    cpus, gpus = sum(room.total_cpus for room in rooms), sum(len(room.gpus) for room in rooms)
    return {
        "count": len(rooms),
        "cpus": cpus,
        "cpus_used": cpus - sum(room.cpus for room in rooms),
        "gpus": gpus,
        "gpus_used": from_parts(gpus * PARTS - sum(sum(room.gpus) for room in rooms)),
    }


def _warnings(state: State, now: float) -> Iterator[str]:
    if state.catalog.unended and not state.fleet.workers and state.router.waits_for_workers():
        yield "Jobs wait, and there is no worker. Start one with `pq worker start`."
    for task_class in state.backlog.classes.values():
        if task_class.waiting and state.router.stuck_on(task_class.routes, task_class.request, now):
            job = task_class.first_job
            extent = f" ({task_class.waiting:,} such tasks wait)" if task_class.waiting > 1 else ""
            yield f"No queue or live worker can run job {job}{extent}. See `pq why {job}`."
    for name in state.supply.queues:
        account = state.supply.account(name)
        if account.paused and not account.paused_by_user:
            cause = account.paused.partition("\n")[0].rstrip(".")
            yield f"Queue {name} is paused: {cause}. Fix that, then run `pq alloc resume {name}`."
    for allocation in state.supply.live.values():
        if allocation.hopeless and allocation.released is None:
            yield (
                f"{allocation.order.id} may never start: {allocation.reason}. "
                "Change its queue, then `pq alloc load`."
            )
    for (backend, _), trouble in state.allocator.site_trouble.items():
        yield f"The last {backend} listing failed, so allocations may be out of date: {trouble}"
    for worker in state.fleet.workers.values():
        if worker.set_aside:
            yield f"Worker {worker.id} on {worker.profile.host} is set aside: {worker.set_aside}."
