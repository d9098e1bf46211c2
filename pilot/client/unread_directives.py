"""Warns of scripts whose directives `submit` and `submit_many` do not read."""

import os
from collections import Counter
from collections.abc import Iterator

from pilot.client.background import log
from pilot.client.script import has_header, script_of_interpreter
from pilot.client.submission import Submission
from pilot.directives import header  # noqa: F401  # or it loads late, after an upgrade

# Both are for one submission, whose jobs may each have a copy of a script in a folder of their own.
_MOST_FOLDERS = 20
_MOST_WARNINGS = 3

_warned: set[str] = set()


def warn_of_unread_directives(submission: Submission) -> None:
    folders: Counter[str] = Counter()
    warnings = 0
    for script, cwd in _scripts(submission):
        name = os.path.basename(script)
        folders[name] += 1
        if folders[name] > _MOST_FOLDERS:
            continue
        path = os.path.normpath(os.path.join(cwd, script))
        if path not in _warned and has_header(script, cwd):
            _warned.add(path)
            warnings += 1
            log.warning(
                "pq: The directives in %s are not read. For them to count, use submit_script.",
                script,
            )
        if warnings >= _MOST_WARNINGS:
            return


def _scripts(submission: Submission) -> Iterator[tuple[str, str]]:
    """The files that the commands may run, each with its folder."""
    yield from submission.programs
    interpreters = {name for name, _ in submission.programs if script_of_interpreter((name, "x"))}
    if interpreters:
        found = (
            (script_of_interpreter(spec.command), submission.templates[spec.template].cwd)
            for spec in submission.specs
            if spec.command[0] in interpreters
        )
        yield from ((script, cwd) for script, cwd in dict.fromkeys(found) if script)
