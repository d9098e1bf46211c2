"""The listing behind squeue, sacct and scontrol."""

from collections.abc import Iterator, Sequence

from pilot.model.job import ENDED_STATES, Labels
from pilot.model.limits import MIB
from pilot.protocol.as_slurm import Choice, Page, Script, Target, Tasks
from pilot.server.api.views.jobs import so_far, stored_outcomes, stuck, untouched
from pilot.server.api.views.supply import default_queue
from pilot.server.entities.job import Job
from pilot.server.state import State
from pilot.server.store.records import Outcome

_PAGE = 2000  # units of work: a task is one
_JOB_UNITS = 4
_AT_ONCE = 500


def page(state: State, choice: Choice, cursor: tuple[int, int], now: float) -> Page:
    scripts, units, names = list[Script](), 0, set(map(str.lower, choice.names))
    for job_id, chosen in _candidates(state, choice, cursor[0]):
        if units >= _PAGE:
            return Page(tuple(scripts), (job_id, 0))
        units += _JOB_UNITS
        job = state.lookup.find(job_id)
        if job is None or (names and job.record.name.lower() not in names):
            continue
        rows: list[Tasks] = []
        following = None
        for part in _parts(state, job, chosen, cursor[1] * (job_id == cursor[0]), choice):
            if units >= _PAGE + _JOB_UNITS:
                following = job_id, part.start
                break
            found = _rows(state, job, part)
            units += min(len(part), _AT_ONCE)
            rows += (row for row in found if _is_listed(row, choice))
        if rows:
            scripts.append(_script(state, job, rows, now))
        if following:
            return Page(tuple(scripts), following)
    return Page(tuple(scripts), None)


def _candidates(state: State, choice: Choice, first: int) -> Iterator[tuple[int, set[int] | None]]:
    """Jobs in order of id, each with the positions that are asked for, or None for all."""
    if choice.targets is not None:
        found = _named(state, choice.targets)
        return ((job, found[job]) for job in sorted(found) if job >= first)
    ending = {run.job for run in state.lifecycle.ending_runs.runs.values()}
    jobs = state.reader.slurm_jobs(first, choice.ended_since, ending, _PAGE // _JOB_UNITS + 1)
    return ((job, None) for job in jobs)


def _named(state: State, targets: Sequence[Target]) -> dict[int, set[int] | None]:
    found: dict[int, set[int] | None] = {}
    for number, index in targets:
        job, position = state.lookup.with_slurm_id(number) or (None, None)
        if job is None:
            continue
        if index is not None:
            position = job.position_of(index) if position is None and job.is_array else None
        if position is None and index is None:
            found[job.id] = None
        elif position is not None and (chosen := found.setdefault(job.id, set())) is not None:
            chosen.add(position)
    return found


def _parts(
    state: State, job: Job, chosen: set[int] | None, first: int, choice: Choice
) -> Iterator[range]:
    """The positions to look at, in parts that are each quick to list."""
    if chosen is not None:
        yield from (range(each, each + 1) for each in sorted(chosen) if each >= first)
        return
    if choice.ended_since is None and not (job.retried or job.unready):
        # What lies before the cursor has ended, unless it is an object.
        ending = map(job.position_of, state.lifecycle.ending_runs.tasks_of(job.id))
        live = {*(task.position for task in job.tasks.values()), *ending}
        early = sorted(each for each in live if each is not None and first <= each < job.cursor)
        yield from (range(each, each + 1) for each in early)
        first = max(first, job.cursor)
    alike_from = max(max(job.skipped, default=-1) + 1, job.cursor, first)
    yield from (range(n, min(n + _AT_ONCE, alike_from)) for n in range(first, alike_from, _AT_ONCE))
    if alike_from < job.count:
        yield range(alike_from, job.count)


def _rows(state: State, job: Job, part: range) -> list[Tasks]:
    rest = untouched(job)
    if len(part) > _AT_ONCE:
        return [_row(job, part.start, rest, False)._replace(count=len(part))]
    outcomes = stored_outcomes(state, job, job.id_at(part[0]), job.id_at(part[-1]))
    ending, rows = set(state.lifecycle.ending_runs.tasks_of(job.id)), list[Tasks]()
    for position in part:
        live = job.tasks.get(task := job.id_at(position))
        outcome = so_far(live) if live else outcomes.get(task, rest)
        row = _row(job, position, outcome, not live and task in ending)
        if rows and row.started is None and row[2:] == rows[-1][2:]:
            rows[-1] = rows[-1]._replace(count=rows[-1].count + 1)
        else:
            rows.append(row)
    return rows


def _row(job: Job, position: int, outcome: Outcome, is_ending: bool) -> Tasks:
    shared = (getattr(outcome, name) for name in Tasks._fields[2:-2])
    request = None if outcome.request == job.template.value.request else outcome.request
    return Tasks._make((position, 1, *shared, request, is_ending and outcome.started is not None))


def _is_listed(row: Tasks, choice: Choice) -> bool:
    if row.state not in ENDED_STATES or row.is_ending:
        return True
    return choice.ended_since is not None and (row.ended or 0.0) >= choice.ended_since


def _script(state: State, job: Job, rows: Sequence[Tasks], now: float) -> Script:
    record, template = job.record, job.template.value
    script, request = template.script, template.request
    assert script
    variables = dict(script.variables)
    ranks = script.spread.ranks or request.nodes
    has_parents = bool(job.blockers or job.awaited or job.unready)
    return Script(
        job=job.id,
        serial=record.serial,
        count=job.count,
        array=job.spans if job.is_array else None,
        name=record.name,
        labels=template.as_slurm or Labels(),
        path=script.path,
        cwd=template.cwd,
        streams=(template.stdin, template.stdout, template.stderr),
        request=request,
        default=None if request.allocs else default_queue(state, request),
        ranks=ranks,
        cpus=ranks * (script.spread.cpus_per_rank or 1) * script.spread.trims_cpus,
        cpus_per_rank=script.spread.cpus_per_rank or 1,
        threads=script.spread.threads,
        priority=template.priority,
        max_parallel=template.max_parallel,
        may_requeue=template.max_restarts > 0,
        submitted=record.submitted,
        begin=record.begin,
        waits_for=_reason(state, job, has_parents, now),
        dependency=(has_parents and variables.get("SLURM_JOB_DEPENDENCY")) or "",
        mem_per_cpu=int(variables.get("SLURM_MEM_PER_CPU") or 0) * MIB,
        now=now,
        tasks=tuple(rows),
    )


def _reason(state: State, job: Job, has_parents: bool, now: float) -> str:
    most = job.template.value.max_parallel
    reasons = {
        "JobHeldUser": job.on_hold,
        "Dependency": has_parents,
        "BeginTime": job.is_early,
        "JobArrayTaskLimit": most and job.active >= most,
        "PartitionConfig": stuck(state, job, now),
    }
    return next((word for word, applies in reasons.items() if applies), "Resources")
