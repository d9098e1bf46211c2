"""`{task}` and `{entry}` in a task's folder, variables and input."""

import os
import re

PATTERN = re.compile(r"(?<!\$)\{(task|entry)\}")
_GIVEN_FROM_HERE = "/./"  # which a path holds for no other reason


def filled(text: str, task: int, entry: object) -> str:
    """`text` for one task. `{entry}` stays as it is unless `entry` is text."""
    values = {"task": str(task), "entry": entry if isinstance(entry, str) else "{entry}"}
    return PATTERN.sub(lambda found: values[found[1]], text)


def folder(cwd: str, task: int, entry: object) -> str:
    start, _, rest = cwd.partition(_GIVEN_FROM_HERE)
    return os.path.normpath(os.path.join(*(filled(part, task, entry) for part in (start, rest))))


def absolute(here: str, cwd: str) -> str:
    """The path of `--cwd`. A placeholder at its start may turn out to be absolute itself."""
    if PATTERN.match(cwd):
        return f"{here}{_GIVEN_FROM_HERE}{os.path.normpath(cwd)}"
    return os.path.normpath(os.path.join(here, cwd))


def common_folder(cwd: str) -> str:
    """The part of a folder's path that is the same for all tasks."""
    found = PATTERN.search(cwd)
    return os.path.normpath(os.path.dirname(cwd[: found.start()])) if found else cwd
