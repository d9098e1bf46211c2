"""Finds the scratch variables that shell code relies on."""

import re

from autoalloc.backends.scratch import SCRATCH_VARIABLES

_USE = re.compile(rf"\$(?:\{{({'|'.join(SCRATCH_VARIABLES)})\}}|({'|'.join(SCRATCH_VARIABLES)})\b)")


def scratch_used(code: str) -> set[str]:
    """Those that `code` reads without setting them, testing them or giving them a default."""
    if not any(name in code for name in SCRATCH_VARIABLES):
        return set()
    code = re.sub(r"(?m)^\s*#.*", "", code)
    names = {braced or bare for braced, bare in _USE.findall(code)}
    assignment = (
        r"(?m:^|[;&|({{]|\b(?:export|local|then|do|env))\s*{0}=(?![^\s;]*\$\{{?{0}\b(?!:?-))"
    )
    guard = assignment + r"|setenv\s+{0}\b|\$\{{{0}:?[=?]|\s-[dnz]\s+\"?\$\{{?{0}\b"
    return {name for name in names if not re.search(guard.format(name), code)}


def unset_scratch_warning(name: str) -> str:
    return (
        f"The job uses ${name}, which nothing sets where it runs, so ${name}/* means /*. "
        "Set it with --env or the queue's `setup`, or use --tmpdir and $TMPDIR."
    )
