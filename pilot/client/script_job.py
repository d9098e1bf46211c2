"""The submission for `submit_script`, which reads a script's directives as `pq submit` does."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from pilot.upgraded import refuse_if_upgraded

refuse_if_upgraded()  # a program may import this module long after the rest
# ruff: noqa: E402

from pilot.client import own_input
from pilot.client.background import log
from pilot.client.command import submission_for
from pilot.client.script import find_script
from pilot.client.submission import Caller, Submission
from pilot.directives import BATCH_MARKS
from pilot.model import options as model
from pilot.model import placeholders, values
from pilot.model.errors import Refused

T = TypeVar("T")

# These are otherwise imported when first needed, which may be after an upgrade.
for _name in ("pilot.directives.merge", "pilot.directives.site", "autoalloc.backends.survey"):
    importlib.import_module(_name)
importlib.import_module("pilot.directives.slurm.begin")
for _name in BATCH_MARKS:
    importlib.import_module(f"pilot.directives.{_name}")
    importlib.import_module(f"autoalloc.backends.{_name}.survey")


def submission_of_script(
    caller: Caller, command: Iterable[Any], options: model.Options
) -> Submission:
    words, typed = model.read_command(command), _as_typed(options)
    cwd = typed.get("cwd", "")
    if own_input.is_own(words[0]):
        raise Refused(f"submit_script reads no script from '{words[0]}'. Name a file.")
    if not (find_script(words[0], cwd) or placeholders.PATTERN.search(cwd)):
        raise Refused(f"There is no script {words[0]}. For a program on the PATH, use submit.")
    whole = Submission(caller)
    whole.own_input = _WithoutStandardInput()
    submission, notes = submission_for(caller, words, typed, whole)
    hints = model.hints(submission.specs[0])  # the client tells these when it sends
    for note in notes:
        if note not in hints:
            log.warning("pq: %s", note)
    return submission


def _as_typed(options: model.Options) -> dict[str, Any]:
    """In the shapes that the command line gives, which is how the directives' readers take them."""
    typed = {}
    for keyword, given in options.items():
        value = values.kept(given)
        if keyword in (*model.PARENT_OPTIONS, "alternatives") and value is not None:
            value = (value,) if isinstance(value, Mapping) else tuple(values.several(value))
        elif keyword not in model.ARRAY_OPTIONS:
            checked = model.read_option(keyword, value)
            if checked is None:
                continue
            if keyword == "alloc":
                value = ",".join(checked) or None
            elif keyword in ("env", "resources"):  # a resource of 0 overrules the script's
                pairs = checked if keyword == "env" else values.pairs(value, "NAME=NUMBER")
                value = tuple(f"{name}={each}" for name, each in pairs)
            elif keyword in ("tags", "not_tags", "cwd", "stdin", "stdout", "stderr"):
                value = checked
        if value is not None and not (keyword in model.REPEATABLE and value == ()):
            typed[keyword] = value
    return typed


class _WithoutStandardInput(own_input.OwnInput):
    """That belongs to the program, whatever a script's `#PQ --stdin -` says."""

    def read_with(self, purpose: str, path: str, reader: Callable[[BinaryIO], T]) -> T:
        if own_input.is_standard(path):
            raise Refused(f"submit_script reads no standard input for {purpose}. Name a file.")
        return super().read_with(purpose, path, reader)

    def unread_note(self, words: Sequence[str] = ()) -> None:
        return None
