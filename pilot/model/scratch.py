"""Finds the scratch variables that shell code relies on."""

import re

from autoalloc.backends.scratch import SCRATCH_VARIABLES

# Any expansion but those with a default, an alternative or an error for when it is not set.
_USE = re.compile(rf"\$(\{{)?({'|'.join(SCRATCH_VARIABLES)})\b(?(1)(?!:?(?:[?+]|[-=][^}}])))")
_TEST = r"(?:\[|\btest|-[ao]|&&|\|\|)\s+(?:!\s+)?-[dnzew]\s+\"?\$\{{?{0}\b"


def scratch_used(code: str) -> set[str]:
    """Those that `code` reads without setting them, testing them or giving them a default."""
    if not any(name in code for name in SCRATCH_VARIABLES):
        return set()
    code = re.sub(r"(?m)^\s*#.*", "", code)
    names = {name for _, name in _USE.findall(code)}
    assignment = (
        r"(?m:^|[;&|({{]|\b(?:export|local|then|do|env))\s*{0}=(?![^\s;]*\$\{{?{0}\b(?!:?-))"
    )
    guard = "|".join((assignment, r"setenv\s+{0}\b", r"\$\{{{0}:?(?:\?|=[^}}])", _TEST))
    return {name for name in names if not re.search(guard.format(name), code)}


def unset_scratch_warning(name: str) -> str:
    return (
        f"The job uses ${name}, which nothing sets where it runs, so ${name}/* means /*. "
        "Set it with --env or the queue's `setup`, or use --tmpdir and $TMPDIR."
    )
