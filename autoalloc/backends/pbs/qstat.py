"""Reads the text of `qstat -f`. Its JSON is invalid in some releases and drops jobs in others."""

import calendar
import re
import time
from collections.abc import Mapping, Sequence

from autoalloc.backends.base import BackendError, Listed
from autoalloc.backends.host import Completed

UTC = {"TZ": "UTC0"}  # qstat prints times without a zone

_GONE = re.compile(r"Unknown Job Id (\d+)|(\d+)\S* Job has finished")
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


def read_listing(done: Completed, asked: Sequence[str]) -> list[Listed]:
    """The listed jobs. qstat's exit code is no guide, so it must mention every id in `asked`."""
    jobs = _read_jobs(done.stdout)
    gone = {unknown or finished for unknown, finished in _GONE.findall(done.stderr)}
    answered = {_number(batch_id) for batch_id in jobs} | gone
    if done.code < 0 or not answered.issuperset(map(_number, asked)):
        raise BackendError(done.stderr.strip() or "qstat gave an incomplete listing")
    return [_listed(batch_id, job) for batch_id, job in jobs.items()]


def _number(batch_id: str) -> str:
    return batch_id.partition(".")[0]


def _read_jobs(text: str) -> dict[str, dict[str, str]]:
    jobs = {}
    # Long values go on after a newline and a tab.
    for block in re.split(r"^Job Id: ", text.replace("\n\t", ""), flags=re.MULTILINE)[1:]:
        # An attribute's first value counts: a variable may hold lines that look like attributes.
        job = dict(reversed(re.findall(r"^    (\S+) = (.*?) *$", block, re.MULTILINE)))
        if "Job_Name" in job and "job_state" in job:
            jobs[block.partition("\n")[0].strip()] = job
    return jobs


def _listed(batch_id: str, job: Mapping[str, str]) -> Listed:
    token, state, comment = job["Job_Name"], job["job_state"], job.get("comment")
    started = _moment(job.get("stime"))
    if state == "F" or (state == "M" and job.get("substate") == _FINISHED_ELSEWHERE):
        reason, interrupted = _ending(job)
        ended = _moment(job.get("obittime") or job.get("mtime"))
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
            started=_moment(job.get("estimated.start_time")),
        )
    return Listed(
        token, batch_id, "suspended" if state in _SUSPENDED else "running", started=started
    )


def _ending(job: Mapping[str, str]) -> tuple[str, bool]:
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
