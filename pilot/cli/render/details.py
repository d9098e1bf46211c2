"""What `pq show` prints."""

import shlex
import time
from collections.abc import Iterator

from pilot.cli.render.rows import (
    brief_duration,
    brief_size,
    counts_line,
    elapsed,
    one_line,
    use_cells,
)
from pilot.cli.render.table import BOLD, Line, Styled, state_cell, table_lines
from pilot.cli.render.terminal import printable
from pilot.model.options import spelled
from pilot.model.units import format_duration, format_size, signal_name
from pilot.protocol.views import AttemptView, Details, RequestView

_HEADERS = (
    ">ATTEMPT",
    "STATE",
    ">EXIT",
    "ALLOC",
    "NODES",
    "STARTED",
    ">TIME",
    ">CPU TIME",
    ">PEAK MEM",
)
_GPU_HEADERS = (">GPU TIME", ">GPU MEM")
_MOST_PARENTS = 12


def details_lines(view: Details) -> list[Line]:
    lines = [
        [
            Styled(label.ljust(11), BOLD),
            *([Styled(printable(value))] if isinstance(value, str) else value),
        ]
        for label, value in _fields(view)
        if value
    ]
    if view["attempts"]:
        has_gpus = any(attempt.get("gpus") for attempt in view["attempts"])
        headers = (*_HEADERS, *(_GPU_HEADERS if has_gpus else ()), "HAD", "REASON")
        lines += [[], *table_lines(headers, (_attempt_row(a, has_gpus) for a in view["attempts"]))]
    return lines


def _fields(view: Details) -> Iterator[tuple[str, str | Line | None]]:
    is_task = view["task"] is not None and view["array"] is not None
    yield ("Task", f"{view['job']}.{view['task']}") if is_task else ("Job", str(view["job"]))
    yield "Name", view["name"]
    yield "Campaign", view["campaign"]
    remarks = filter(None, (view["reason"], "on hold" * view["on_hold"]))
    yield "State", [state_cell(view["state"]), *(Styled(f" ({each})") for each in remarks)]
    if view["array"] is not None and not is_task:
        yield "Array", view["array"]
        yield "Tasks", counts_line(view["tasks"])
    yield "Submitted", _date(view["submitted"])
    yield "Begin", _date(view["begin"])
    yield "Command", shlex.join(view["command"]) or "Python function calls"
    yield "Entry", view["entry"]
    yield "Folder", view["cwd"]
    yield "Request", _as_options(view["request"])
    yield from (("Or", _as_options(request)) for request in view["alternatives"])
    yield "Using", _use(view)
    yield "Options", " ".join(word for each in view["options"].items() for word in _option(*each))
    for parent in view["parents"][:_MOST_PARENTS]:
        name = (
            f"job {parent['job']}"
            if parent["task"] is None
            else f"task {parent['job']}.{parent['task']}"
        )
        yield parent["kind"].replace("_", " ").capitalize(), f"{name} ({parent['state']})"
    if len(view["parents"]) > _MOST_PARENTS:
        yield "", "and more: see --json"


def _use(view: Details) -> str | None:
    latest = view["attempts"][-1] if view["attempts"] else None
    if (use := view.get("use")) is None:
        return None
    has_gpus = latest["gpus"] if latest else view["request"]["gpus"] or use["gpu_mem"] is not None
    labels = ("CPUs", "memory", "GPU", "GPU memory")
    cells = zip(labels, use_cells(use, bool(has_gpus)), strict=True)
    return ", ".join(f"{label} {cell.replace('?', 'unknown')}" for label, cell in cells if cell)


def _as_options(request: RequestView) -> str:
    mem = [request["mem"], *request["later_mem"]] if request["mem"] else []
    limits = [request["time"], *request["later_time"]] if request["time"] else []
    options = {
        "alloc": ",".join(request["alloc"]),
        "nodes": request["nodes"] if request["nodes"] > 1 or request["cpus"] is None else None,
        "cpus": request["cpus"],
        "gpus": request["gpus"],
        "mem": ",".join(map(format_size, mem)),
        "time": ",".join(map(format_duration, limits)),
        "min_time": request["min_time"] and format_duration(request["min_time"]),
        "resources": request["resources"],
        "tags": ",".join(request["tags"]),
        "not_tags": ",".join(request["not_tags"]),
    }
    return " ".join(word for each in options.items() if each[1] for word in _option(*each))


def _option(keyword: str, value: object) -> list[str]:
    if isinstance(value, dict):
        return [word for name, each in value.items() for word in _option(keyword, f"{name}={each}")]
    if keyword == "grace" and isinstance(value, float):
        value = format_duration(value)
    return [spelled(keyword)] if value is True else [spelled(keyword), shlex.quote(str(value))]


def _attempt_row(attempt: AttemptView, has_gpus: bool) -> list[object]:
    reason = None if attempt["reason"] == "continue" else attempt["reason"]
    return [
        attempt["attempt"],
        state_cell(attempt["state"]),
        signal_name(attempt["signal"]) if attempt["signal"] else attempt["exit_code"],
        attempt["alloc"],
        ",".join(attempt["nodes"]),
        _date(attempt["started"]),
        elapsed(attempt["started"], attempt["ended"]),
        None if attempt["cpu_time"] is None else brief_duration(attempt["cpu_time"]),
        format_size(attempt["peak_mem"]) if attempt["peak_mem"] else None,
        *(_gpu_cells(attempt) if has_gpus else ()),
        _had(attempt["request"]),
        ": ".join(filter(None, (reason, one_line(attempt["message"])))) or None,
    ]


def _gpu_cells(attempt: AttemptView) -> list[str | None]:
    if not attempt["gpus"]:
        return [None, None]
    seconds = attempt["gpu_time"]
    return [
        "?" if seconds is None else brief_duration(seconds),
        brief_size(attempt["peak_gpu_mem"]),
    ]


def _had(request: RequestView | None) -> str | None:
    return request and _as_options({**request, "alloc": (), "later_mem": (), "later_time": ()})


def _date(when: float | None) -> str | None:
    return None if when is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
