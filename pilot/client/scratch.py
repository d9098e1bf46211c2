"""Finds the scratch variables that a command relies on, and that its submitter has not set."""

import functools
import re
from collections.abc import Sequence

from pilot.client.script import read_script, script_of_interpreter
from pilot.model.job import Template


class ScratchFinder:
    """Reads each script once, since 100,000 jobs may share it."""

    def __init__(self) -> None:
        self._in_file = functools.cache(lambda *place: _used(read_script(*place)[1]))

    def unset(self, template: Template, words: Sequence[str], cwd: str) -> tuple[str, ...]:
        """`cwd` is the folder of the job's first task."""
        if template.script:
            names = _used(template.script.body)
        else:
            script = len(words) > 1 and script_of_interpreter(words)
            names = self._in_file(script or words[0], cwd)
        if "$" in (code := "\n".join(words)):
            names |= _used(code.encode(errors="surrogateescape"))
        return tuple(sorted(name for name in names if not _is_set(name, template))) if names else ()


def _used(code: bytes) -> frozenset[str]:
    if b"$" not in code:
        return frozenset()
    from pilot.model.scratch import scratch_used

    return frozenset(scratch_used(code.decode(errors="replace")))


def _is_set(name: str, template: Template) -> bool:
    if name == "TMPDIR" and template.tmpdir:
        return True
    if name in (given := dict(template.env)):
        return bool(given[name])
    return bool(re.search(rb"(?:^|\0)%s=[^\0]" % name.encode(), template.environment))
