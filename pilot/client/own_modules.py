"""The user's own modules, as opposed to installed libraries, and how they change."""

import glob
import json
import os
import sys
import time
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

Stamp = tuple[int, int] | None  # a file's date and size

_OF_PQ = ("pilot", "autoalloc")
_SITES = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__)) + os.sep
_AUTORELOAD = "IPython.extensions.autoreload"


@cache
def is_own(name: str, path: str) -> bool:
    """Whether the module with this file or folder is the user's."""
    if name.partition(".")[0] in _OF_PQ:
        return False
    path = os.path.realpath(path)
    for site in _SITES:
        parent, found, rest = path.rpartition(f"/{site}/")
        if found:
            return rest.partition("/")[0] in _installed_from_folders(f"{parent}/{site}")
    return not path.startswith(_STANDARD_LIBRARY)


@cache
def _installed_from_folders(site: str) -> frozenset[str]:
    """The files and folders in `site` that came from a `pip install .` on this machine."""
    names: set[str] = set()
    for path in glob.glob(f"{glob.escape(site)}/*.dist-info/direct_url.json"):
        try:
            with open(path, "rb") as file:
                origin = json.load(file)
            # Conda's packages name the folder in which they were built, on another machine.
            if "dir_info" in origin and os.path.isdir(unquote(urlsplit(origin["url"]).path)):
                with open(f"{os.path.dirname(path)}/RECORD", encoding="utf-8") as record:
                    names.update(line.partition(",")[0].partition("/")[0] for line in record)
        except (OSError, ValueError, KeyError):
            continue
    return frozenset(names)


def globals_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load."""
    if not issubclass(type(module), ModuleType):
        return {}
    return ModuleType.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def own_file(name: str, module: object) -> str | None:
    """The file of a module that workers import, if it is the user's. The script is not one."""
    names = globals_of(module)
    path = names.get("__file__")
    if not isinstance(path, str) or module is sys.modules.get("__main__"):
        return None
    return path if is_own(name, path) and names.get("__name__") == name else None


def stamp_of(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


class _Loaded(NamedTuple):
    module: object
    spec: object  # each reload makes a new one
    path: str
    stamp: Stamp


class OwnModules:
    """Watches the loaded ones. `edited` may run in another thread than `was_reloaded`."""

    def __init__(self) -> None:
        self._loaded: dict[str, _Loaded] = {}
        self._named: set[str] = set()
        self._has_reloaded = False
        self._first_asked: int | None = None
        self._imports: tuple[object, ...] = ()
        self._cell = _cell()
        self._scan()

    def was_reloaded(self) -> bool:
        """Whether any was reloaded, or removed and imported again, since the last time."""
        imports = latest_import()
        if imports != self._imports:
            self._imports = imports
            self._scan()
            self._first_asked = self._first_asked or time.time_ns()
        if _AUTORELOAD in sys.modules and (cell := _cell()) != self._cell:
            self._cell = cell
            self._take_edits_as_reloads()
        if not self._has_reloaded:
            return False
        self._has_reloaded = False
        return True

    def edited(self) -> list[str]:
        """The files that have changed since they were loaded or first seen, each named once."""
        self._scan()
        paths = {each.path for each in self._changed().values()} - self._named
        self._named |= paths
        return sorted(paths)

    def _changed(self) -> dict[str, _Loaded]:
        return {
            name: each._replace(stamp=stamp)
            for name, each in self._loaded.copy().items()
            if name in sys.modules and (stamp := stamp_of(each.path)) != each.stamp
        }

    def _take_edits_as_reloads(self) -> None:
        """Before a cell, IPython's autoreload may patch functions in place, with no import."""
        for name, each in self._changed().items():
            self._loaded[name] = each
            self._named.discard(each.path)
            self._has_reloaded = True

    def _scan(self) -> None:
        for name, module in sys.modules.copy().items():
            if (path := own_file(name, module)) is None:
                continue
            spec, known = globals_of(module).get("__spec__"), self._loaded.get(name)
            if known and known.module is module and known.spec is spec:
                continue
            stamp = stamp_of(path)
            # A call may have imported an older version before this program imported any.
            if known or (stamp and self._first_asked and stamp[0] > self._first_asked):
                self._has_reloaded = True
            self._loaded[name] = _Loaded(module, spec, path, stamp)
            self._named.discard(path)


def latest_import() -> tuple[object, ...]:
    """Changes with each import and reload, since both put their module last in `sys.modules`."""
    try:
        module = next(reversed(sys.modules.values()))
    except RuntimeError:  # another thread is importing
        return (object(),)
    spec = globals_of(module).get("__spec__")
    return len(sys.modules), id(module), id(spec), spec  # holding the spec keeps its id taken


def _cell() -> object:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell and getattr(get_shell(), "execution_count", None)
