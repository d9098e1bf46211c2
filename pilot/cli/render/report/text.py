"""The report in a terminal."""

from collections.abc import Iterator, Sequence
from typing import cast

from pilot.cli.render.report import hours
from pilot.cli.render.table import print_table, state_cell
from pilot.cli.render.terminal import printable, say
from pilot.protocol import report as r
from pilot.protocol.views import Report, total_hours

_COSTS = (">CORE-HOURS", ">BUSY", ">OF USED", ">GPU-HOURS?", ">BUSY?", ">OF USED?", "NOTE")
_HEADERS = {
    r.JOB: (">JOB", "NAME", "STATE", ">TASKS", *_COSTS),
    r.CAMPAIGN: ("CAMPAIGN", ">JOBS", ">TASKS", ">FAILED", *_COSTS),
}


def print_report(answer: r.Answer, is_narrowed: bool) -> None:
    rows, total = answer["rows"], answer["total"]
    lines: Sequence[Sequence[object]]
    if answer["by"] == r.QUEUE:
        left = hours.budgets(answer["queues"], answer["since"] is None)
        lines = [line.cells() for line in hours.queue_lines(rows, total, left)]
        headers: Sequence[str] = hours.HEADERS
    else:
        lines, headers = list(_work_lines(answer)), _HEADERS[answer["by"]]
    if lines:
        print_table(headers, lines)
    if not any(total["core_hours"].values()) and not any((total["node_hours"] or {}).values()):
        cause = "these jobs have not run" if is_narrowed else "no allocation or worker has run"
        say(
            f"There are no hours to report, since {cause}{' in that time' * bool(answer['since'])}."
        )
    if notes := list(filter(None, (hours.unmeasured_note(rows, total), *answer["notes"]))):
        say("\n" + "\n".join(notes))
    for advice in answer["advice"][: hours.FIRST_ADVICE]:
        say(f"\n{printable(advice['name'])} ({hours.advice_heading(advice)})")
        for line in advice["findings"]:
            say(f"  {line}")
        say(f"  Try: {advice['options']}")
        if saving := hours.saving(advice):
            say(f"  {saving}")
    if len(answer["advice"]) > hours.FIRST_ADVICE:
        say("\n--json and --html have more advice, and `pq report JOB` has that for one job.")


def print_older_report(view: Report) -> None:
    """An older server knows only the node-hours and GPU-hours of what it has bought."""
    queues, left = view["queues"], hours.budgets(view["queues"], is_all_time=True)
    parts = [(queue["name"], queue["node_hours"], queue["gpu_hours"]) for queue in queues]
    if len(parts) > 1:
        parts.append(("(all)", total_hours(p[1] for p in parts), total_hours(p[2] for p in parts)))
    lines = []
    for name, nodes, gpus in parts:
        lines.append(hours.Line(name, "node-hours", nodes, None, left.get(name)))
        lines += [hours.Line(name, "GPU-hours", gpus, None)] if gpus["paid"] else []
    if lines:
        print_table(hours.HEADERS, [line.cells() for line in lines])
    else:
        say("There are no hours to report, since pq has bought no allocation that started.")


def _work_lines(answer: r.Answer) -> Iterator[list[object]]:
    rows = cast(list[r.WorkRow], list(answer["rows"]))
    if len(rows) > 1:
        rows.append(
            {**answer["total"], "jobs": answer["jobs"], "tasks": answer["tasks"], "job": None}
        )
    for row in rows:
        name, job, tasks = hours.name_of(row["kind"], row["name"]), row["job"], row["tasks"]
        count = _count(sum(tasks.values()))
        if answer["by"] == r.JOB:
            cells = [job and job["id"], name, job and state_cell(job["state"]), count]
        else:
            cells = [name, _count(sum(row["jobs"].values())), count, _count(tasks["failed"])]
        for unit in ("core_hours", "gpu_hours"):
            used, whole = row[unit]["used"], answer["total"][unit]["used"]
            cells += [hours.amount(used, whole) if used else None]
            cells += hours.busy_cells(row[unit], whole)
        yield [*cells, None]


def _count(number: int) -> str | None:
    return f"{number:,}" if number else None
