"""The figures and warnings of `pq status`."""

from collections.abc import Iterator
from itertools import chain, islice

from pilot.model.units import PARTS, counted, from_parts
from pilot.protocol.views import ServerInfo, ServerSummary, Status
from pilot.server.api.views import held_back
from pilot.server.api.views.jobs import job_view
from pilot.server.api.views.supply import queue_views
from pilot.server.jobs.lifecycle import RECENT_JOBS
from pilot.server.state import State

_MOST_WARNINGS = 50


def status(state: State, server: ServerInfo, now: float) -> Status:
    jobs = chain(state.lookup.unended.values(), reversed(state.lifecycle.recent))
    warnings = chain(_warnings(state, now), state.registry.overlaps())
    return {
        "server": ServerSummary(
            host=server["host"],
            pid=server["pid"],
            version=server["version"],
            port=server["port"],
            started=server["started"],
        ),
        "jobs": state.lifecycle.job_totals(),
        "tasks": state.lifecycle.task_totals(),
        "workers": _capacity(state),
        "queues": queue_views(state, state.supply.live.values(), now),
        "recent": [job_view(state, job, now) for job in islice(jobs, RECENT_JOBS)],
        "warnings": list(islice(warnings, _MOST_WARNINGS)),
    }


def _capacity(state: State) -> dict[str, float]:
    rooms = [worker.free for worker in state.registry.workers.values()]
    cpus, gpus = sum(free.total_cpus for free in rooms), sum(len(free.gpus) for free in rooms)
    return {
        "count": len(rooms),
        "cpus": cpus,
        "cpus_used": cpus - sum(free.cpus for free in rooms),
        "gpus": gpus,
        "gpus_used": from_parts(gpus * PARTS - sum(sum(free.gpus) for free in rooms)),
    }


def _warnings(state: State, now: float) -> Iterator[str]:
    yield from state.faults.warnings(state.lookup.unended, now)
    yield from held_back.warnings(state)
    if state.lookup.unended and not state.registry.workers and state.router.waits_for_workers():
        yield "Jobs wait, and there is no worker. Start one with `pq worker start`."
    for task_class in state.backlog.classes.values():
        if task_class.waiting and state.router.class_stuck(task_class, now):
            job = task_class.first_job
            extent = f" ({task_class.waiting:,} such tasks wait)" if task_class.waiting > 1 else ""
            yield f"No queue or live worker can run job {job}{extent}. See `pq why {job}`."
    for name in state.supply.queues:
        account = state.supply.account(name)
        if account.paused and not account.paused_by_user:
            cause = account.paused.partition("\n")[0].rstrip(".")
            yield (
                f"Queue {name} is paused: {cause}. It tries again now and then while work waits, "
                f"or at once after `pq alloc resume {name}`."
            )
    for allocation in state.supply.live.values():
        if allocation.hopeless and allocation.released is None:
            yield (
                f"{allocation.order.id} may never start: {allocation.reason}. "
                "Change its queue, then `pq alloc load`."
            )
    for site, trouble in state.allocator.site_trouble.items():
        yield (
            f"The last {site.backend} listing failed, so allocations may be out of date: {trouble}"
        )
    if outdated := sum(worker.is_outdated for worker in state.registry.workers.values()):
        yield (
            f"{counted(outdated, 'worker')} of an older release can take only the work that "
            "release knows. See `pq worker list`."
        )
    for worker in state.registry.workers.values():
        if worker.set_aside:
            yield f"Worker {worker.id} on {worker.profile.host} is set aside: {worker.set_aside}."
