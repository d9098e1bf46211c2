"""The timeline of jobs on nodes. Only the lanes are SVG, so the words keep their size."""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from pilot.cli.render.report import markup
from pilot.cli.render.report.hours import name_of
from pilot.model.units import counted
from pilot.protocol.report import Chart, Lane, Timeline

_HEIGHT = 100  # of a lane's own coordinates
_TALLEST_LANE, _LOWEST_LANE, _ALL_LANES = 56, 15, 300  # pixels
_MOST_TICKS = 7
_NEAR_THE_END = 0.96
_SECONDS_AND_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_TICK_STEPS = (*_SECONDS_AND_MINUTES, *(3600 * hours for hours in (1, 2, 3, 6, 12, 24)))
_DAY = 86400


def timeline_of(timeline: Timeline) -> str:
    kinds = ["other" if name is None else f"s{n}" for n, name in enumerate(timeline["series"])]
    names = [markup.name(name or "other jobs") for name in timeline["series"]]
    charts = timeline["charts"]
    lanes = [lane for chart in charts for lane in chart["lanes"]]
    keys = [*zip(kinds, names, strict=True), ("idle", "no task")]
    keys += [("queued", "in the batch queue")] * any(chart["queued"] for chart in charts)
    keys += [("failed mark", "a failure")] * any(lane["failures"] for lane in lanes)
    height = max(min(_TALLEST_LANE, _ALL_LANES // (len(lanes) or 1)), _LOWEST_LANE)
    ticks = list(_ticks(timeline["start"], timeline["end"]))
    labels = "".join(_label(x, words) for x, words in ticks)
    rules = "".join(f'<i style="left:{100 * x:.2f}%"></i>' for x, _ in ticks)
    rows = (row for chart in charts for row in _rows(chart, timeline["steps"], kinds, names))
    return (
        f'{markup.legend(keys)}<div class="timeline" style="--lane:{height}px">'
        f'<div class="rules">{rules}</div>\n' + "\n".join(rows) + f'\n<div class="axis">{labels}'
        "</div></div>"
    )


def _label(place: float, words: str) -> str:
    """Centred on its rule, unless the page's edge would cut it."""
    kind = " class=last" if place > _NEAR_THE_END else ""
    return f'<span{kind} style="left:{100 * place:.2f}%">{words}</span>'


def _rows(chart: Chart, steps: int, kinds: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    hosts = sum(lane["hosts"] for lane in chart["lanes"])
    title = markup.name(name_of(chart["kind"], chart["name"]))
    yield f"<h3>{title} <small>{counted(hosts, 'host') if hosts else ''}</small></h3>"
    if queued := chart["queued"]:
        most = max(queued)
        words = f"up to {counted(math.ceil(most), 'node')} in the batch queue"
        area = _area("queued", [value / math.ceil(most) for value in queued], words)
        yield f"<small>batch queue</small>{_svg('low', steps, area)}"
    for lane in chart["lanes"]:
        label = markup.name(lane["first"])
        more = f" +{lane['hosts'] - 1:,}" if lane["hosts"] > 1 else ""
        whole = f"{label} to {markup.name(lane['last'])}" if more else label
        shapes = "".join(_shapes(lane, kinds, names))
        yield f'<small title="{whole}">{label}{more}</small>{_svg("lane", steps, shapes)}'


def _svg(kind: str, steps: int, shapes: str) -> str:
    frame = f'viewBox="0 0 {steps} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<svg class="{kind}" role="img" {frame}>{shapes}</svg>'


def _shapes(lane: Lane, kinds: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    yield _area("idle", lane["held"], "no task")
    below = [0.0] * len(lane["held"])
    for number, values in lane["layers"]:
        above = [low + value for low, value in zip(below, values, strict=True)]
        yield _area(kinds[number], above, names[number], below)
        below = above
    if lane["failures"]:
        marks = "".join(f"M{step} 0h1" for step in lane["failures"])
        yield f'<path class="marks" d="{marks}"><title>a failure</title></path>'


def _area(kind: str, tops: Sequence[float], title: str, bottoms: Sequence[float] = ()) -> str:
    """One outline, since neighbouring rectangles would show seams."""
    outline = f"M0 {_HEIGHT}{_edge(tops, 1)}{_edge(bottoms[::-1] or [0.0] * len(tops), -1)}Z"
    return f'<path class="{kind}" d="{outline}"><title>{title}</title></path>'


def _edge(values: Sequence[float], direction: int) -> str:
    levels = groupby(round(_HEIGHT * (1 - value)) for value in values)
    return "".join(f"V{level}h{direction * len(list(run))}" for level, run in levels)


def _ticks(start: float, end: float) -> Iterator[tuple[float, str]]:
    """Round times, each with its place between 0 and 1."""
    least = (end - start) / _MOST_TICKS
    step = next((each for each in _TICK_STEPS if each >= least), math.ceil(least / _DAY) * _DAY)
    offset = time.localtime(start).tm_gmtoff
    for moment in range(math.ceil((start + offset) / step) * step - offset, int(end) + 1, step):
        then = time.localtime(moment)
        is_day = step >= _DAY or then[3:6] == (0, 0, 0)
        form = "%b %d" if is_day else "%H:%M:%S" if step < 60 else "%H:%M"
        yield (moment - start) / (end - start), markup.text(time.strftime(form, then))
