"""The figures, jobs and warnings of `pq status`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

from pilot.model.job import FAILED
from pilot.model.units import PARTS, counted, format_duration, from_parts
from pilot.protocol.views import JobView, ServerInfo, ServerSummary, Status
from pilot.server.api.views import held_back
from pilot.server.api.views.jobs import job_view
from pilot.server.api.views.supply import queue_views
from pilot.server.entities.job import Job
from pilot.server.entities.task_class import TaskClass
from pilot.server.jobs.lifecycle import RECENT_JOBS
from pilot.server.state import State

_MOST_WARNINGS = 50
_MOST_STUCK, _MOST_FAILING, _MOST_FAILED = 8, 8, 18  # so that no sort of job hides the others
_MOST_EXAMINED = 20_000  # of the unended jobs, beside those that run
_LATE_NOTICE = 10.0

_StuckClasses = Mapping[TaskClass, str | None]


def status(state: State, server: ServerInfo, now: float) -> Status:
    stuck = dict(islice(_stuck_classes(state, now), _MOST_WARNINGS))
    warnings = chain(_notify_warnings(state, now), _warnings(state, stuck, now))
    return {
        "server": ServerSummary(
            host=server["host"],
            pid=server["pid"],
            version=server["version"],
            port=server["port"],
            started=server["started"],
        ),
        "jobs": state.lifecycle.totals.jobs(),
        "tasks": state.lifecycle.totals.tasks(),
        "workers": _capacity(state),
        "queues": queue_views(state, state.supply.live.values(), now),
        "recent": [_view(state, job, stuck, now) for job in _jobs_to_show(state, stuck)],
        "warnings": list(islice(chain(warnings, state.registry.overlaps()), _MOST_WARNINGS)),
    }


def _stuck_classes(state: State, now: float) -> Iterator[tuple[TaskClass, str | None]]:
    """Each with the reason, if that is only that none of the hand-started workers fits it."""
    for task_class in state.backlog.classes.values():
        if not task_class.waiting:
            continue
        if state.router.class_stuck(task_class, now):
            yield task_class, None
        elif reason := state.alerts.why_no_worker_fits(task_class, now):
            yield task_class, reason


def _jobs_to_show(state: State, stuck: _StuckClasses) -> list[Job]:
    """Stuck jobs, unended ones with failed tasks, failed ones; running, waiting, ended ones."""
    unended = state.lookup.unended
    examined = list(islice(unended.values(), _MOST_EXAMINED))
    firsts = chain(state.faults.set_aside, (task_class.first_job for task_class in stuck))
    cannot_run = chain(
        filter(None, map(unended.get, firsts)), (job for job in examined if job.task_class in stuck)
    )
    running = list(filter(None, map(unended.get, sorted(_running_jobs(state)))))
    failing = (job for job in chain(running, examined) if job.failed)
    troubled = (*_first(_MOST_STUCK, cannot_run), *_first(_MOST_FAILING, failing), *_failed(state))
    ended = reversed(state.lifecycle.recent)
    return _first(RECENT_JOBS, chain(troubled, running, examined, ended))


def _running_jobs(state: State) -> set[int]:
    """It looks through the jobs or the slots, whichever are fewer."""
    if len(unended := state.lookup.unended) < state.lifecycle.totals.running_tasks:
        return {job.id for job in unended.values() if job.running}
    slots = (slot for worker in state.registry.workers.values() for slot in worker.slots.values())
    return {slot.runs[0].task.job.id for slot in slots if slot.runs}


def _failed(state: State) -> Iterator[Job]:
    """Those that have just ended first, since their ids may be old."""
    most = min(state.lifecycle.totals.jobs()[FAILED], _MOST_FAILED)
    latest = [job for job in reversed(state.lifecycle.recent) if job.state == FAILED][:most]
    yield from latest
    known = {job.id for job in latest} | state.faults.set_aside.keys()
    rows = state.reader.latest_failed_jobs(most) if len(latest) < most else []
    older = (state.lookup.load(row) for row in rows if row.id not in known)
    yield from islice(older, most - len(latest))


def _first(most: int, jobs: Iterable[Job]) -> list[Job]:
    """Without repeats."""
    found: dict[int, Job] = {}
    for each in jobs:
        found.setdefault(each.id, each)
        if len(found) == most:
            break
    return list(found.values())


def _view(state: State, job: Job, stuck: _StuckClasses, now: float) -> JobView:
    view = job_view(state, job, now)
    misfits = (
        why for each, why in stuck.items() if each is job.task_class or each.first_job == job.id
    )
    view["stuck"] = view["stuck"] or next(filter(None, misfits), None)
    return view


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


def _notify_warnings(state: State, now: float) -> Iterator[str]:
    notices = state.events.notices
    if failures := notices.failures:
        how_often = f"{failures.runs:,} times in a row; last it" if failures.runs > 1 else "when it"
        yield (
            f"The notify line failed {how_often} {failures.reason.rstrip('.')}. "
            "Correct it and run `pq alloc load`. `pq events` shows what was missed."
        )
    for _, (since, *_) in notices.oldest(1) if notices.waiting > 1 else ():
        if now - since >= _LATE_NOTICE:
            yield (
                f"{notices.waiting:,} events wait for the notify line, "
                f"the oldest for {format_duration(round(now - since))}."
            )


def _warnings(state: State, stuck: _StuckClasses, now: float) -> Iterator[str]:
    yield from state.faults.warnings(state.lookup.unended, now)
    yield from held_back.warnings(state)
    if state.lookup.unended and not state.registry.workers and state.router.waits_for_workers():
        yield "Jobs wait, and there is no worker. Start one with `pq worker start`."
    for task_class, misfit in stuck.items():
        job = task_class.first_job
        extent = f" ({task_class.waiting:,} such tasks wait)" if task_class.waiting > 1 else ""
        if misfit:
            yield f"Job {job} waits{extent}, as {misfit} Start one that fits, or `pq cancel {job}`."
        else:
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
