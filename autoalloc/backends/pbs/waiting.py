"""Tells from the scheduler's comment which running jobs a pending one is waiting for."""

import re
from collections.abc import Collection

from autoalloc.backends.pbs.qstat import hosts_of
from autoalloc.backends.pbs.records import Record, amount

_NODES = re.compile(
    r"Insufficient amount of resource|Not enough free nodes|No available resources on nodes"
    r"|node is in use|ineligible state: (job-|busy)|Node has reached|too few free resources"
    r"|Not enough of the right type",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"(job|running) limit|limit (reached )?on resource|per-\w+ limit reached"
    r"|Insufficient amount of (queue|server) resource",
    re.IGNORECASE,
)
_RESOURCE = re.compile(r"resource:? ([\w-]+)")
_IN_QUEUE = re.compile(r"\bqueue\b", re.IGNORECASE)


def lacks_room(job: Record) -> bool:
    """True if it waits for nodes or under a limit, and not for its turn, a date or a release."""
    comment = job.get("comment", "")
    return job["job_state"] == "Q" and bool(_NODES.search(comment) or _LIMIT.search(comment))


def is_held_up(job: Record, running: Record, usable_hosts: Collection[str] | None) -> bool:
    """Whether the end of `running` would help `job`, which lacks room.

    `usable_hosts` are those that could serve it. Where they are unknown, its queue stands in.
    """
    comment = job.get("comment", "")
    is_same_queue = job.get("queue") == running.get("queue")
    named = _RESOURCE.search(comment)
    holds_it = not named or bool(amount(running.get(f"Resource_List.{named[1]}")))
    if _NODES.search(comment):
        is_exclusive = any("excl" in j.get("Resource_List.place", "") for j in (job, running))
        if named and named[1] in ("ngpus", "mem") and not (holds_it or is_exclusive):
            return False
        if usable_hosts is None:
            return is_same_queue
        return any(host in usable_hosts for host in hosts_of(running))
    if "project" in comment.lower() and job.get("project") != running.get("project"):
        return False
    return holds_it and (is_same_queue or not _IN_QUEUE.search(comment))
