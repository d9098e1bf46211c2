"""The report as one HTML page, without scripts and without anything to fetch."""

import html
import math
import time
from collections.abc import Iterable, Mapping, Sequence

from pilot.cli.render.hours import HEADERS, amount, hours_rows, use
from pilot.cli.render.rows import brief_duration
from pilot.cli.render.terminal import printable
from pilot.model.job import STATES
from pilot.model.units import counted
from pilot.protocol.views import AllocationUse, Hours, QueueUse, Report, total_hours

_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #667085; --line: #e2e6ec;
  --paper: #fff; --used: #1f77b4; --idle: #f3cf9b; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --faint: #98a2b3; --line: #303846;
  --paper: #151a21; --used: #58a6e0; --idle: #6b5433; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 1000px; margin: 2rem auto; padding: 0 1rem; }
h1 { margin: 0; } h2 { margin: 2rem 0 .5rem; font-size: 1.15rem; }
h3 { margin: 1rem 0 .25rem; font-size: 1rem; overflow-wrap: anywhere; }
p { margin: .25rem 0; } small, .faint, th { color: var(--faint); font-weight: normal; }
.figures { display: flex; flex-wrap: wrap; gap: 1rem 3rem; margin: 1.5rem 0 1rem; }
.figures b { display: block; font-size: 1.9rem; line-height: 1.2; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .75rem; border-bottom: 1px solid var(--line); }
th { font-size: .8rem; } td { overflow-wrap: anywhere; } .number { text-align: right; }
svg { display: block; width: 100%; height: auto; } svg line { stroke: var(--line); }
svg text { fill: var(--faint); font-size: 12px; }
.used { fill: var(--used); background: var(--used); }
.idle { fill: var(--idle); background: var(--idle); }
i { display: inline-block; width: .8em; height: .8em; }
"""
_WIDTH = 1000
_AXIS_HEIGHT = 20
_TALLEST_LANE, _TALLEST_CHART = 28, 400
_MOST_TICKS = 8
_TICK_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)


def _text(words: str) -> str:
    return html.escape(printable(words))


def report_page(report: Report) -> str:
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(report["time"]))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>pq report</title>
<style>{_STYLE}</style>
<h1>pq report</h1>
<p class="faint">{_text(when)}</p>
{_figures(report["queues"])}
<p><b>Jobs:</b> {_counts(report["jobs"])}</p>
<p><b>Tasks:</b> {_counts(report["tasks"])}</p>
<h2>Hours</h2>
{_table(list(hours_rows(report["queues"])))}
<h2>Allocations</h2>
{_timelines(report)}
</html>
"""


def _figures(queues: Sequence[QueueUse]) -> str:
    nodes, gpus = (
        total_hours(q["node_hours"] for q in queues),
        total_hours(q["gpu_hours"] for q in queues),
    )
    figures = [(_paid(nodes), "node-hours paid"), (use(nodes), "of them used")]
    if gpus["paid"]:
        figures += [(_paid(gpus), "GPU-hours paid"), (use(gpus), "of them used")]
    cells = (
        f"<div><b>{value}</b><small>{label}</small></div>" for value, label in figures if value
    )
    return f'<div class="figures">{"".join(cells)}</div>'


def _paid(hours: Hours) -> str:
    return amount(hours["paid"], hours["paid"])


def _counts(counts: Mapping[str, int]) -> str:
    return (
        ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state)) or "none"
    )


def _table(rows: Sequence[Sequence[str | None]]) -> str:
    headers = HEADERS if any(row[-1] for row in rows) else HEADERS[:-1]  # no queue has a budget

    def line(tag: str, cells: Iterable[str | None]) -> str:
        kinds = (' class="number"' if header.startswith(">") else "" for header in headers)
        pairs = zip(kinds, cells, strict=False)
        return "<tr>" + "".join(f"<{tag}{kind}>{_text(c or '')}</{tag}>" for kind, c in pairs)

    lines = [line("th", (header.lstrip(">") for header in HEADERS)), *(line("td", r) for r in rows)]
    return "<table>\n" + "\n".join(lines) + "\n</table>"


