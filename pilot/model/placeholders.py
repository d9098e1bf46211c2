"""`{task}` and `{entry}` in a task's folder, variables and input, and those of output paths."""

import os
import re

PATTERN = re.compile(r"(?<!\$)\{(task|entry)\}")
# What follows a colon serves batch scripts' patterns: a width, `last` for a digit, `short`, or
# `slurm` for the job's or the task's id in `pq as-slurm`.
OF_OUTPUT = re.compile(r"\{(job|task|attempt|name|node(?=:))(?::(\d\d?|last|short|slurm))?\}")
_GIVEN_FROM_HERE = "/./"  # which a path holds for no other reason


def filled(text: str, task: int, entry: object) -> str:
    """`text` for one task. `{entry}` stays as it is unless `entry` is text."""
    values = {"task": str(task), "entry": entry if isinstance(entry, str) else "{entry}"}
    return PATTERN.sub(lambda found: values[found[1]], text)


def folder(cwd: str, task: int, entry: object) -> str:
    here, given = _split(cwd)
    return os.path.normpath(os.path.join(here, filled(given, task, entry)))


def absolute(here: str, cwd: str, is_filled: bool) -> str:
    """The path of `--cwd`, which `is_filled` later if the job has any placeholder.

    One at its start may turn out to be absolute itself, and braces in `here` are only a name.
    """
    if PATTERN.match(cwd) or (is_filled and PATTERN.search(here) and not os.path.isabs(cwd)):
        return f"{here}{_GIVEN_FROM_HERE}{os.path.normpath(cwd)}"
    return os.path.normpath(os.path.join(here, cwd))


def as_given(cwd: str) -> str:
    """A folder's path for display, with its placeholders."""
    return cwd.replace(_GIVEN_FROM_HERE, "/")


def given_folder(cwd: str) -> str:
    """The part of a folder's path in which placeholders count."""
    return _split(cwd)[1]


def common_folder(cwd: str) -> str:
    """The part of a folder's path that is the same for all tasks."""
    here, given = _split(cwd)
    if found := PATTERN.search(given):
        given = os.path.dirname(given[: found.start()])
    return os.path.normpath(os.path.join(here, given))


def _split(cwd: str) -> tuple[str, str]:
    here, _, given = cwd.rpartition(_GIVEN_FROM_HERE)
    return here or "/", given
