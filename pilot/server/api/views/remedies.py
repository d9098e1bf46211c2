"""The commands that run failed tasks again. Each works as it is written."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pilot.model.limits import MIB
from pilot.model.matching import Request
from pilot.model.units import format_duration, format_size, parse_size
from pilot.protocol import messages as m
from pilot.server.api.views.failure_groups import Failure
from pilot.server.entities.job import Job
from pilot.server.state import State

_MOST_LISTED = 50  # tasks in one command
_LONGEST_QUOTED = 200
_GIB = 1024 * MIB
_USABLE_TIME = 0.9  # of what a worker has left, which shrinks while the user reads


class _Limit(NamedTuple):
    """The limit that some tasks have reached."""

    option: str
    noun: str
    reached: float
    candidates: Sequence[float]  # higher values, the best first
    shown: Callable[[float], str]
    raised: Callable[[float], Request]


def for_group(state: State, job: Job, group: Sequence[Failure], is_sample: bool) -> str:
    """For tasks that failed alike. Of a sample, it must name the whole job."""
    now, reason = state.slicer.now, group[0].outcome.reason
    if reason == m.LAUNCH and (advice := _for_shell_code(job)):
        return advice
    if reason not in (m.MEMORY, m.TIMEOUT):
        return _retry(state, job, group, is_sample) + "."
    request = max(
        (each.outcome.request or job.template.value.request for each in group),
        key=lambda each: each.mem if reason == m.MEMORY else each.time or 0.0,
    )
    limit = _memory(state, request, group) if reason == m.MEMORY else _time(state, request, now)
    for value in limit.candidates:
        for more in _ways_to_get(state, limit.raised(value), now):
            options = f" {limit.option} {limit.shown(value)}{more}"
            return f"{_retry(state, job, group, is_sample, options)}, with more {limit.noun}."
    return (
        f"No queue or live worker can give more than {limit.option} {limit.shown(limit.reached)}. "
        "Add one that can, or make the task need less."
    )


def _retry(
    state: State, job: Job, group: Sequence[Failure], is_sample: bool, options: str = ""
) -> str:
    # Naming the job would also revive tasks that somebody canceled on purpose.
    is_all = len(group) == job.failed and (not job.canceled or job.cancel_reason == "max_fails")
    if len(group) <= _MOST_LISTED and not (is_all or is_sample):
        targets = " ".join(f"{job.id}.{each.task}" for each in group)
        what = "that task" if len(group) == 1 else f"those {len(group)} tasks"
    else:
        targets, what = str(job.id), "it"
        if job.count > 1:
            kinds = "failed and canceled" if job.canceled else "failed"
            count = job.failed + job.canceled
            what = "the failed task" if count == 1 else f"all {count:,} {kinds} tasks"
    if state.downstream.has_canceled(job):
        command = f"`pq retry {targets}{options} --downstream`"
        return f"{command} revives what was canceled because of this, and runs {what} again"
    return f"`pq retry {targets}{options}` runs {what} again"


def _for_shell_code(job: Job) -> str | None:
    command = job.record.command
    if " " not in command[0]:
        return None
    advice = "No shell is involved. Submit the command as separate words"
    code = command[0]
    if len(command) > 1 or len(code) > _LONGEST_QUOTED or "`" in code or not code.isprintable():
        return f"{advice}, or give it to sh after -c."
    return f"{advice}, or as `sh -c {shlex.quote(code)}`."


def _memory(state: State, request: Request, group: Sequence[Failure]) -> _Limit:
    peak = max(each.outcome.peak_mem or 0 for each in group)
    reached = request.mem or peak
    # It was stopped on its way up, so its peak is only the least that it needs.
    wanted = max(2 * reached, 1.25 * peak) or _GIB
    unit = _GIB if wanted >= _GIB else 10 * MIB if wanted % MIB else MIB
    offers = [*state.router.offers.values(), *(each.offer for each in state.registry.kinds)]
    sizes = [each.mem // MIB * MIB for each in offers if each.mem]
    sizes = [size // _GIB * _GIB if size // _GIB * _GIB > reached else size for size in sizes]
    return _Limit(
        "--mem",
        "memory",
        reached,
        _candidates(reached, math.ceil(wanted / unit) * unit, sizes),
        _exact_size,
        lambda size: request._replace(mem=int(size)),
    )


def _time(state: State, request: Request, now: float) -> _Limit:
    reached = request.time or 0.0
    times = [each.time for each in state.router.offers.values() if each.time]
    times += [
        (worker.deadline - now) * _USABLE_TIME
        for worker in state.registry.workers.values()
        if worker.deadline is not None and worker.group.allocation is None
    ]
    times = [time // 60 * 60 if time // 60 * 60 > reached else time // 1 for time in times]
    return _Limit(
        "--time",
        "time",
        reached,
        _candidates(reached, math.ceil(2 * reached), times),
        format_duration,
        lambda time: request._replace(time=time),
    )


def _candidates(reached: float, wanted: float, offered: Sequence[float]) -> list[float]:
    return [wanted, *sorted({each for each in offered if reached < each < wanted}, reverse=True)]


def _exact_size(size: float) -> str:
    """`format_size` rounds, perhaps to more than there is."""
    text = format_size(int(size))
    return text if size % MIB or parse_size(text) == size else f"{int(size) // MIB}M"


def _ways_to_get(state: State, request: Request, now: float) -> Iterator[str]:
    """The further options with which some queue or live worker could run the request."""
    router = state.router
    if not router.config.queues and not router.has_workers:
        yield ""  # the user starts workers by hand, and the next may be of any size
    kinds = (k for k in state.registry.kinds.values() if router.standing(request, (), k.traits))
    workers = (worker for kind in kinds for worker in kind.workers.values())
    is_offered = router.routes(request) or any(w.has_time(request, now) for w in workers)
    if is_offered and not router.unrunnable(request, now):
        yield ""
    for name, queue in router.config.queues.items():
        moved = request._replace(allocs=(name,))
        # The local queue may be a login node, where no large task belongs.
        if queue.backend != "local" and router.routes(moved) and not router.unrunnable(moved, now):
            yield f" --alloc {shlex.quote(name)}"
