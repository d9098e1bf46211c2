"""How users name jobs: by id, range, `last` or `all`, or by a pattern.

A *pattern* is `@CAMPAIGN` or `name:GLOB`. Clients turn it into ids with the RPC `select`.
"""

import re
from collections.abc import Callable, Collection, Iterable

from pilot.model.errors import Refused
from pilot.model.slurm_ids import is_slurm_id

NO_SLURM_RANGE = "The ids that sbatch prints make no range. List them, or use pq's own."

_ID = r"\d{1,18}"
_CAMPAIGN, _NAME = "@", "name:"
_FORMS = "Give an id, a range such as 3-7, last, all, @CAMPAIGN or name:PATTERN."
_MOST_NAMED = 8


def is_pattern(selector: str) -> bool:
    return selector.startswith((_CAMPAIGN, _NAME))


def read_selector(text: str) -> str:
    word = text.strip().lower()
    if is_pattern(text) and text not in (_CAMPAIGN, _NAME):
        return text
    if word in ("last", "all"):
        return word
    found = re.fullmatch(f"({_ID})(?:-({_ID}))?", word, re.ASCII)
    if not found:
        raise Refused(f"'{text}' is not a job. {_FORMS}")
    if found[2] and int(found[2]) < int(found[1]):
        raise Refused(f"The range '{text}' is empty. Count upwards.")
    if found[2] and is_slurm_id(int(found[1])):
        raise Refused(NO_SLURM_RANGE)
    return "-".join(str(int(end)) for end in found.groups() if end)


def read_target(text: str) -> tuple[str, int | None]:
    """`JOB` or `JOB.TASK`. A pattern is never split, since names may hold dots."""
    job, dot, task = (text, "", "") if is_pattern(text) else text.partition(".")
    if not dot and (found := re.fullmatch(rf"(\d{{10}})_({_ID})", text, re.ASCII)):  # as in squeue
        return found[1], int(found[2])
    if dot and not (job and re.fullmatch(_ID, task.strip(), re.ASCII)):
        raise Refused(f"'{text}' is not a task. Write it as JOB.TASK, such as 12.3.")
    return read_selector(job), int(task) if dot else None


def matcher(pattern: str) -> Callable[[str, str | None], bool]:
    """A test of a job's name and campaign."""
    from fnmatch import fnmatchcase

    if pattern.startswith(_CAMPAIGN):
        return lambda _, campaign: campaign == pattern[1:]
    glob = pattern.removeprefix(_NAME)
    return lambda name, _: name == glob or fnmatchcase(name, glob)


def selectors_of(jobs: Iterable[int]) -> list[str]:
    """Selectors for these jobs, as ranges: those are short, and skip jobs that no longer exist."""
    return [f"{first}-{last}" for first, last in _runs(jobs)]


def as_typed(jobs: Iterable[int]) -> list[str]:
    return [str(first) if first == last else f"{first}-{last}" for first, last in _runs(jobs)]


def named(jobs: Collection[int]) -> str:
    """Such as `job 3` or `jobs 3-7, 9`; empty if there are none."""
    if not (runs := _runs(jobs)):
        return ""
    words = as_typed(jobs)
    if len(runs) == 1 and runs[0][0] == runs[0][1]:
        return f"job {words[0]}"
    others = sum(last - first + 1 for first, last in runs[_MOST_NAMED:])
    return f"jobs {', '.join(words[:_MOST_NAMED])}" + (f" and {others:,} more" if others else "")


def _runs(jobs: Iterable[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for job in sorted(set(jobs)):
        if runs and runs[-1][1] == job - 1:
            runs[-1][1] = job
        else:
            runs.append([job, job])
    return runs
