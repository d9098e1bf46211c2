"""The rows of queues and of hand-started workers, and where their time went."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from pilot.model.units import total
from pilot.protocol.report import (
    PART,
    QUEUE,
    WORKERS,
    AllocationRow,
    BusyHours,
    Phases,
    Row,
)
from pilot.protocol.views import total_hours
from pilot.server.api.report.holdings import Bought, Holdings, Home, Stay
from pilot.server.api.report.window import HOUR, Window
from pilot.server.jobs.attempts import Source
from pilot.server.jobs.costs import Cost

_SHOWN_ALLOCATIONS = 8


def cost_row(
    kind: str, name: str | None, cost: Cost, cores: float | None = None, gpus: float | None = None
) -> Row:
    """`cores` and `gpus` are the hours that were paid, if that is known."""
    return {
        "kind": kind,
        "name": name,
        "node_hours": None,
        "core_hours": _busy_hours(cores, cost.cores, cost.measured_cores, cost.busy_cores),
        "gpu_hours": _busy_hours(gpus, cost.gpus, cost.measured_gpus, cost.busy_gpus),
    }


def _busy_hours(paid: float | None, used: float, measured: float, busy: float) -> BusyHours:
    return {
        "paid": paid,
        "idle": None if paid is None else max(paid - used / HOUR, 0.0),
        "used": used / HOUR,
        "measured": measured / HOUR,
        "busy": busy / HOUR if measured else None,
    }


class QueueRows:
    def __init__(self, holdings: Holdings, costs: Mapping[Source, Cost], window: Window) -> None:
        self.gpu_seconds_of_no_job = 0.0
        self.unknown_ends = 0  # hand-started workers that were there, nobody knows for how long
        self._holdings, self._window = holdings, window
        self._costs: dict[Home, dict[str | None, Cost]] = defaultdict(lambda: defaultdict(Cost))
        for source, cost in costs.items():
            self._costs[holdings.home(source)][source[0]].add(cost)

    def of_some_jobs(self) -> list[Row]:
        """What was paid belongs to no job, so it is left out."""
        homes = sorted(self._costs, key=_order)
        return [row for home in homes for row in self._with_parts(home, self._row(home))]

    def of_everything(self, has_old_attempts: bool) -> list[Row]:
        bought = self._holdings.bought
        homes = dict.fromkeys(Home(QUEUE, name) for name in bought)
        homes |= dict.fromkeys(sorted({*self._costs, *self._holdings.by_hand}, key=_order))
        rows = []
        for home in homes:
            if home.kind == QUEUE and home.name in bought:
                rows.append(self._of_queue(home, bought[home.name]))
            elif row := self._of_workers(home, has_old_attempts):
                rows += self._with_parts(home, row)
        return rows

    def _row(self, home: Home, cores: float | None = None, gpus: float | None = None) -> Row:
        return cost_row(home.kind, home.name, self._cost(home), cores, gpus)

    def _cost(self, home: Home) -> Cost:
        whole = Cost()
        for cost in self._costs.get(home, {}).values():
            whole.add(cost)
        return whole

    def _with_parts(self, home: Home, row: Row) -> Iterator[Row]:
        yield row
        parts = self._costs.get(home, {})
        for name in sorted(parts, key=str) if parts.keys() - {home.name} else ():
            yield cost_row(PART, name, parts[name])

    def _of_queue(self, home: Home, allocations: Sequence[Bought]) -> Row:
        cost = self._cost(home)
        self._holdings.settle_gpu_use(home.name or "", cost.gpus)
        gpus = total_hours(each.use["gpu_hours"] for each in allocations)
        unexplained = max(gpus["used"] * HOUR - cost.gpus, 0.0)
        self.gpu_seconds_of_no_job += unexplained
        cost.gpus += unexplained
        paid = total(map(_core_hours, allocations))
        row = cost_row(home.kind, home.name, cost, paid, gpus["paid"])
        row["node_hours"] = total_hours(each.use["node_hours"] for each in allocations)
        return row

    def _of_workers(self, home: Home, has_old_attempts: bool) -> Row | None:
        window, stays = self._window, self._holdings.by_hand.get(home, [])
        is_in_doubt = has_old_attempts and home in self._costs
        unknown = sum(s.end is None and (is_in_doubt or s.start >= window.since) for s in stays)
        self.unknown_ends += unknown
        known = [(s, window.overlap(s.start, s.end) / HOUR) for s in stays if s.end is not None]
        if unknown or not known:
            return self._row(home) if unknown or home in self._costs else None
        cores = sum(stay.cpus * hours for stay, hours in known)
        return self._row(home, cores, sum(stay.gpus * hours for stay, hours in known))


def _order(home: Home) -> tuple[str, str]:
    return home.kind, home.name or ""


def _core_hours(bought: Bought) -> float | None:
    paid, stays = bought.use["node_hours"]["paid"], bought.stays
    cpus = sum(stay.cpus for stay in stays) / len(stays) if stays else bought.cpus
    return paid and (None if cpus is None else paid * cpus)


def first_stays(bought: Bought) -> list[Stay]:
    """One for each node on which a worker has joined. Later workers have replaced these."""
    return bought.stays[: bought.use["nodes"]] if bought.life else []


def phases(rows: Sequence[Row], holdings: Holdings, window: Window) -> Iterator[Phases]:
    for row in rows:
        cores, nodes = row["core_hours"], row["node_hours"]
        found: Phases = {
            "name": row["name"],
            "kind": row["kind"],
            "queued": 0.0,
            "starting": 0.0,
            "running": cores["used"],
            "idle": cores["idle"] or 0.0,
            "usual_wait": None,
            "usual_start": None,
        }
        if nodes and (allocations := holdings.bought[row["name"] or ""]):
            _note_delays(found, allocations, window)
            found["starting"] = min(found["starting"], nodes["idle"])
            found["running"], found["idle"] = nodes["used"], nodes["idle"] - found["starting"]
            yield found
        elif row["kind"] == WORKERS and cores["paid"]:
            yield found


def _note_delays(found: Phases, allocations: Sequence[Bought], window: Window) -> None:
    waits, starts = [], []
    for bought in allocations:
        nodes, submitted = bought.use["nodes"], bought.use["submitted"]
        found["queued"] += nodes * window.overlap(submitted, bought.waited_until) / HOUR
        if bought.life:
            start, end = bought.life
            joined = [min(stay.start, end) for stay in first_stays(bought)]
            never = (nodes - len(joined)) * window.overlap(start, end)
            found["starting"] += (never + sum(window.overlap(start, t) for t in joined)) / HOUR
            waits.append(max(start - submitted, 0.0))
            starts += [max(time - start, 0.0) for time in joined]
    found["usual_wait"] = median(waits) if waits else None
    found["usual_start"] = median(starts) if starts else None


def idlest_allocations(holdings: Holdings) -> list[AllocationRow]:
    every = (each for allocations in holdings.bought.values() for each in allocations)
    chosen = heapq.nlargest(_SHOWN_ALLOCATIONS, every, lambda each: each.use["node_hours"]["idle"])
    return [
        {
            "id": each.use["id"],
            "batch_id": each.use["batch_id"],
            "nodes": each.use["nodes"],
            "state": each.use["state"],
            "reason": each.use["reason"],
            "waited": max(each.waited_until - each.use["submitted"], 0.0),
            "started": each.use["started"],
            "node_hours": each.use["node_hours"],
        }
        for each in chosen
    ]
