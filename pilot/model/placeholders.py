"""`{task}` and `{entry}` in a task's folder, variables and input."""

import os
import re

PATTERN = re.compile(r"(?<!\$)\{(task|entry)\}")


def filled(text: str, task: int, entry: object) -> str:
    """`text` for one task. `{entry}` stays as it is unless `entry` is text."""
    values = {"task": str(task), "entry": entry if isinstance(entry, str) else "{entry}"}
    return PATTERN.sub(lambda found: values[found[1]], text)


def folder(cwd: str, task: int, entry: object) -> str:
    return os.path.normpath(filled(cwd, task, entry))


def common_folder(cwd: str) -> str:
    """The part of a folder's path that is the same for all tasks."""
    found = PATTERN.search(cwd)
    return os.path.dirname(cwd[: found.start()]) if found else cwd
