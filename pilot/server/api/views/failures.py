"""Why a task failed, and what would let it succeed."""

from collections.abc import Iterator

from pilot.model.units import format_duration, format_size, signal_name
from pilot.protocol import messages as m
from pilot.protocol.views import Explanation
from pilot.server.entities.job import Job
from pilot.server.state import State
from pilot.server.store.records import Outcome

_TAIL_LINES = 20
_REMEDIES = {
    m.TIMEOUT: "Submit it again with a longer --time.",
    m.MEMORY: "Submit it again with more --mem.",
}


def of_array(state: State, job: Job, answer: Explanation) -> list[str]:
    lines = []
    for task, outcome in (
        state.reader.first_failure(job.id, job.round).items() if job.failed else ()
    ):
        lines.append(f"Task {job.id}.{task} {of_task(state, job, task, outcome, answer)}")
        if job.failed > 1:
            answer["hints"].append(f"`pq tasks {job.id} --state failed` lists the other failures.")
    return lines


def where(outcome: Outcome) -> str:
    hosts = ", ".join(outcome.nodes[:4]) + (" and more" if len(outcome.nodes) > 4 else "")
    notes = [f"queue {outcome.alloc}"] if outcome.alloc else []
    notes += [f"attempt {outcome.attempt}"] if outcome.attempt > 1 else []
    return f" on {hosts}" + (f" ({', '.join(notes)})" if notes else "")


def of_task(state: State, job: Job, task: int, outcome: Outcome, answer: Explanation) -> str:
    request = outcome.request or job.template.value.request
    how, cause = f"reason {outcome.reason}", outcome.message
    if outcome.reason == m.EXIT:
        how = f"exit code {outcome.exit_code}"
        if outcome.signal:
            how = f"signal {signal_name(outcome.signal).removeprefix('signal ')} ({how})"
    elif outcome.reason == m.TIMEOUT and not cause:
        cause = f"It reached its --time of {format_duration(request.time or 0.0)}"
    elif outcome.reason == m.MEMORY and not cause:
        peak, limit = format_size(outcome.peak_mem or 0), format_size(request.mem)
        cause = f"It used {peak}, over its --mem of {limit}"
    if tail := (outcome.stderr_tail or "").strip("\n").splitlines()[-_TAIL_LINES:]:
        answer["details"].append("\n  ".join(["The end of its stderr:", *tail]))
    if not job.template.value.interpreter:
        answer["hints"] += _next_steps(job, task, outcome)
    sentence = f" {cause[0].upper()}{cause[1:].rstrip('.')}." if cause else ""
    return f"failed{where(outcome)} with {how}.{sentence}"


def _next_steps(job: Job, task: int, outcome: Outcome) -> Iterator[str]:
    if outcome.stderr_tail:
        target = f"{job.id}.{task}" if job.is_array else job.id
        yield f"`pq logs {target} --stderr` shows all of it."
    if outcome.reason == m.LAUNCH and " " in job.record.command[0]:
        yield "No shell is involved: give the command as separate words, or as `sh -c '...'`."
    else:
        yield _REMEDIES.get(outcome.reason or "") or f"`pq retry {job.id}` runs it again."
