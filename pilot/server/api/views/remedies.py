"""The commands that run failed tasks again. Each works as it is written."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pilot.model.limits import MIB
from pilot.model.matching import Request
from pilot.model.units import PARTS, format_duration, format_size, parse_size
from pilot.protocol import messages as m
from pilot.server.api.views.failure_groups import Failure, reached_limit
from pilot.server.entities.job import Job
from pilot.server.state import State

MOST_LISTED = 50  # tasks in one command
_LONGEST_QUOTED = 200
_GIB = 1024 * MIB
_GPU_MARGIN = 1.1
_USABLE_TIME = 0.9  # of what a worker has left, which shrinks while the user reads


class _Limit(NamedTuple):
    """The limit that some tasks have reached."""

    option: str
    noun: str
    reached: float
    candidates: Sequence[float]  # higher values, the best first
    shown: Callable[[float], str]
    raised: Callable[[float], Request]


def for_groups(
    state: State, job: Job, groups: Sequence[Sequence[Failure]], is_sample: bool
) -> list[str]:
    """A hint for each group of tasks that failed alike.

    If some are too many to name, one hint for the whole job takes their place. After a retry of
    the whole job, another would find nothing left to change.
    """
    reason = groups[0][0].outcome.reason
    if reason == m.LAUNCH and (advice := _for_shell_code(job)):
        return [advice]
    if job.template.value.pty:  # it cannot be retried
        return []
    if is_sample or any(len(group) > MOST_LISTED for group in groups):
        groups = [[failure for group in groups for failure in group]]
    return [hint for group in groups for hint in _for_group(state, job, group, is_sample)]


def _for_group(state: State, job: Job, group: Sequence[Failure], is_sample: bool) -> Iterator[str]:
    now, options, nouns, moved, is_hopeless = state.slicer.now, "", [], "", True
    for name in dict.fromkeys(reached_limit(each.outcome) for each in group):
        alike = [each for each in group if reached_limit(each.outcome) == name]
        limit = _limit_reached(state, job, alike, now)
        if limit and (found := _best_value(state, limit, moved, now)):
            options, moved = f"{options} {limit.option} {limit.shown(found[0])}", found[1]
            nouns.append(limit.noun)
        elif limit:
            yield (
                f"No queue or live worker can give more than {limit.option} "
                f"{limit.shown(limit.reached)}. Add one that can, or make the task need less."
            )
            continue
        is_hopeless = False
    if not is_hopeless:
        more = f", with more {' and '.join(nouns)}" if nouns else ""
        yield f"{_retry(state, job, group, is_sample, options + moved)}{more}."


def _best_value(state: State, limit: _Limit, moved: str, now: float) -> tuple[float, str] | None:
    """With the option that moves the tasks, if any. That must agree with an earlier `moved`."""
    for value in limit.candidates:
        for more in _ways_to_get(state, limit.raised(value), now):
            if moved in ("", more):
                return value, more
    return None


def _limit_reached(state: State, job: Job, group: Sequence[Failure], now: float) -> _Limit | None:
    """None if they failed for another reason, or `pq modify` has raised the limit since."""
    name, template = reached_limit(group[0].outcome), job.template.value
    if name is None:
        return None

    def amount(request: Request) -> float:
        return getattr(request, name) or 0.0

    had = [each.outcome.request or template.request for each in group]
    planned = (
        (each.outcome.own or template.requests)[request.alternative]
        for each, request in zip(group, had, strict=True)
    )
    request = max(had, key=amount)
    if min(map(amount, planned)) > amount(request):
        return None
    if name == "gpus":
        return _gpu_share(request, group)
    return _memory(state, request, group) if name == "mem" else _time(state, request, now)


def _retry(
    state: State, job: Job, group: Sequence[Failure], is_sample: bool, options: str = ""
) -> str:
    # Naming the job would also revive tasks that somebody canceled on purpose.
    is_all = len(group) == job.failed and (not job.canceled or job.cancel_reason == "max_fails")
    if len(group) <= MOST_LISTED and not (is_all or is_sample):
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


def _gpu_share(request: Request, group: Sequence[Failure]) -> _Limit:
    found = filter(None, (each.outcome.measured for each in group))
    excess = max((each.peak_gpu_mem or 0) / (each.gpu_mem or 1) for each in found)
    # A share that is no whole part of a GPU would leave the rest unused.
    parts = PARTS // max(int(PARTS / (request.gpus * max(excess, 1.0) * _GPU_MARGIN)), 1)
    return _Limit(
        "--gpus",
        "GPU memory",
        request.gpus,
        [parts],
        lambda parts: f"{parts / PARTS:g}",
        lambda parts: request._replace(gpus=int(parts)),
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
