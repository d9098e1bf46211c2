"""The user's jobs, as squeue lists them."""

from typing import NamedTuple

from autoalloc.backends.base import BackendError, Listed
from autoalloc.backends.slurm.reasons import is_hopeless

_PENDING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_SUSPENDED = {"SUSPENDED", "STOPPED"}
_INTERRUPTED = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "REVOKED"}
_ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", *_INTERRUPTED}
_LONGEST_ESTIMATE = 300 * 86400  # Slurm says "in a year", or later, when it has no idea

# Without --all, jobs in hidden partitions would look ended.
_FORMAT = "%j|%i|%T|%S|%e|%N|%P|%q|%C|%Q|%a|%r"
SQUEUE = ("squeue", "--me", "--all", "--noheader", "--states=all", f"--format={_FORMAT}")


class Row(NamedTuple):
    name: str
    batch_id: str
    state: str
    start: str
    end: str
    nodes: str
    partition: str  # while it pends, all that it may start in
    qos: str
    cpus: str
    priority: str
    account: str
    reason: str  # free text, so it is last


def read_row(line: str) -> Row:
    fields = line.split("|", len(Row._fields) - 1)
    if len(fields) < len(Row._fields):
        raise BackendError(f"squeue printed an incomplete line: {line}")
    return Row(*("" if field == "(null)" else field.strip() for field in fields))


def read_listed(row: Row, now: float) -> Listed:
    token, batch_id, state = row[:3]
    reason = None if row.reason in ("", "None") else row.reason
    started, ended = (float(stamp) if stamp.isdecimal() else None for stamp in (row.start, row.end))
    if state in _PENDING:
        estimate = started if started and started < now + _LONGEST_ESTIMATE else None
        hopeless = is_hopeless(row.reason)
        return Listed(token, batch_id, "pending", reason, hopeless=hopeless, started=estimate)
    if state in _SUSPENDED:
        return Listed(token, batch_id, "suspended", started=started)
    if state not in _ENDED:
        # COMPLETING counts as running, as it does not tell yet how the job ended.
        return Listed(token, batch_id, "running", started=started)
    return Listed(
        token,
        batch_id,
        "ended",
        f"{state} ({reason})" if reason else state,
        interrupted=state in _INTERRUPTED,
        # A job that is cancelled while pending gets that moment as its start, but no nodes.
        started=None if started == ended and not row.nodes else started,
        ended=ended,
    )
