"""The cells of each sort of row, and which columns a narrow screen does without."""

from collections.abc import Container, Mapping, Sequence
from typing import Literal

from pilot.cli.render import rows
from pilot.cli.render.allocations import ALLOCATION_HEADERS, allocation_row
from pilot.cli.render.table import BOLD, DIM, Line, Styled, cell_width, columns_of, state_cell
from pilot.model.job import RUNNING
from pilot.protocol.views import AllocationView, FoundTask, JobView, QueueView, UseView, WorkerView

Cells = dict[str, object]  # by header; the last is the note

_Figure = Literal["cpus", "mem", "gpu", "gpu_mem"]

_UNKNOWN = UseView(cpus=None, mem=None, gpu=None, gpu_mem=None)
_USE_HEADERS: dict[_Figure, str] = {
    "cpus": ">CPUS",
    "mem": ">MEM",
    "gpu": ">GPUS",
    "gpu_mem": ">GPU MEM",
}
# The columns that a narrow screen may leave out, the most wanted first.
_OPTIONAL = (
    *(">CPUS", ">GPUS", ">MEM", ">ENDED", ">GPU MEM", ">TASKS", "ENTRY", ">TIME", ">LEFT"),
    *(">EXIT", "NODES", ">NODES", ">WORKERS", "ALLOC", "BATCH_ID", "PROGRESS", ">ATTEMPT"),
    "CAMPAIGN",
)
_ENOUGH = 14  # cells of a long name, before another column has to go
_ENOUGH_OF_NOTE = 14
_GAP = 2


def _use_cells(use: UseView | None, *wholes: UseView | None, partly: Container[str] = ()) -> Cells:
    """Each as `USED/WHOLE`. The figures named in `partly` lack some of their parts."""
    use, known = use or _UNKNOWN, list(filter(None, wholes))
    has_gpus = any(each["gpu"] or each["gpu_mem"] for each in (use, *known))
    cells: Cells = dict.fromkeys(_USE_HEADERS.values())
    for key, used in zip(_USE_HEADERS, rows.use_cells(use, has_gpus), strict=True):
        if used:
            rest = (f"/{_whole(key, value)}" for each in known if (value := each[key]) is not None)
            cells[_USE_HEADERS[key]] = [
                Styled(used + "+" * (key in partly)),
                Styled("".join(rest), DIM),
            ]
    return cells


def _whole(key: _Figure, value: float) -> str:
    return {"cpus": f"{value:.0f}", "gpu": f"{value:.0%}"}.get(key) or rows.brief_size(int(value))


def _with_use(headers: Sequence[str], row: Sequence[object], use: Cells | None) -> Cells:
    """A row of another command's table, with these cells of use in place of its own."""
    pairs = zip(headers, row, strict=True)
    *cells, note = (
        (name.rstrip("?"), cell) for name, cell in pairs if name not in rows.USE_HEADERS
    )
    return dict([*cells, *(use or dict.fromkeys(_USE_HEADERS.values())).items(), note])


def job_cells(job: JobView, reserved: UseView | None) -> Cells:
    use = _use_cells(job.get("use"), reserved) if job["tasks"][RUNNING] else None
    *headers, notes = rows.job_headers(True)
    *cells, note = rows.job_row(job, True)
    return _with_use([*headers, "CAMPAIGN", notes], [*cells, job.get("campaign"), note], use)


def task_cells(task: FoundTask, has_name: bool) -> Cells:
    use = _use_cells(task.get("use"), task["reserved"]) if task["state"] == RUNNING else None
    if task["state"] == RUNNING:
        task = {**task, "message": None}  # it tells of the attempt before, as its `why` does
    cells = _with_use(rows.TASK_HEADERS, rows.task_row(task), use)
    return {"TASK": cells["TASK"], "NAME": task["name"], **cells} if has_name else cells


def workers_use(workers: Sequence[WorkerView]) -> Cells:
    """Used, reserved and offered, over these workers."""
    used, partly = _UNKNOWN.copy(), []
    for key in _USE_HEADERS:
        busy = [w for w in workers if (w["gpus_used"] if "gpu" in key else w["tasks"])]
        known = [part for w in busy if (part := (w.get("use") or _UNKNOWN)[key]) is not None]
        if known or not busy:
            used[key] = sum(known)
            partly += [key] * (len(known) < len(busy))
    reserved, offered = _UNKNOWN.copy(), _UNKNOWN.copy()
    reserved["cpus"] = sum(worker["cpus_used"] for worker in workers)
    reserved["gpu"] = sum(worker["gpus_used"] for worker in workers)
    offered["cpus"] = sum(worker["cpus"] for worker in workers)
    offered["gpu"] = sum(worker["gpus"] for worker in workers)
    offered["mem"] = sum(worker["mem"] for worker in workers)
    return _use_cells(used, reserved, offered, partly=partly)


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
