"""Why a task has not started, worker by worker and queue by queue, and what would change that."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pilot.model.matching import Request
from pilot.model.units import PARTS, counted, format_duration, format_size, from_parts
from pilot.protocol import features
from pilot.protocol.views import Explanation
from pilot.server.api.views import held_back, purchases
from pilot.server.api.views.pools import hindrance_in_pools
from pilot.server.entities.job import Job, Task
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Group, Worker
from pilot.server.queueing.eligibility import Obstacle, can_serve, obstacle
from pilot.server.queueing.lending import is_worth_lending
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
        return "comes after tasks that have just ended."
    if task_class.own_headroom <= 0:
        return f"is held by --max-parallel {template.max_parallel}: that many tasks are running."
    if job.on_hosts and now < job.buys_again:
        answer["details"].append(
            "Two allocations came to lie on one host, so pq buys no more for it for now. "
            "A queue with `exclusive: true` gives each a node of its own."
        )
        return f"is held by --max-per-node {template.max_per_node}, which counts per host."
    if not task_class.others:
        return _explain_way(state, job, task_class, answer, now)
    return _explain_ways(state, job, task_class, answer, now)


def _explain_ways(state: State, job: Job, first: TaskClass, answer: Explanation, now: float) -> str:
    """Each queue's line is that of the first way that it could serve."""
    summary = _explain_way(state, job, first, answer, now)
    served = {name for name, _ in first.routes}
    for way in first.others:
        own: Explanation = {**answer, "queues": [], "details": [], "hints": []}
        told = _explain_way(state, job, way, own, now)
        label = f"--or number {way.request.alternative}"
        answer["details"].append("\n  ".join([f"With {label}, it {told}", *own["details"]]))
        new = {name for name, _ in way.routes} - served
        reasons = {each["name"]: each["reason"] for each in own["queues"] if each["name"] in new}
        for each in answer["queues"]:
            if each["name"] in reasons:
                each["reason"] = f"for {label}: {reasons[each['name']]}"
        served |= new
    if state.router.way_stuck(first, now) and not state.router.class_stuck(first, now):
        answer["hints"].clear()
        return "cannot run in its first way, and waits for one of the others."
    return summary


def _explain_way(
    state: State, job: Job, task_class: TaskClass, answer: Explanation, now: float
) -> str:
    request, stuck = task_class.request, state.router.way_stuck(task_class, now)
    if not stuck and (shortage := _counter_shortage(state, task_class)):
        return shortage
    purchases.explain_queues(state, job, task_class, answer, now)
    fitting = (worker for kind in task_class.standing for worker in kind.workers.values())
    able = Counter(worker.group for worker in fitting if can_serve(task_class, worker, now))
    answer["details"] += _hindrances(state, task_class, able, now)
    answer["details"] += purchases.idle_elsewhere(state, task_class)
    if stuck:
        return f"cannot run at present: {stuck.splitlines()[0]}"
    lent = {group for group in able if any(map(task_class.is_smaller_than, group.kinds))}
    unwilling = {group for group in lent if not is_worth_lending(task_class, group, now)}
    if any(size >= request.nodes and group not in unwilling for group, size in able.items()):
        return "is in line for room on the live workers."
    if task_class.routes:
        return purchases.without_allocation(state, task_class.routes, now)
    answer["hints"].append(_worker_to_start(request))
    wanted = "a worker" if request.nodes == 1 else f"{request.nodes} workers in one group"
    if not state.registry.workers:
        return f"needs {wanted}, and there is none."
    return f"needs {wanted}, and the live workers cannot take it."


