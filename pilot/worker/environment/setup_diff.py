"""The changes that a queue's `setup` made to the environment, to be made again for each task."""

from collections.abc import Mapping

_OF_THE_SHELL = frozenset({"_", "SHLVL", "PWD", "OLDPWD"})
# Always treated as colon-separated lists, even if `setup` left only one entry in them.
_SEARCH_PATHS = frozenset((
    "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "LD_RUN_PATH", "CPATH", "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH", "PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "PYTHONPATH", "PERL5LIB",
    "CLASSPATH", "R_LIBS", "MANPATH", "INFOPATH", "MODULEPATH", "LOADEDMODULES", "_LMFILES_",
))  # fmt: skip

Changes = dict[str, tuple[str | None, str | None]]  # each variable before and after


def parse_environment(data: bytes) -> dict[str, str]:
    """The variables in NAME=VALUE entries that are joined by NUL."""
    pairs = (item.partition("=") for item in data.decode(errors="surrogateescape").split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def find_changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = sorted({*before, *after} - _OF_THE_SHELL)
    pairs = ((name, (before.get(name), after.get(name))) for name in names)
    return {name: pair for name, pair in pairs if pair[0] != pair[1]}


def apply_changes(changes: Changes, environment: dict[str, str]) -> None:
    for name, (before, after) in changes.items():
        if after is None:
            environment.pop(name, None)
        elif environment.get(name) and is_list(name, before or "", after):
            environment[name] = _merged(before or "", after, environment[name])
        else:
            environment[name] = after


def is_list(name: str, before: str, after: str) -> bool:
    extended = bool(before) and f":{before}:" in f":{after}:"
    return name in _SEARCH_PATHS or (name.endswith("PATH") and (extended or after.endswith(":")))


def _merged(before: str, after: str, own: str) -> str:
    """The task's `own` list, with the entries that `setup` prepended, appended or removed."""
    old, new = _entries(before), _entries(after)
    front, kept, back = f":{after}:".rpartition(f":{before}:")
    if before and kept:
        first, last = _entries(front), _entries(back)
    else:
        first, last = [entry for entry in new if entry not in old], []
    gone = (set(old) - set(new)) | set(first)
    middle = [entry for entry in own.split(":") if entry not in gone]
    return ":".join([*first, *middle, *(entry for entry in last if entry not in middle)])


def _entries(text: str) -> list[str]:
    return [entry for entry in text.split(":") if entry]
