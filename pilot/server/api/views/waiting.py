"""Why a task has not started, worker by worker and queue by queue, and what would change that."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from autoalloc.allocation import FAILED, SUBMITTING, UNKNOWN, Allocation, Route
from pilot.model.matching import Request, mismatches
from pilot.model.units import counted, format_duration
from pilot.protocol import features
from pilot.protocol.views import Explanation
from pilot.server.api.views import held_back
from pilot.server.api.views.jobs import waits_for
from pilot.server.entities.job import Job, Task
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Group, Worker
from pilot.server.queueing.eligibility import Obstacle, can_serve, obstacle
from pilot.server.queueing.routing import first_label
from pilot.server.state import State

_MOST_NAMED = 5


def explain_wait(state: State, job: Job, task: Task | None, answer: Explanation, now: float) -> str:
    """Fills in the details of `answer`, and returns the summary without its subject."""
    template = job.template.value
    task_class = task.task_class if task else job.task_class
    if fault := state.faults.of_job(job.id):
        return f"cannot run at present: {fault}"
    if task and task.run:
        return f"is next in line on {task.run.slots[0].worker.label}, behind a short task."
    if reason := held_back.reason_to_wait(state, job, task, now):
        return reason
    if task_class is None:
        return _dependency(state, job, answer, now)
    if task_class.headroom <= 0:
        return f"is held by --max-parallel {template.max_parallel}: that many tasks are running."
    request = task_class.request
    _explain_queues(state, job, request, task_class.routes, answer, now)
    fitting = (worker for kind in task_class.standing for worker in kind.workers.values())
    able = Counter(worker.group for worker in fitting if can_serve(task_class, worker, now))
    hindrances = _hindrances(state, task_class, able, now)
    answer["details"] += hindrances
    if stuck := state.router.class_stuck(task_class, now):
        return f"cannot run at present: {stuck.splitlines()[0]}"
    if any(size >= request.nodes for size in able.values()):
        return "is in line for room on the live workers."
    if task_class.routes:
        return _without_allocation(state, task_class.routes, now)
    answer["hints"].append("Start a worker that fits with `pq worker start`.")
    wanted = "a worker" if request.nodes == 1 else f"{request.nodes} workers in one group"
    if not state.registry.workers:
        return f"needs {wanted}, and there is none."
    return f"needs {wanted}, and the live workers cannot take it."


def _without_allocation(state: State, routes: Sequence[Route], now: float) -> str:
    if any(_coming(state, route, now) for route in routes):
        return "is waiting for an allocation to start."
    supply = state.supply
    queues = [(supply.queues[name], size) for name, size in routes if name in supply.queues]
    if queues and all(supply.obstacle(queue, size, now) for queue, size in queues):
        who = "its queue cannot" if len(queues) == 1 else "none of its queues can"
        return f"needs an allocation, and {who} buy one now."
    return "needs an allocation."


def _coming(state: State, route: Route, now: float) -> list[Allocation]:
    grace = state.supply.settings.startup_grace
    return [a for a in state.supply.live.values() if a.route == route and a.is_coming(now, grace)]


def _dependency(state: State, job: Job, answer: Explanation, now: float) -> str:
    parents = [state.lookup.unended[parent] for parent in waits_for(state, job)]
    named = ", ".join(f"job {each.id} ({each.state})" for each in parents[:_MOST_NAMED])
    more = f" and {len(parents) - _MOST_NAMED:,} more" if len(parents) > _MOST_NAMED else ""
    if stuck := state.router.stuck(job.template.value.request, now):
        answer["details"].append(f"Besides, {stuck}")
    answer["hints"] += [f"See `pq why {each.id}`." for each in parents[:1]]
    return f"is held by a dependency: it comes after {named}{more}."


def _explain_queues(
    state: State,
    job: Job,
    request: Request,
    routes: Sequence[Route],
    answer: Explanation,
    now: float,
) -> None:
    router, queues, sizes = state.router, state.supply.queues, dict(routes)
    for name in dict.fromkeys([*sizes, *request.allocs, *queues]):
        if name in sizes:
            reason = "\n".join(_purchase(state, (name, sizes[name]), routes, now))
        elif name in queues:
            reason = router.why_not(request, name) or ""
        elif queues and not any(name in traits.names for traits in state.registry.kinds):
            reason = "no such queue: it was removed, or has not been loaded"
        else:
            continue
        answer["queues"].append({"name": name, "reason": reason})
    for name in sizes:
        if state.supply.account(name).paused:
            answer["hints"].append(f"`pq alloc resume {shlex.quote(name)}` lets {name} buy again.")
        elif name in queues and len(state.supply.live_in(name)) >= queues[name].max_allocations:
            answer["hints"].append(
                f"To let {name} buy more, raise its max_allocations and run `pq alloc load`."
            )
    others = [n for n in queues if n not in sizes and not mismatches(request, router.offers[n])]
    if others:
        answer["hints"].append(
            f"It would also fit {', '.join(others[:_MOST_NAMED])}. To move it: "
            f"`pq modify {job.id} --alloc {shlex.quote(others[0])}`."
        )
    elif queues and not routes and router.stuck(request, now):
        answer["hints"].append(
            f"Add a queue that fits and run `pq alloc load`, or `pq cancel {job.id}`."
        )


def _purchase(state: State, route: Route, routes: Sequence[Route], now: float) -> Iterator[str]:
    supply, queue = state.supply, state.supply.queues.get(route[0])
    coming = _coming(state, route, now)
    yield from (_arrival(allocation, now) for allocation in coming[:_MOST_NAMED])
    if queue is None:
        return
    account = supply.account(queue.name)
    if trouble := state.allocator.site_trouble.get(queue.site):
        yield f"the last listing failed: {trouble}"
    if account.strikes and not account.paused:
        failed = [a for a in supply.past if a.queue.name == queue.name and a.state == FAILED]
        yield from (
            f"{a.order.id} ran no task; see `pq alloc logs {a.order.id}`" for a in failed[-1:]
        )
    if account.trouble and now >= account.retry_at:  # until then, the obstacle tells it
        yield f"its last try failed: {account.trouble}"
    if limit := supply.obstacle(queue, route[1], now):
        yield limit
    elif (share := state.allocator.plan.underused.get(route)) is not None:
        yield (
            f"the waiting work fills {share:.0%} of an allocation, below its min_utilization of "
            f"{queue.min_utilization:.0%}; that lapses after {format_duration(queue.hedge_after)}"
        )
    elif coming:
        return
    elif route not in state.allocator.plan.wanted and state.registry.workers:
        yield "buys nothing for now, as the live workers should soon take the task"
    elif route != routes[0]:
        yield "buys if the queues before it cannot, or have pended past their hedge_after"
    else:
        yield f"is about to buy {counted(route[1], 'node')}"


def _arrival(allocation: Allocation, now: float) -> str:
    name = allocation.order.id
    if allocation.batch_id:
        name += f" (batch id {allocation.batch_id})"
    if allocation.state == SUBMITTING:
        return f"{name} is being submitted"
    if allocation.state == UNKNOWN:
        return (
            f"{name} may or may not have been queued, which pq is finding out: {allocation.reason}"
        )
    if allocation.started is not None:
        workers = counted(allocation.order.nodes, "worker")
        return f"{name} is starting: {allocation.joined} of {workers} have joined"
    text = f"{name} has been pending for {format_duration(round(now - allocation.submitted))}"
    if allocation.reason:
        text += f": {allocation.reason}"
    if allocation.hopeless:
        text += "; waiting will not help, so change the queue and run `pq alloc load`"
    elif allocation.estimated_start and allocation.estimated_start > now:
        text += f"; estimated to start in {format_duration(allocation.estimated_start - now)}"
    return text


def _hindrances(
    state: State, task_class: TaskClass, able: Mapping[Group, int], now: float
) -> list[str]:
    """`able` counts the workers of each group that could run the task."""
    groups: dict[str, list[Worker]] = defaultdict(list)
    for kind in task_class.standing:
        for worker in kind.workers.values():
            groups[_hindrance(task_class, worker, able.get(worker.group, 0), now)].append(worker)
    lines = [
        (f"{len(workers):,} workers" if len(workers) > 1 else workers[0].label) + f": {hindrance}"
        for hindrance, workers in groups.items()
    ]
    unfit = [
        kind
        for kind in state.registry.kinds.values()
        if kind.traits.route is None and kind not in task_class.standing
    ]
    lines += [
        f"{first_label(kind)}: {state.router.why_not_kind(task_class.request, kind, now)}"
        for kind in unfit[:_MOST_NAMED]
    ]
    lines = [f"{line[0].upper()}{line[1:].rstrip('.')}." for line in lines]
    if len(lines) > 2 * _MOST_NAMED:
        lines[2 * _MOST_NAMED :] = ["`pq worker list` shows the others."]
    return lines


def _jobs_on(worker: Worker) -> str:
    jobs = {slot.runs[0].task.job.id for slot in worker.slots.values() if slot.runs}
    return f"job {jobs.pop()}" if len(jobs) == 1 else "other jobs"


def _hindrance(task_class: TaskClass, worker: Worker, able: int, now: float) -> str:
    request, group = task_class.request, worker.group
    found = obstacle(task_class, worker, now)
    if not task_class.needs <= worker.features:
        missing = features.listed(task_class.needs - worker.features)
        fate = ", so being drained" if worker.draining else ""
        return f"outdated (pq {worker.profile.version}), and unable to take {missing}{fate}"
    if found is Obstacle.WORKER_UNUSABLE:
        return {
            "suspect": "not heard from lately",
            "set_aside": f"set aside, as {worker.set_aside}",
            "draining": f"being drained, {worker.draining}",
            "running": "still ending superseded attempts",
        }.get(worker.state, worker.state)
    if found is Obstacle.WORKER_THROTTLED and worker.throttle:
        return held_back.slowed(worker.throttle)
    if found is Obstacle.NO_WALLTIME:
        return "too little walltime left"
    if able < request.nodes:
        return f"in a group with {counted(able, 'fitting worker')} ({request.nodes} needed)"
    if not worker.free.fits(request):
        is_ours = group.reservation and group.reservation.task_class is task_class
        return f"busy with {_jobs_on(worker)}" + (", and reserved for this task" if is_ours else "")
    if found is Obstacle.NOTHING_TO_BACKFILL:
        return "backfill starts only while the allocation's own tasks run"
    if found is Obstacle.MAX_PER_NODE and task_class.limited:
        return f"at the job's --max-per-node {task_class.limited.template.value.max_per_node}"
    if found is Obstacle.FAILED_HERE:
        return "the last attempt failed there, and another node can take the retry"
    if (reservation := group.reservation) and not reservation.admits(task_class, worker, now):
        return (
            f"reserved for job {reservation.task_class.first_job}; "
            "only tasks whose --time ends before its start slip in"
        )
    return "free, but the task needs more nodes at once" if request.nodes > 1 else "free"
