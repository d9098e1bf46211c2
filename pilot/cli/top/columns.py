"""The cells of each sort of row, and which columns a narrow screen does without."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pilot.cli.render import rows
from pilot.cli.render.allocations import ALLOCATION_HEADERS, allocation_row
from pilot.cli.render.table import BOLD, DIM, Line, Styled, cell_width, columns_of, state_cell
from pilot.model.job import RUNNING
from pilot.model.units import format_size
from pilot.protocol.views import AllocationView, FoundTask, JobView, QueueView, UseView, WorkerView

Cells = dict[str, object]  # by header; the last is the note

_UNKNOWN = "?"
_USE_HEADERS = {"cpus": ">CPUS", "mem": ">MEM", "gpu": ">GPUS", "gpu_mem": ">GPU MEM"}
# The columns that a narrow screen may leave out, the most wanted first.
_OPTIONAL = (
    *(">CPUS", ">GPUS", ">MEM", ">ENDED", ">GPU MEM", ">TASKS", "ENTRY", ">TIME", ">LEFT"),
    *(">EXIT", "NODES", ">NODES", ">WORKERS", "ALLOC", "BATCH_ID", "PROGRESS", ">ATTEMPT"),
    "CAMPAIGN",
)
_ENOUGH = 14  # cells of a long name, before another column has to go
_ENOUGH_OF_NOTE = 14
_GAP = 2


def use_cells(use: Mapping[str, Any] | None, *wholes: Mapping[str, Any]) -> Cells:
    """Each as `USED/WHOLE`. What has no GPU has no cells for one."""
    use = use or {}
    has_gpu = any(each.get("gpu") for each in (use, *wholes)) or use.get("gpu_mem")
    cells: Cells = dict.fromkeys(_USE_HEADERS.values())
    for key, header in _USE_HEADERS.items():
        if has_gpu or not key.startswith("gpu"):
            used = _UNKNOWN if use.get(key) is None else _figure(key, use[key], is_measured=True)
            rest = [f"/{_figure(key, each[key])}" for each in wholes if each.get(key) is not None]
            cells[header] = [Styled(used), Styled("".join(rest), DIM)]
    return cells


def _figure(key: str, value: float, is_measured: bool = False) -> str:
    if key.endswith("mem"):
        text = format_size(int(value))
        number = float(text[:-1])
        return f"{round(number, 1 if number < 100 else 0):g}{text[-1]}"
    if not is_measured:
        return f"{round(value, 2):g}"
    return f"{value:.{0 if value >= 100 else 2 if key == 'gpu' else 1}f}"


def _with_use(headers: Sequence[str], row: Sequence[object], use: Cells | None) -> Cells:
    *cells, note = zip((header.rstrip("?") for header in headers), row, strict=True)
    return dict([*cells, *(use or dict.fromkeys(_USE_HEADERS.values())).items(), note])


def job_cells(job: JobView, reserved: UseView | None) -> Cells:
    use = use_cells(job.get("use"), reserved or {}) if job["tasks"][RUNNING] else None
    *headers, notes = rows.job_headers(True)
    *cells, note = rows.job_row(job, True)
    return _with_use([*headers, "CAMPAIGN", notes], [*cells, job.get("campaign"), note], use)


def task_cells(task: FoundTask, has_name: bool) -> Cells:
    use = use_cells(task.get("use"), task["reserved"] or {}) if task["state"] == RUNNING else None
    cells = _with_use(rows.TASK_HEADERS, rows.task_row(task), use)
    return {"TASK": cells["TASK"], "NAME": task["name"], **cells} if has_name else cells


def workers_use(workers: Sequence[WorkerView]) -> Cells:
    """Used, reserved and offered, over these workers. A sum with an unknown part is unknown."""
    used: dict[str, float | None] = {}
    for key in _USE_HEADERS:
        parts = [
            (
                dict(worker.get("use") or {}).get(key),
                worker["gpus_used" if "gpu" in key else "tasks"],
            )
            for worker in workers
        ]
        known = [value for value, _ in parts if isinstance(value, int | float)]
        is_unknown = any(value is None and is_busy for value, is_busy in parts)
        used[key] = None if is_unknown else sum(known)
    reserved = {"cpus": _sum(workers, "cpus_used"), "gpu": _sum(workers, "gpus_used")}
    offered = {"cpus": _sum(workers, "cpus"), "mem": _sum(workers, "mem")}
    return use_cells(used, reserved, offered | {"gpu": _sum(workers, "gpus")})


def _sum(workers: Iterable[Mapping[str, Any]], key: str) -> float:
    return float(sum(worker[key] for worker in workers))


def worker_cells(worker: WorkerView) -> Cells:
    left = worker["time_left"]
    return {
        ">WORKER": worker["id"],
        "HOST": worker["host"],
        "STATE": state_cell(worker["state"]),
        "ALLOC": worker["allocation"] or ",".join(worker["allocs"]),
        ">TASKS": worker["tasks"],
        **workers_use([worker]),
        ">LEFT": None if left is None else rows.brief_duration(max(left, 0)),
        "NOTE": rows.one_line(worker["reason"]) or " ".join(worker["tags"]),
    }


def queue_cells(
    queue: QueueView, allocation: AllocationView | None, workers: Sequence[WorkerView]
) -> Cells:
    if allocation:
        row = allocation_row(allocation)
    else:
        name, note = Styled(queue["name"], BOLD), rows.first_line(queue["reason"])
        row = [name, state_cell(queue["state"]), " ", " ", len(workers) or None, " ", note]
    return _with_use(ALLOCATION_HEADERS, row, workers_use(workers) if workers else None)


class Table:
    """Its columns only ever widen, so that they stand still while rows scroll and change."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def lines(self, cells: Sequence[Cells], width: int) -> list[Line]:
        """The headers and a line for each row. A column that no row has filled is left out."""
        *headers, note = cells[0]
        for header in cells[0]:
            filled = [cell_width(row[header]) for row in cells if row[header] not in (None, "")]
            if filled:
                self._widths[header] = max(
                    self._widths.get(header, 0), len(header.lstrip(">")), *filled
                )
        widths = {header: self._widths[header] for header in headers if header in self._widths}
        # A note in red says why something is stuck, and matters more than any figure.
        is_alarm = any(isinstance(row[note], Styled) for row in cells)
        for_note = min(self._widths.get(note, 0), 30 if is_alarm else _ENOUGH_OF_NOTE)
        room = width - for_note + _GAP * (not for_note)
        widths = _narrowed(_chosen(widths, room), room)
        if note in self._widths:
            widths[note] = max(width - sum(widths.values()) - _GAP * len(widths), len(note))
        grid = (
            [row[header] or " " if header == note else row[header] for header in widths]
            for row in cells
        )
        return columns_of(widths, grid)


def _chosen(widths: Mapping[str, int], room: int) -> dict[str, int]:
    needs = {header: _least(header, width) + _GAP for header, width in widths.items()}
    kept = set(widths).difference(_OPTIONAL)
    for header in _OPTIONAL:
        if header in widths and sum(needs[each] for each in (*kept, header)) <= room:
            kept.add(header)
    return {header: width for header, width in widths.items() if header in kept}


def _least(header: str, width: int) -> int:
    """Figures and ids are never cut."""
    return width if header[0] == ">" or header == "TASK" else min(width, _ENOUGH)


def _narrowed(widths: Mapping[str, int], room: int) -> dict[str, int]:
    limit = max(room, 0)
    while True:
        found = {name: max(min(most, limit), _least(name, most)) for name, most in widths.items()}
        if limit <= _ENOUGH or sum(found.values()) + _GAP * len(found) <= room:
            return found
        limit -= 1
