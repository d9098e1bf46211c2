"""The server's views as the cells of tables."""

import time
from collections.abc import Mapping

from pilot.cli.render.bars import task_bar
from pilot.cli.render.table import RED, Line, Styled, state_cell
from pilot.model.job import ENDED_STATES, FAILED, RUNNING, STATES, WAITING
from pilot.model.units import format_duration, format_size, signal_name
from pilot.protocol.views import AllocationView, JobView, TaskView, UseView

_BAR_WIDTH = 14
_ENTRY_WIDTH = 60
_UNKNOWN = "?"
_PROGRESS = 3  # the bar's column


def brief_duration(seconds: float) -> str:
    """A duration rounded to two units, such as `2h30m`."""
    step = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1 if seconds >= 1 else 0.1
    return format_duration(round(seconds / step) * step)


def elapsed(started: float | None, ended: float | None) -> str | None:
    return None if started is None else brief_duration(max((ended or time.time()) - started, 0))


def first_line(text: str | None) -> str | None:
    """The first line of a text, such as a queue's reason that goes on with the end of a log."""
    return one_line(text and text.strip().partition("\n")[0])


def one_line(text: str | None) -> str | None:
    return " ".join(text.split()) if text else None


def counts_line(counts: Mapping[str, int]) -> Line:
    """Counts by state, such as `3 running, 12 finished`."""
    line: Line = []
    for state in STATES:
        if counts.get(state):
            line += [Styled(f"{counts[state]:,} "), state_cell(state), Styled(", ")]
    return line[:-1] or [Styled("none")]


def job_headers(bars: bool) -> list[str]:
    headers = [">JOB", "NAME", "STATE", ">ENDED", "ALLOC", ">TIME", "NOTE"]
    if bars:
        headers.insert(_PROGRESS, "PROGRESS")
    return headers


def job_row(job: JobView, bars: bool) -> list[object]:
    tasks = job["tasks"]
    row: list[object] = [
        job["id"],
        job["name"],
        state_cell(job["state"]),
        f"{sum(tasks[state] for state in ENDED_STATES)}/{sum(tasks.values())}",
        ",".join(job["alloc"]),
        _time_run(job),
        _job_note(job),
    ]
    if bars:
        row.insert(_PROGRESS, task_bar(tasks, _BAR_WIDTH))
    return row


def _time_run(job: JobView) -> str | None:
    if (seconds := job.get("run_time")) is None:  # as from an older server
        return elapsed(job["started"], job["ended"])
    return brief_duration(seconds)


def _job_note(job: JobView) -> object:
    if job["stuck"]:
        return Styled(f"cannot run: see `pq why {job['id']}`", RED)
    if job.get("on_hold"):
        return "on hold"
    if job["ended"] is None and (left := (job.get("begin") or 0.0) - time.time()) > 0:
        return f"begins in {brief_duration(max(left, 1))}"
    if parents := job["waits_for"]:
        more = f" and {len(parents) - 1:,} more" if len(parents) > 1 else ""
        return f"after job {parents[0]}{more}"
    is_idle = job.get("open") and not (job["tasks"][WAITING] or job["tasks"][RUNNING])
    if sum(job["tasks"].values()) == 1 and not is_idle:
        return job["reason"]
    counts = [f"{job['tasks'][s]:,} {s}" for s in (RUNNING, FAILED) if job["tasks"][s]]
    return ", ".join([*counts, "open for more calls"] if is_idle else counts) or job["reason"]


USE_HEADERS = (">CPU USE?", ">MEM USE?", ">GPU USE?", ">GPU MEM?")


def use_cells(use: UseView | None, has_gpus: bool) -> list[str | None]:
    """Empty where nothing runs, and `?` for what is unknown."""
    if use is None:
        return [None] * len(USE_HEADERS)
    cpus, mem, gpu, gpu_mem = use["cpus"], use["mem"], use["gpu"], use["gpu_mem"]
    cells = [_UNKNOWN if cpus is None else f"{cpus:.1f}", brief_size(mem)]
    gpu_cells = [_UNKNOWN if gpu is None else f"{gpu:.0%}", brief_size(gpu_mem)]
    return [*cells, *(gpu_cells if has_gpus else (None, None))]


def brief_size(size: int | None) -> str:
    """A size in two or three digits, such as `2.1G` or `340M`."""
    if size is None:
        return _UNKNOWN
    unit = 1024 ** max((size.bit_length() - 1) // 10, 0)
    return (
        format_size(round(round(size / unit, 1 if size < 10 * unit else 0) * unit)) if size else "0"
    )


TASK_HEADERS = (
    *("TASK", "STATE", ">EXIT", ">ATTEMPT", "ALLOC", "NODES", ">TIME"),
    *(*USE_HEADERS, "ENTRY?", "REASON"),
)


def task_row(task: TaskView) -> list[object]:
    reason = ": ".join(filter(None, (task["reason"], one_line(task["message"]))))
    return [
        f"{task['job']}.{task['task']}",
        state_cell(task["state"]),
        signal_name(task["signal"]) if task["signal"] else task["exit_code"],
        task["attempt"] or None,
        task["alloc"],
        ",".join(task["nodes"]),
        elapsed(task["started"], task["ended"]),
        *use_cells(task.get("use"), bool(task.get("gpus"))),  # an older server has neither
        _shortened(task.get("entry")),
        reason or None,
    ]


def _shortened(entry: str | None) -> str | None:
    """It keeps the end, in which paths differ."""
    return (
        entry if entry is None or len(entry) <= _ENTRY_WIDTH else f"...{entry[3 - _ENTRY_WIDTH :]}"
    )


def allocation_note(allocation: AllocationView) -> str | None:
    parts = [one_line(allocation["reason"])]
    if allocation["started"] is None and allocation["ended"] is None:
        wait = (allocation["estimated_start"] or 0) - time.time()
        parts.append(f"expected in {brief_duration(wait)}" if wait > 0 else None)
    return ", ".join(filter(None, parts)) or None
