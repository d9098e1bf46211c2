"""The one screen that `pq status` prints, and with whose parts `pq top` opens."""

import time
from collections.abc import Sequence
from itertools import zip_longest

from pilot.cli.render.bars import use_bar
from pilot.cli.render.rows import (
    allocation_note,
    brief_duration,
    counts_line,
    first_line,
    job_headers,
    job_row,
    one_line,
)
from pilot.cli.render.table import BOLD, DIM, RED, Line, Styled, cropped, state_cell, table_lines
from pilot.cli.render.terminal import printable
from pilot.model.job import FAILED
from pilot.protocol.views import JobView, QueueView, Status

NO_JOBS = "No jobs yet. Try `pq submit -- hostname`."

_MOST_WARNINGS = 4
_QUEUE_HEADERS = ("QUEUE", "STATE", "BACKEND", ">RUNNING", ">PENDING", ">NODES", "NOTE")
_TABLE_FRAME = 2  # a blank line and the headers


def overview(status: Status, height: int, width: int | None) -> list[Line]:
    """The screen's lines. Without a terminal's `width`, nothing is cut and no bar is drawn."""
    lines = summary_lines(status, bars=width is not None) + warning_lines(status["warnings"], width)
    room = height - len(lines)
    jobs_want = _TABLE_FRAME + len(status["recent"])
    lines += queue_lines(status["queues"], max(room // 2, room - jobs_want), width)
    lines += _jobs(status, height - len(lines), width)
    return lines if width is None else [cropped(line, width) for line in lines]


def summary_lines(status: Status, bars: bool) -> list[Line]:
    server, workers = status["server"], status["workers"]
    up = brief_duration(max(time.time() - server["started"], 1))
    capacity = [Styled(f"{workers['count']:,.0f}" if workers["count"] else "none")]
    for label, kind in (("CPUs", "cpus"), ("GPUs", "gpus")):
        if total := workers[kind]:
            used = workers[f"{kind}_used"]
            capacity.append(Styled(f"   {label} "))
            capacity += [*use_bar(used, total, 12), Styled(" ")] if bars else []
            capacity.append(Styled(f"{round(used, 2):g}/{total:g}"))
    rows = {
        "Server": [Styled(printable(f"pq {server['version']} on {server['host']}, up {up}"))],
        "Jobs": counts_line(status["jobs"]),
        "Tasks": counts_line(status["tasks"]),
        "Workers": capacity,
    }
    return [[Styled(label.ljust(9), BOLD), *line] for label, line in rows.items()]


def queue_lines(queues: Sequence[QueueView], room: int, width: int | None) -> list[Line]:
    if not queues:
        return []
    shown = list(queues)
    if len(shown) > room - _TABLE_FRAME:
        shown.sort(key=lambda queue: (queue["state"] != "paused", not queue["allocations"]))
        del shown[max(room - _TABLE_FRAME - 1, 1) :]
    table = table_lines(_QUEUE_HEADERS, map(_queue_row, shown), width)
    return [[], *table, *_more(len(queues) - len(shown), "pq alloc list")]


def _queue_row(queue: QueueView) -> list[object]:
    running = [a for a in queue["allocations"] if a["started"] is not None]
    pending = [a for a in queue["allocations"] if a["started"] is None]
    suspended = sum(allocation["state"] == "suspended" for allocation in running)
    notes = [*map(allocation_note, pending), f"{suspended} suspended" if suspended else None]
    return [
        queue["name"],
        state_cell(queue["state"]),
        queue["backend"],
        len(running) or None,
        len(pending) or None,
        sum(allocation["nodes"] for allocation in running) or None,
        first_line(queue["reason"]) or next(filter(None, notes), None),
    ]


def _jobs(status: Status, room: int, width: int | None) -> list[Line]:
    total, shown = sum(status["jobs"].values()), status["recent"]
    if not shown:
        return [[], [Styled(NO_JOBS, DIM)]]
    if total > min(len(shown), room - _TABLE_FRAME):
        shown = _most_telling(shown, max(room - _TABLE_FRAME - 1, 1))
    bars = width is not None and width >= 80
    table = table_lines(job_headers(bars), (job_row(job, bars) for job in shown), width)
    hidden = total - len(shown)
    if failed := status["jobs"][FAILED] - sum(job["state"] == FAILED for job in shown):
        text = f"and {hidden:,} more, of which {failed:,} failed: see `pq jobs --state failed`"
        return [[], *table, [Styled(text, DIM)]]
    return [[], *table, *_more(hidden, "pq jobs")]


def _most_telling(jobs: Sequence[JobView], rows: int) -> list[JobView]:
    """Stuck and failed jobs share the rows, and leave a few to unended ones. The order is kept."""
    stuck = [job for job in jobs if job["stuck"]]
    failed = [job for job in jobs if job["tasks"][FAILED] and not job["stuck"]]
    troubled = [job for pair in zip_longest(failed, stuck) for job in pair if job]
    others = [job for job in jobs if not (job["stuck"] or job["tasks"][FAILED])]
    kept = min(sum(job["ended"] is None for job in others), rows // 4)
    chosen = {job["id"] for job in [*troubled[: rows - kept], *others][:rows]}
    return [job for job in jobs if job["id"] in chosen]


def _more(count: int, command: str) -> list[Line]:
    return [[Styled(f"and {count:,} more: see `{command}`", DIM)]] if count > 0 else []


def warning_lines(warnings: Sequence[str], width: int | None) -> list[Line]:
    """The warnings' lines. They are wrapped, not cut, since each ends with what to do next."""
    import textwrap

    lines: list[Line] = [[]] if warnings else []
    for warning in warnings[:_MOST_WARNINGS]:
        text = printable(one_line(warning) or "")
        pieces = textwrap.wrap(text, max(width - 2, 20), max_lines=3) if width else [text]
        lines += [[Styled("  " if n else "! ", RED), Styled(p)] for n, p in enumerate(pieces)]
    return lines + _more(len(warnings) - _MOST_WARNINGS, "pq status --json")
