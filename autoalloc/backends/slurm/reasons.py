"""What Slurm's reason codes say about a job that pends."""

import re

# One job is too large, too small or not allowed; a budget is used up; or a person must step in.
# `PartitionDown` and `PartitionInactive` are none of these, as maintenance ends.
_HOPELESS = re.compile(
    r"\w+(PerJob|PerNode)(Limit)?|QOSMin\w+|(Assoc|QOS)Grp(\w+(?<!Run)Minutes|Wall)(Limit)?"
    r"|Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|MaxMemPerLimit"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|Reservation(Deleted|Invalid)|DeadLine"
    r"|JobHeld(Admin|User)|JobHoldMaxRequeue"
)
# Slurm gives these both when a cap is full, and when the job alone is over it.
_CAP = re.compile(
    r"(Assoc|QOS)Grp\w+|(QOS)?Max\w+Per(User|Account)(Limit)?|AssocMax(Jobs|SubmitJob)Limit"
    r"|(Association|QOS)(Job|Resource)Limit"
)
_FREE_TEXT_HOLD = re.compile(r"requeued.held|in held state|Job's (account|QOS) not permitted")
_BUSY = re.compile(
    r"Resources|Nodes required for job are .*"
    r"|ReqNodeNotAvail(, (May be reserved|UnavailableNodes).*)?"
)


def is_hopeless(reason: str) -> bool:
    return bool(_HOPELESS.fullmatch(reason) or _FREE_TEXT_HOLD.search(reason))


def is_cap(reason: str) -> bool:
    """Whether it names a limit on the sum over several jobs."""
    return bool(_CAP.fullmatch(reason)) and not is_hopeless(reason)


def is_about_busy_nodes(reason: str) -> bool:
    """`Priority` is not: the nodes that come free then go to another job."""
    return bool(_BUSY.fullmatch(reason))


def cap_kind(reason: str) -> str:
    """The limit behind such a reason, by its name in `limits.py`."""
    scope = "Grp" if "Grp" in reason else "Max"
    per = "PerUser" if "PerUser" in reason else "PerAccount" if "PerAccount" in reason else ""
    if "Submit" in reason:
        return f"{scope}SubmitJobs{per}"
    if "Job" in reason:
        return f"{scope}Jobs{per}"
    return f"{scope}TRES{'RunMins' * ('RunMin' in reason)}{per}"