class _Axis:
    """The time from the first allocation's start to the last one's end."""

    def __init__(self, allocations: Sequence[AllocationUse], now: float) -> None:
        self._now = now
        self._start = min(self.span(allocation)[0] for allocation in allocations)
        self._length = max(max(self.span(a)[1] for a in allocations) - self._start, 1)

    def span(self, allocation: AllocationUse) -> tuple[float, float]:
        return allocation["started"] or self._now, allocation["ended"] or self._now

    def x(self, moment: float) -> float:
        return round((moment - self._start) / self._length * _WIDTH, 1)

    def ticks(self, height: float) -> str:
        least = self._length / _MOST_TICKS
        step = next((s for s in _TICK_STEPS if s >= least), math.ceil(least / 86400) * 86400)
        form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 7200 else "%b %d %H:%M"
        offset = time.localtime(self._start).tm_gmtoff
        first = math.ceil((self._start + offset) / step) * step - offset
        marks = []
        for moment in range(first, int(self._start + self._length) + 1, step):
            x = self.x(moment)
            anchor = "start" if x < 40 else "end" if x > _WIDTH - 40 else "middle"
            label = _text(time.strftime(form, time.localtime(moment)))
            marks.append(
                f'<line x1="{x}" x2="{x}" y1="0" y2="{height + 4:g}"/>'
                f'<text x="{x}" y="{height + 16:g}" text-anchor="{anchor}">{label}</text>'
            )
        return "".join(marks)


def _timelines(report: Report) -> str:
    allocations = [a for queue in report["queues"] for a in queue["allocations"]]
    if not allocations:
        return "<p>No allocation has started yet.</p>"
    axis = _Axis(allocations, report["time"])
    legend = (
        '<p class="faint">Each bar is an allocation: <i class="used"></i> in use, '
        '<i class="idle"></i> idle. Point at one for its figures.</p>'
    )
    charts = (_chart(queue, axis) for queue in report["queues"] if queue["allocations"])
    return "\n".join([legend, *charts])


def _chart(queue: QueueUse, axis: _Axis) -> str:
    lanes: list[float] = []  # when each is free again
    placed = []
    for allocation in sorted(queue["allocations"], key=axis.span):
        start, end = axis.span(allocation)
        lane = next((n for n, free in enumerate(lanes) if free <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        placed.append((allocation, lane))
    pitch = min(_TALLEST_LANE, _TALLEST_CHART / len(lanes))
    height = pitch * len(lanes)
    bars = (_bar(allocation, axis, lane * pitch, pitch * 0.85) for allocation, lane in placed)
    return (
        f"<h3>{_text(queue['name'])} <small>{counted(len(placed), 'allocation')}</small></h3>\n"
        f'<svg role="img" viewBox="0 0 {_WIDTH} {height + _AXIS_HEIGHT:g}">'
        + "\n".join([axis.ticks(height), *bars])
        + "</svg>"
    )


def _bar(allocation: AllocationUse, axis: _Axis, top: float, height: float) -> str:
    start, end = axis.span(allocation)
    facts = (
        allocation["id"],
        allocation["batch_id"] and f"batch id {allocation['batch_id']}",
        f"{counted(allocation['nodes'], 'node')} for {brief_duration(max(end - start, 0))}",
        f"{use(allocation['node_hours']) or '0%'} used",
        allocation["reason"],
    )
    bottom = top + height
    # One outline for the whole timeline: neighbouring rectangles would show seams.
    steps = "".join(
        f"V{bottom:.1f}H{axis.x(since):g}V{bottom - min(share, 1) * height:.1f}H{axis.x(until):g}"
        for since, until, share in allocation["timeline"]
    )
    left = axis.x(start)
    return (
        f"<g><title>{_text(', '.join(filter(None, facts)))}</title>"
        f'<rect class="idle" x="{left:g}" y="{top:.1f}" '
        f'width="{max(axis.x(end) - left, 1):.1f}" height="{height:.1f}"/>'
        f'<path class="used" d="M{left:g} {bottom:.1f}{steps}V{bottom:.1f}Z"/></g>'
    )
