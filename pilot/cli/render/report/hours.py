"""The report's figures as text, for the terminal and the page alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pilot.model.units import counted
from pilot.protocol import report as r
from pilot.protocol.views import Hours, QueueUse

HEADERS = ("QUEUE", "UNIT", ">PAID", ">USED", ">IDLE", ">USE", ">BUSY?", ">OF USED?", "BUDGET")
UNKNOWN = "?"
FIRST_ADVICE = 5  # pieces that are shown at once

_ALL = 0.995  # of the used hours; where fewer were measured, the busy ones are a lower bound
_NAMES = {r.FORGOTTEN: "(forgotten jobs)", r.NO_JOB: "(no job)", r.TOTAL: "(all)"}


class Line(NamedTuple):
    """One unit of a queue's row."""

    name: str
    unit: str
    hours: Hours | r.BusyHours
    busy: r.BusyHours | None
    budget: str | None = None

    def cells(self) -> list[str | None]:
        paid, used, idle = self.hours["paid"], self.hours["used"], self.hours["idle"]
        whole = paid or used
        amounts = (None if part is None else amount(part, whole) for part in (paid, used, idle))
        busy = busy_cells(self.busy, whole) if self.busy else (None, None)
        return [self.name, self.unit, *amounts, use(self.hours), *busy, self.budget]


def name_of(kind: str, name: str | None) -> str:
    if kind == r.WORKERS:
        return f"{name} (by hand)" if name else "(by hand)"
    if kind == r.PART:
        return f"  {name or '(no name)'}"
    if kind == r.MORE:
        return f"({name})"
    return _NAMES.get(kind) or name or "(none)"


def budgets(queues: Sequence[QueueUse], is_all_time: bool) -> dict[str, str]:
    """What is left of each. A report on a part of the time cannot say."""
    return {
        queue["name"]: f"{amount(max(budget - queue['node_hours']['paid'], 0), budget)} of "
        f"{budget:g} left"
        for queue in queues
        if (budget := queue["budget"]) is not None and is_all_time
    }


def queue_lines(rows: Sequence[r.Row], total: r.Row, left: Mapping[str, str]) -> Iterator[Line]:
    several = sum(row["kind"] != r.PART for row in rows) > 1
    for row in (*rows, total) if several else rows:
        name = name_of(row["kind"], row["name"])
        if nodes := row["node_hours"]:
            yield Line(name, "node-hours", nodes, None, left.get(row["name"] or ""))
        for unit, hours in (("core-hours", row["core_hours"]), ("GPU-hours", row["gpu_hours"])):
            if hours["paid"] or hours["used"]:
                yield Line(name, unit, hours, hours)


def amount(hours: float, whole: float) -> str:
    """Hours as text, with more decimals if `whole` is under one, so that seconds still show."""
    return f"{hours:.4f}" if 0 < whole < 1 else f"{hours:,.2f}"


def brief(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else amount(hours, hours * 10)


def use(hours: Hours | r.BusyHours) -> str | None:
    return f"{hours['used'] / hours['paid']:.0%}" if hours["paid"] else None


def is_partial(hours: r.BusyHours) -> bool:
    return hours["measured"] < _ALL * hours["used"]


def busy_share(hours: r.BusyHours) -> str | None:
    """Of the used hours that were measured."""
    if hours["busy"] is None:
        return UNKNOWN if hours["used"] else None
    return f"{hours['busy'] / hours['measured']:.0%}{'*' * is_partial(hours)}"


def busy_cells(hours: r.BusyHours, whole: float) -> tuple[str | None, str | None]:
    if hours["busy"] is None:
        return busy_share(hours), None
    return amount(hours["busy"], whole) + "*" * is_partial(hours), busy_share(hours)


def unmeasured_note(rows: Sequence[r.Row], total: r.Row) -> str | None:
    """Explains the marks in these rows, if they have any."""
    marked = [
        hours
        for row in (*rows, total)
        for hours in (row["core_hours"], row["gpu_hours"])
        if is_partial(hours)
    ]
    if not marked:
        return None
    units = (("core", total["core_hours"]), ("GPU", total["gpu_hours"]))
    shares = " and ".join(
        f"{int(100 * hours['measured'] / hours['used'])}% of the used {unit}-hours"
        for unit, hours in units
        if is_partial(hours)
    )
    marks = {
        f"{UNKNOWN} is unknown" if hours["busy"] is None else "* covers only what was measured"
        for hours in marked
    }
    return f"Under busy, {', and '.join(sorted(marks))}." + (
        f" In all, pq measured {shares}." if shares else ""
    )


def advice_heading(advice: r.Advice) -> str:
    return f"{advice['jobs']}, {counted(advice['tasks'], 'task')}"


def saving(advice: r.Advice) -> str | None:
    units = (("core", advice["core_hours"]), ("GPU", advice["gpu_hours"]))
    saved = [f"{brief(hours)} {unit}-hours" for unit, hours in units if hours > 0]
    return f"That would have reserved {' and '.join(saved)} fewer." if saved else None
