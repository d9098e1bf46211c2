"""Imports the runner's modules from memory, as the package `pq_runner`.

A cleaner may remove their files while a runner lives, and its ranks on other nodes never had them.
The modules import each other by relative names, and nothing of pq's.
"""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "pq_runner"
_START = """
import sys
sys.path[:] = path + [entry for entry in sys.path if entry not in path]
exec(given["runner_package"])
install(given)
"""


class _Importer:
    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != _PACKAGE or (module and module not in self.sources):
            return None
        return ModuleSpec(name, self, is_package=not module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if name := module.__name__.partition(".")[2]:
            exec(compile(self.sources[name], f"<pq's {name}.py>", "exec"), vars(module))


def install(sources: Mapping[str, bytes]) -> None:
    sys.meta_path.insert(0, _Importer(sources))


def sources() -> Mapping[str, bytes]:
    importer: Any = sys.modules[_PACKAGE].__loader__
    return importer.sources  # type: ignore[no-any-return]


class RunsWhenUnpickled:
    """Gives the process that unpickles it this package and this `sys.path`, and runs `code`."""

    def __init__(self, code: str) -> None:
        self._code = code

    def __reduce__(self) -> tuple[Any, ...]:
        names = {"__name__": __name__, "path": sys.path, "given": sources()}
        return exec, (_START + self._code, names)
