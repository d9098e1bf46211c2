"""Where a job's output goes."""

import os
import re

from pilot.model.placeholders import OF_OUTPUT

STDOUT, STDERR = STREAMS = (0, 1)


def default_pattern(stream: int) -> str:
    """The default file name of a job with one task. An array's output is packed by default."""
    return "pq-{job}.err" if stream == STDERR else "pq-{job}.out"


def plain_path(
    pattern: str,
    cwd: str,
    job: int,
    task: int,
    attempt: int,
    name: str,
    node: str = "",
    slurm_ids: tuple[int, int] = (0, 0),  # the job's and the task's
) -> str:
    # A slash in the job's name must not lead into another folder.
    values = {"job": job, "task": task, "attempt": attempt, "name": name.replace("/", "_")}

    def replace(found: re.Match[str]) -> str:
        if found[2] == "slurm":
            return str(slurm_ids[found[1] == "task"])
        text, form = str(values.get(found[1], node.partition(".")[0])), found[2] or ""
        return text.zfill(int(form)) if form.isdecimal() else text[-1] if form == "last" else text

    return os.path.join(cwd, OF_OUTPUT.sub(replace, pattern))


def is_shared(pattern: str, array: bool, own_folders: bool = False) -> bool:
    """Whether several tasks of the job write to one file."""
    if own_folders and not pattern.startswith(("/", "..")):
        return False
    return array and not re.search(r"\{task(:\d+|:slurm)?\}", pattern)


def packed_folder(cwd: str, job: int) -> str:
    return os.path.join(cwd, f"pq-{job}")
