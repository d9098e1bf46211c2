"""The report as one HTML page, without scripts and without anything to fetch."""

import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from pilot.cli.render.report import hours, markup
from pilot.cli.render.report.markup import faint, text
from pilot.cli.render.report.timeline import timeline_of
from pilot.cli.render.rows import brief_duration
from pilot.model.job import CANCELED, DEPENDENCY, FAILED, FINISHED, RUNNING, WAITING
from pilot.model.units import counted
from pilot.protocol import report as r

_STATES = (FINISHED, FAILED, CANCELED, RUNNING, WAITING)
_COSTS = (">Core-hours", ">Busy", ">GPU-hours", ">Busy")
_TASKS = ("Tasks", ">Finished", ">Failed", ">Canceled", ">Running", ">Waiting")
_CANCELED = {
    "user": "on request",
    DEPENDENCY: "since a parent did not finish",
    "max_fails": "by --max-fails",
}
_PHASES = {"queued": "batch queue", "starting": "start-up", "running": "running", "idle": "idle"}


def report_page(answer: r.Answer, selectors: Sequence[str]) -> str:
    page = answer["page"]
    assert page
    span = "Up to" if answer["since"] is None else f"From {_date(answer['since'])} to"
    scope = f"{span} {_date(answer['time'])}"
    scope += f", for {' '.join(selectors)[:200]} alone" if selectors else ""
    sections = {
        "What finished": _finished(answer, page),
        "What failed, and why": _failed(page),
        "Jobs on nodes": _timeline(page["timeline"]),
        "What it cost": _cost(answer, page),
        "What to ask for next time": _all_advice(answer["advice"]),
        "Where the time went": _time(page),
    }
    bodies = {title: "\n".join(parts) for title, parts in sections.items()}
    body = "\n".join(f"<h2>{title}</h2>\n{body}" for title, body in bodies.items() if body)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>pq report</title>
