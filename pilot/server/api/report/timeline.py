"""Which jobs ran on which nodes, on a grid whose size does not depend on the work."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from pilot.model.job import FAILED
from pilot.protocol.report import QUEUE, Chart, Lane, Timeline
from pilot.server.api.report.holdings import Holdings, Home, Stay
from pilot.server.api.report.queue_rows import first_stays
from pilot.server.jobs.slices import Steps
from pilot.server.store.records import Outcome

STEPS = 180
MOST_SERIES = 8
_MOST_CHARTS = 12
_NOTHING = 1e-6  # cores, as sums leave by rounding
_MOST_LANES = 32  # over all charts, beside one for each


class _Curve:
    """A sum of amounts, each over a span of steps. Adding one takes the same time for any span."""

    __slots__ = ("changes",)

    def __init__(self) -> None:
        self.changes: dict[int, float] = defaultdict(float)

    def add(self, start: float, end: float, amount: float) -> None:
        changes, first, last = self.changes, int(start), int(end)
        late, early = amount * (start - first), amount * (end - last)
        changes[first] += amount - late
        changes[first + 1] += late
        changes[last] -= amount - early
        changes[last + 1] -= early

    def values(self) -> list[float]:
        return list(accumulate(self.changes.get(step, 0.0) for step in range(STEPS)))


class _Lane:
    def __init__(self, hosts: Sequence[str]) -> None:
        self.first, self.last, self.hosts = hosts[0], hosts[-1], len(hosts)
        self.held = _Curve()
        self.failures: set[int] = set()


class _Node(NamedTuple):
    lane: _Lane
    cores_per_gpu: float


class _Series:
    def __init__(self, name: str | None) -> None:
        self.name = name
        self.weight = 0.0
        self.curves: dict[_Lane, _Curve] = defaultdict(_Curve)


class TimelineBuilder:
    """Heights are in cores. A task with GPUs counts as their share of its node, if that is more."""

    def __init__(self, holdings: Holdings, start: float, end: float) -> None:
        self._holdings = holdings
        self._start, self._end = start, max(end, start + 1)
        self._scale = STEPS / (self._end - start)
        self._lanes: dict[Home, list[_Lane]] = {}
        self._nodes: dict[tuple[Home, str], _Node] = {}
        self._queued: dict[Home, _Curve] = defaultdict(_Curve)
        self._kept: list[_Series] = []
        self._others, self._present = _Series(None), _Series(None)

    def lay_out(self) -> Steps[None]:
        stays = yield from self._stays()
        hosts = {home: {stay.host for stay in some} for home, some in stays.items()}
        largest = sorted(hosts, key=lambda home: -len(hosts[home]))
        # What is in no chart is still in the tables.
        counts = _lane_counts({home: len(hosts[home]) for home in largest[:_MOST_CHARTS]})
        for home in (home for home in stays if home in counts):
            names, count = sorted(hosts[home], key=_naturally), counts[home]
            lane_of: dict[str, _Lane] = {}
            yield len(names) // 4
            self._lanes[home] = []
            for number in range(count):
                some = names[number * len(names) // count : (number + 1) * len(names) // count]
                self._lanes[home].append(lane := _Lane(some))
                lane_of |= dict.fromkeys(some, lane)
            for stay in stays[home]:
                lane = lane_of[stay.host]
                self._nodes[home, stay.host] = _Node(lane, stay.gpus and stay.cpus / stay.gpus)
                if stay.end is not None:
                    self._draw(lane.held, stay.start, stay.end, stay.cpus)
                yield 1

    def begin_series(self, name: str | None) -> None:
        """The attempts that follow are of it. Only the largest series stay apart."""
        if self._present.curves:
            self._kept.append(self._present)
        self._present = _Series(name)
        if len(self._kept) > MOST_SERIES:
            self._kept.remove(smallest := min(self._kept, key=lambda each: each.weight))
            for lane, curve in smallest.curves.items():
                changes = self._others.curves[lane].changes
                for step, change in curve.changes.items():
                    changes[step] += change

    def add(self, home: Home, outcome: Outcome, start: float, end: float) -> None:
        series, count = self._present, len(outcome.nodes)
        for host in outcome.nodes:
            if node := self._nodes.get((home, host)):
                cores = max(outcome.cpus or 0, (outcome.gpus or 0) * node.cores_per_gpu) / count
                series.weight += cores * (end - start)
                self._draw(series.curves[node.lane], start, end, cores)
                if outcome.state == FAILED:
                    node.lane.failures.add(min(int(self._step(end)), STEPS - 1))

    def result(self, only_busy_lanes: bool) -> Steps[Timeline | None]:
        self.begin_series(None)
        series = list(self._kept)
        series += [self._others] if self._others.curves else []
        charts: list[Chart] = []
        for home, lanes in self._lanes.items():
            shown = []
            for lane in lanes:
                shown.append(_shown(lane, series))
                yield 20
            shown = [lane for lane in shown if lane["layers"] or not only_busy_lanes]
            queued = [round(value, 2) for value in self._queued[home].values()]
            if shown or (any(queued) and not only_busy_lanes):
                queued = queued if any(queued) else []
                charts.append(Chart(name=home.name, kind=home.kind, queued=queued, lanes=shown))
        if not charts:
            return None
        names = [each.name for each in series]
        return Timeline(start=self._start, end=self._end, steps=STEPS, series=names, charts=charts)

    def _stays(self) -> Steps[dict[Home, list[Stay]]]:
        found: dict[Home, list[Stay]] = {}
        for name, allocations in self._holdings.bought.items():
            home = Home(QUEUE, name)
            for bought in allocations:
                waited = bought.use["submitted"], bought.waited_until
                self._draw(self._queued[home], *waited, bought.use["nodes"])
                stays = found.setdefault(home, [])
                if bought.life and bought.life[0] < self._end and bought.life[1] > self._start:
                    (start, end), first = bought.life, first_stays(bought)
                    stays += [stay._replace(start=start, end=end) for stay in first]
                    stays += [stay._replace(end=None) for stay in bought.stays[len(first) :]]
                yield 1 + len(bought.stays) // 8
        for home, stays in self._holdings.by_hand.items():
            found[home] = [
                s for s in stays if s.start < self._end and (s.end or math.inf) > self._start
            ]
            yield 1 + len(stays) // 100
        return found

    def _step(self, time: float) -> float:
        return min(max((time - self._start) * self._scale, 0.0), STEPS)

    def _draw(self, curve: _Curve, start: float, end: float, amount: float) -> None:
        if end > start:
            curve.add(self._step(start), self._step(end), amount)


def _lane_counts(hosts: Mapping[Home, int]) -> dict[Home, int]:
    """Small queues get a lane for each host, and the others share what is left evenly."""
    counts, left = {}, _MOST_LANES
    for place, home in enumerate(sorted(hosts, key=lambda home: hosts[home])):
        counts[home] = min(hosts[home], max(left // (len(hosts) - place), 1))
        left -= counts[home]
    return counts


def _naturally(host: str) -> list[tuple[str, int]]:
    """So that n2 comes before n10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", host)]


def _shown(lane: _Lane, series: Sequence[_Series]) -> Lane:
    held = lane.held.values()
    layers = {n: each.curves[lane].values() for n, each in enumerate(series) if lane in each.curves}
    # Tasks with GPUs and tasks without may add up to more than the node.
    for step, parts in enumerate(zip(*layers.values(), strict=True)):
        if _NOTHING < held[step] < (whole := sum(parts)):
            for values in layers.values():
                values[step] *= held[step] / whole
    height = max(*held, *map(sum, zip(*layers.values(), strict=True)), _NOTHING)

    def shares(values: Sequence[float]) -> Iterator[float]:
        return (max(round(value / height, 4), 0.0) for value in values)

    return {
        "first": lane.first,
        "last": lane.last,
        "hosts": lane.hosts,
        "held": list(shares(held)),
        "layers": [(number, list(shares(values))) for number, values in layers.items()],
        "failures": sorted(lane.failures),
    }
