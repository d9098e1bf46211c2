"""What is said beside a task's output."""

from pilot.model.job import DISCARD
from pilot.output.attempt_reader import Origin
from pilot.output.attempts import NOBODY
from pilot.protocol.views import OutputView


def discard_note(view: OutputView, stderr: bool) -> str | None:
    if (view["stderr"] if stderr else view["stdout"]) != DISCARD:
        return None
    stream = "stderr" if stderr else "stdout"
    return f"Job {view['job']} has `--{stream} {DISCARD}`, so that output is not kept."


def origin_mark(view: OutputView, origin: Origin | None) -> str:
    return f"--- {_label(view, origin)} ---"


def _label(view: OutputView, origin: Origin | None) -> str:
    job = view["job"]
    if origin is None:
        return f"Other tasks of job {job}"
    task, first, last = origin
    who = f"Task {job}.{task}" if view["array"] and task is not None else f"Job {job}"
    if last == NOBODY:
        return f"Not from {who.lower()}, but in its file"
    if first in (last, NOBODY) and (first or last == 1):
        return f"{who}, attempt {last}"
    return f"{who}, attempts {max(first, 1)} to {last}"