<style>{files(__package__).joinpath("page.css").read_text("utf-8")}</style>
<h1>pq report</h1>
{faint(text(scope))}
<div class="figures">{"".join(_figures(answer))}</div>
{body}
</html>
"""


def _date(moment: float) -> str:
    return time.strftime("%a %Y-%m-%d %H:%M %Z", time.localtime(max(moment, 0)))


def _figures(answer: r.Answer) -> Iterator[str]:
    def figure(value: str, label: str, kind: str = "") -> str:
        return f'<div class="{kind}"><b>{value}</b><small>{label}</small></div>'

    tasks, total = answer["tasks"], answer["total"]
    for state in (FINISHED, FAILED):
        count, noun = counted(tasks[state], "task").split()
        yield figure(count, f"{noun} {state}", "bad" if state == FAILED and tasks[state] else "")
    if (nodes := total["node_hours"]) and nodes["paid"]:
        yield figure(hours.brief(nodes["paid"]), f"node-hours paid, {hours.use(nodes)}&nbsp;used")
    for unit, each in (("core", total["core_hours"]), ("GPU", total["gpu_hours"])):
        if each["used"]:
            busy = "" if each["busy"] is None else f", {hours.busy_share(each)}&nbsp;busy"
            yield figure(hours.brief(each["used"]), f"{unit}-hours used{busy}")


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in _STATES if counts[state])


def _task_bar(tasks: Mapping[str, int]) -> str:
    return markup.bar((state, tasks[state], f"{tasks[state]:,} {state}") for state in _STATES)


def _name(kind: str, name: str | None) -> str:
    shown = markup.name(hours.name_of(kind, name).strip())
    return f'<span class="name{" part" * (kind == r.PART)}" title="{shown}">{shown}</span>'


def _finished(answer: r.Answer, page: r.Page) -> Iterator[str]:
    jobs, tasks = answer["jobs"], answer["tasks"]
    if not any(jobs.values()):
        yield "<p>There is no job to report on.</p>"
    else:
        yield f"<p>Jobs: {_counts(jobs)}.</p>"
        yield markup.legend((s, f"{counted(tasks[s], 'task')} {s}") for s in _STATES if tasks[s])
    if any(row["kind"] == r.CAMPAIGN and row["name"] for row in page["campaigns"]):
        rows = [_campaign_cells(row, answer["total"]) for row in page["campaigns"]]
        yield markup.table(("Campaign", "", *_TASKS, *_COSTS), rows)
    if jobs_shown := page["jobs"]:
        is_pooled = jobs_shown[0]["kind"] == r.NAME
        headers = ("Name", "", *_TASKS, *_COSTS, ">Waited", ">Ran")
        rows = [_job_cells(row, answer["total"], not is_pooled) for row in jobs_shown]
        yield markup.table(headers, rows)
        if is_pooled:
            yield faint("Jobs are summed by name. <code>pq report --by job</code> lists them.")


def _number(count: int) -> str | None:
    return f"{count:,}" if count else None


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else brief_duration(seconds)


def _campaign_cells(row: r.WorkRow, total: r.Row) -> list[str | None]:
    count = sum(row["jobs"].values())
    jobs = f"<small>{counted(count, 'job')}</small>" if count else None
    return [_name(row["kind"], row["name"]), jobs, *_work_cells(row, total)]


def _job_cells(row: r.WorkRow, total: r.Row, with_times: bool) -> list[str | None]:
    job = row["job"]
    times = (job["waited"], job["run_time"]) if job and with_times else (None, None)
    name = _name(row["kind"], row["name"])
    count = sum(row["jobs"].values())
    which = f"job {job['id']}" if job else counted(count, "job") if count else None
    return [
        name,
        which and f"<small>{which}</small>",
        *_work_cells(row, total),
        *map(_duration, times),
    ]


def _work_cells(row: r.WorkRow, total: r.Row) -> list[str | None]:
    tasks = row["tasks"]
    failed = f'<b class="failed">{tasks[FAILED]:,}</b>' if tasks[FAILED] else None
    cells = [_task_bar(tasks), _number(tasks[FINISHED]), failed]
    cells += [_number(tasks[state]) for state in (CANCELED, RUNNING, WAITING)]
    for unit in ("core_hours", "gpu_hours"):
        used = row[unit]["used"]
        cells += [hours.amount(used, total[unit]["used"]) if used else None]
        cells += [hours.busy_share(row[unit])]
    return cells


def _failed(page: r.Page) -> Iterator[str]:
    yield from map(_cause, page["failures"])
    if page["other_failures"]:
        yield f"<p>{counted(page['other_failures'], 'more task')} failed in other ways.</p>"
    if not page["failures"]:
        yield "<p>No task failed.</p>"
    for reason, count in page["canceled"].items():
        verb = "was" if count == 1 else "were"
        why = _CANCELED.get(reason) or f"with reason {reason}"
        yield f"<p>{counted(count, 'task')} {verb} canceled {text(why)}.</p>"
    if reruns := page["reruns"]:
        count, cost = sum(e["attempts"] for e in reruns), sum(e["core_hours"] for e in reruns)
        reasons = ", ".join(f"{each['attempts']:,} {each['reason']}" for each in reruns)
        yield (
            f"<p>{counted(count, 'earlier attempt')} used {hours.brief(cost)} core-hours. "
            f"By reason: {text(reasons)}.</p>"
        )


def _cause(group: r.FailureGroup) -> str:
    count = f"{'About ' * group['is_estimate']}{counted(group['tasks'], 'task')}"
    host = f" on {markup.name(group['host'])}" if group["host"] else ""
    words = f"<p><code>{text(group['words'])}</code></p>" if group["words"] else ""
    return (
        f'<div class="card cause"><p><b>{count}</b> failed{host} with {text(group["how"])}.</p>'
        f"{words}<p><small>In {text(group['jobs'])}, for {hours.brief(group['core_hours'])} "
        f'core-hours. See <code class="paste">pq why {text(group["example"])}</code></small>'
        "</p></div>"
    )


def _timeline(timeline: r.Timeline | None) -> Iterator[str]:
    if timeline:
        yield timeline_of(timeline)
        span = f"From {_date(timeline['start'])} to {_date(timeline['end'])}."
        yield faint(f"{text(span)} A lane is full when tasks have reserved all of its hosts.")


def _cost(answer: r.Answer, page: r.Page) -> Iterator[str]:
    left = hours.budgets(answer["queues"], answer["since"] is None)
    rows, kinds, last = [], set[str](), None
    for line in hours.queue_lines(page["queues"], answer["total"], left):
        name, (_, unit, *cells) = line.name, line.cells()
        parts = [part for part in _cost_parts(line) if part[1] > 0]
        kinds.update(kind for kind, *_ in parts)
        shown = None if name == last else _name(r.PART if name[0] == " " else r.QUEUE, name.strip())
        rows.append([shown, unit, markup.bar(parts), *map(text, cells)])
        last = name
    if rows:
        keys = {"busy": "busy", "used": "used", "unmeasured": "used, not measured", "idle": "idle"}
        yield markup.legend(each for each in keys.items() if each[0] in kinds)
        headers = (">Paid", ">Used", ">Idle", ">Use", ">Busy", ">Of used", "Budget")
        yield markup.table(("Queue", "Unit", "", *headers), rows)
    shown_rows = [*page["queues"], *page["campaigns"], *page["jobs"]]
    for note in (hours.unmeasured_note(shown_rows, answer["total"]), *answer["notes"]):
        yield faint(text(note)) if note else ""


def _cost_parts(line: hours.Line) -> Iterator[tuple[str, float, str]]:
    used = measured = line.hours["used"]
    busy = 0.0
    if line.busy:
        measured = line.busy["measured"]
        busy = min(line.busy["busy"] or 0.0, measured)
    yield "busy", busy, "busy"
    yield "used", measured - busy, "used"
    if line.busy and hours.is_partial(line.busy):
        yield "unmeasured", used - measured, "not measured"
    yield "idle", line.hours["idle"] or 0.0, "idle"


def _all_advice(advice: Sequence[r.Advice]) -> Iterator[str]:
    yield from map(_advice, advice[: hours.FIRST_ADVICE])
    if rest := advice[hours.FIRST_ADVICE :]:
        cards = "".join(map(_advice, rest))
        yield f"<details><summary>{len(rest)} more</summary>{cards}</details>"


def _advice(advice: r.Advice) -> str:
    return (
        f'<div class="card"><p><b>{markup.name(advice["name"])}</b> '
        f"<small>{text(hours.advice_heading(advice))}</small> "
        f"{text('; '.join(advice['findings']))}.</p>"
        f'<p>Try <code class="paste">{text(advice["options"])}</code> '
        f"<small>{text(hours.saving(advice))}</small></p></div>"
    )


def _time(page: r.Page) -> Iterator[str]:
    if page["phases"]:
        yield markup.legend(_PHASES.items())
        names = (f">{name.capitalize()}" for name in _PHASES.values())
        headers = ("Queue", "Unit", "", *names, ">Usual wait", ">Usual start-up")
        yield markup.table(headers, list(map(_phase_cells, page["phases"])))
    if allocations := page["allocations"]:
        count = page["allocation_count"]
        which = f" <small>the {len(allocations)} of {count:,} that idled most</small>"
        yield f"<h3>Allocations{which if count > len(allocations) else ''}</h3>"
        headers = ("Allocation", "Batch id", ">Nodes", ">Waited", ">Node-hours", ">Use", "State")
        yield markup.table(headers, list(map(_allocation_cells, allocations)))


def _phase_cells(phases: r.Phases) -> list[str | None]:
    amounts = (phases["queued"], phases["starting"], phases["running"], phases["idle"])
    parts = zip(_PHASES, amounts, _PHASES.values(), strict=True)
    is_bought = phases["kind"] == r.QUEUE
    cells = [hours.amount(each, sum(amounts)) for each in amounts]
    return [
        _name(phases["kind"], phases["name"]),
        "node-hours" if is_bought else "core-hours",
        markup.bar(parts),
        *(cells if is_bought else [None, None, *cells[2:]]),
        _duration(phases["usual_wait"]),
        _duration(phases["usual_start"]),
    ]


def _allocation_cells(allocation: r.AllocationRow) -> list[str | None]:
    paid, reason = allocation["node_hours"]["paid"], (allocation["reason"] or "").partition("\n")[0]
    state = allocation["state"] + (f": {reason[:200]}" if reason else "")
    return [
        _name(r.QUEUE, allocation["id"]),
        markup.name(allocation["batch_id"]),
        str(allocation["nodes"]),
        _duration(allocation["waited"]),
        hours.amount(paid, paid) if paid else None,
        hours.use(allocation["node_hours"]),
        f'<span class="words">{text(state)}</span>',
    ]
