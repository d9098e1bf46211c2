"""Where a job's output goes."""

import os
import re

STDOUT, STDERR = STREAMS = (0, 1)
_PLACEHOLDER = re.compile(r"\{(job|task|attempt|name)\}")


def default_pattern(stream: int) -> str:
    """The default file name of a job with one task. An array's output is packed by default."""
    return "pq-{job}.err" if stream == STDERR else "pq-{job}.out"


def plain_path(pattern: str, cwd: str, job: int, task: int, attempt: int, name: str) -> str:
    # A slash in the job's name must not lead into another folder.
    values = {"job": job, "task": task, "attempt": attempt, "name": name.replace("/", "_")}
    return os.path.join(cwd, _PLACEHOLDER.sub(lambda found: str(values[found[1]]), pattern))


def is_shared(pattern: str, array: bool) -> bool:
    """Whether all tasks of the job write to one file."""
    return array and "{task}" not in pattern


def packed_folder(cwd: str, job: int) -> str:
    return os.path.join(cwd, f"pq-{job}")
