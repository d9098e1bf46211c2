"""Reads the jobs in the text of `qstat -f`."""

import calendar
import re
import time
from collections.abc import Sequence

from autoalloc.backends.base import BackendError, Listed
from autoalloc.backends.host import Completed
from autoalloc.backends.pbs.records import Record, blocks

UTC = {"TZ": "UTC0"}  # qstat prints times without a zone

_GONE = re.compile(r"Unknown Job Id(?: Error)? *(\d*)|(\d+)\S* Job has finished")
_HOPELESS = re.compile(r"Can Never Run|too many failed attempts", re.IGNORECASE)
_PENDING = ("Q", "H", "W", "T", "M")
_SUSPENDED = ("S", "U")
_FINISHED_ELSEWHERE = "92"  # the substate of a job that moved to another server, and ended there

_LIMITS = {-24: "ncpus", -25: "ncpus", -26: "vmem", -27: "mem", -28: "cput", -29: "walltime"}
_INTERRUPTIONS = {
    -4: "its node restarted",
    -11: "preempted",
    -14: "a node was lost",
    -20: "its first node was lost",
}
_SIGNALLED = 256
_DELETED = "91"  # a substate
UNROUTED = "no destination of its routing queue took it"


def read_jobs(done: Completed, asked: Sequence[str]) -> dict[str, Record]:
    """The listed jobs by id. qstat's exit code is no guide, so it must mention all of `asked`."""
    # An attribute's first value counts: a variable may hold lines that look like attributes.
    found = ((name, dict(reversed(pairs))) for name, pairs in blocks(done.stdout, "Job Id: "))
    jobs: dict[str, Record] = {
        batch_id: job for batch_id, job in found if "Job_Name" in job and "job_state" in job
    }
    # Wrappers that cache the listing say this on stdout, and may not say of which job.
    said = _GONE.findall(f"{done.stderr}\n{done.stdout}")
    gone = {unknown or finished for unknown, finished in said}
    answered = {_number(batch_id) for batch_id in jobs} | gone
    if done.code < 0 or not ("" in gone or answered.issuperset(map(_number, asked))):
        raise BackendError(done.stderr.strip() or "qstat gave an incomplete listing")
    return jobs


def _number(batch_id: str) -> str:
    return batch_id.partition(".")[0]


def hosts_of(job: Record) -> list[str]:
    """From `exec_host = a/0*4+a/1+b/0*2`."""
    parts = filter(None, job.get("exec_host", "").split("+"))
    return list(dict.fromkeys(part.partition("/")[0] for part in parts))


def zone_offset(job: Record, submitted: float) -> float:
    """How far the listing's dates are from UTC. A cached one ignores the caller's TZ."""
    offset = round(((_moment(job.get("ctime")) or submitted) - submitted) / 900) * 900
    return offset if abs(offset) <= 14 * 3600 else 0


def listed(batch_id: str, job: Record, offset: float = 0) -> Listed:
    def moment(*names: str) -> float | None:
        found = _moment(next(filter(None, map(job.get, names)), None))
        return found and found - offset

    token, state, comment = job["Job_Name"], job["job_state"], job.get("comment")
    started = moment("stime")
    if state == "F" or (state == "M" and job.get("substate") == _FINISHED_ELSEWHERE):
        ended = moment("obittime", "mtime")
        if _was_dropped(job):
            return Listed(token, batch_id, "ended", comment or UNROUTED, ended=ended, rejected=True)
        reason, interrupted = _ending(job)
        return Listed(
            token, batch_id, "ended", reason, interrupted=interrupted, started=started, ended=ended
        )
    if state in _PENDING:
        return Listed(
            token,
            batch_id,
            "pending",
            comment or ("held" if state == "H" else None),
            hopeless=bool(_HOPELESS.search(comment or "")),
            started=moment("estimated.start_time"),
        )
    return Listed(
        token, batch_id, "suspended" if state in _SUSPENDED else "running", started=started
    )


def _was_dropped(job: Record) -> bool:
    """True if PBS ended it unstarted, by itself. Only an execution queue sets `etime`."""
    has_trace = any(name in job for name in ("stime", "etime", "Exit_status", "depend"))
    return job["job_state"] == "F" and job.get("substate") != _DELETED and not has_trace


def _ending(job: Record) -> tuple[str, bool]:
    """How a job ended, and whether it was interrupted from outside."""
    status = job.get("Exit_status", "")
    if job.get("substate") == _DELETED or not re.fullmatch(r"-?\d+", status):
        return "deleted", True
    code = int(status)
    if code in _LIMITS:
        return f"exceeded its {_LIMITS[code]}", False
    if code in _INTERRUPTIONS:
        return _INTERRUPTIONS[code], True
    if code < 0:
        return f"PBS could not run it (Exit_status {code}): {job.get('comment', '')}", False
    if code > _SIGNALLED:
        return f"killed by signal {code - _SIGNALLED}", True
    return f"exit code {code}" if code else "finished", False


def _moment(text: str | None) -> float | None:
    try:
        return calendar.timegm(time.strptime(text or "", "%a %b %d %H:%M:%S %Y"))
    except ValueError:
        return None