def _worker_to_start(request: Request) -> str:
    """CPUs, GPUs and memory are left for the worker to detect, since it cannot make them up."""
    options = [("--alloc", name) for name in request.allocs[:1]]
    options += [("--tag", tag) for tag in request.tags]
    options += [("--resource", f"{name}={from_parts(n)}") for name, n in request.resources]
    command = shlex.join(["pq", "worker", "start", *(word for each in options for word in each)])
    needs = [counted(request.cpus, "CPU")]
    needs += [counted(math.ceil(request.gpus / PARTS), "GPU")] * bool(request.gpus)
    needs += [f"{format_size(request.mem)} of memory"] * bool(request.mem)
    where = "a machine" if request.nodes == 1 else f"each of {request.nodes} machines"
    return f"Run `{command}` on {where} with at least {' and '.join(needs)}."


def _counter_shortage(state: State, task_class: TaskClass) -> str | None:
    counters = state.backlog.counters
    for name, amount in task_class.request.counters:
        if counters.available(name, task_class) < amount:
            needs, total = from_parts(amount), from_parts(counters.totals.get(name, 0))
            used = from_parts(counters.used[name])
            text = f"waits for {name}={needs}: the server has {total}, with {used} in use"
            if counters.free(name) >= amount and (first := counters.kept_for(name, task_class)):
                kept = from_parts(dict(first.request.counters)[name])
                text += f" and {kept} kept for job {first.first_job}, which is ahead in line"
            return f"{text}. pq buys nothing for it meanwhile."
    if task_class in counters.unprovided:
        names = " and ".join(name for name, _ in task_class.request.counters)
        return f"waits for room, and pq buys none: the free {names} will go to jobs ahead in line."
    return None


def _hindrances(
    state: State, task_class: TaskClass, able: Mapping[Group, int], now: float
) -> list[str]:
    """`able` counts the workers of each group that could run the task."""
    groups: dict[str, list[Worker]] = defaultdict(list)
    for kind in task_class.standing:
        for worker in kind.workers.values():
            groups[_hindrance(task_class, worker, able.get(worker.group, 0), now)].append(worker)
    lines = [f"{_named(workers)}: {hindrance}" for hindrance, workers in groups.items()]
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


def _named(workers: Sequence[Worker]) -> str:
    text = f"{len(workers):,} workers" if len(workers) > 1 else workers[0].label
    allocations = dict.fromkeys(worker.group.allocation for worker in workers)
    idle = [each.order.id for each in allocations if each and each.is_idle]
    if not idle:
        return text
    among = "" if len(idle) == len(allocations) else "some "
    plural = "s" if len(idle) > 1 else ""
    return f"{text}, {among}in the idle allocation{plural} {', '.join(idle[:_MOST_NAMED])}"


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
        pace = task_class.pace
        if pace and worker.has_time(request, now):
            return f"too little walltime left, as such tasks take {format_duration(pace.mean)}"
        return "too little walltime left"
    if able < request.nodes:
        return f"in a group with {counted(able, 'fitting worker')} ({request.nodes} needed)"
    if worker.free.pools and (reason := hindrance_in_pools(task_class, worker, now)):
        return reason
    if not worker.free.fits(request):
        is_ours = group.reservation and group.reservation.task_class is task_class
        return f"busy with {_jobs_on(worker)}" + (", and reserved for this task" if is_ours else "")
    if found is Obstacle.NOTHING_TO_BACKFILL:
        return "backfill starts only while the allocation's own tasks run"
    if found is Obstacle.NOT_WORTH_LENDING:
        return "a smaller allocation costs less than keeping all of these nodes for it"
    if found is Obstacle.KEPT_FOR_GPUS:
        return "its free cores are kept for waiting tasks that use its idle GPUs"
    if found is Obstacle.MAX_PER_NODE and task_class.limited:
        most = task_class.limited.template.value.max_per_node
        return f"at the job's --max-per-node {most}, which counts all workers of a host"
    if found is Obstacle.FAILED_HERE:
        return "the last attempt failed there, and another node can take the retry"
    if (reservation := group.reservation) and not reservation.admits(task_class, worker, now):
        return (
            f"reserved for job {reservation.task_class.first_job}; "
            "only tasks whose --time ends before its start slip in"
        )
    return "free, but the task needs more nodes at once" if request.nodes > 1 else "free"
