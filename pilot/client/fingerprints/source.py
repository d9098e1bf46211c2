"""The source of one of the user's modules, as the statements that make each of its globals."""

import __future__

import ast
import contextlib
import hashlib
import marshal
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from typing import Any

from pilot.client.fingerprints.bytecode import Chain, nested_in, summary_of
from pilot.client.own_modules import globals_of, is_own

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_CONTAINERS = frozenset(("dict", "list", "set", "defaultdict", "OrderedDict", "Counter", "deque"))
_LITERALS = (ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp)
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def own_spec(name: str) -> ModuleSpec | None:
    """Finds one of the user's modules, without importing it or its packages."""
    spec = _spec(name)
    if spec is None:
        return None
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return spec if any(place and is_own(name, place) for place in places) else None


def _spec(name: str) -> ModuleSpec | None:
    if name == "__main__" or not all(name.split(".")) or "/" in name:
        return None
    if spec := _loaded_spec(name):
        return spec
    folders = None
    if package := name.rpartition(".")[0]:
        parent = _spec(package)
        if not (parent and (folders := parent.submodule_search_locations)):
            return None
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            if spec := _found_by(finder, name, folders):
                return spec
    return None


def _loaded_spec(name: str) -> ModuleSpec | None:
    names = globals_of(sys.modules.get(name))
    spec, path = names.get("__spec__"), names.get("__file__")
    if isinstance(path, str) and not getattr(spec, "has_location", False):  # by an import hook
        spec = ModuleSpec(name, None, origin=path)
        spec.has_location, spec.submodule_search_locations = True, names.get("__path__")
    return spec if isinstance(spec, ModuleSpec) else None


def _found_by(finder: object, name: str, folders: list[str] | None) -> ModuleSpec | None:
    # A namespace package asks its loaded parent for its folders, so it is looked up by itself.
    short = name.rpartition(".")[2] if getattr(finder, "__name__", "") == "PathFinder" else name
    spec: ModuleSpec | None = finder.find_spec(short, folders)  # type: ignore[attr-defined]
    if spec and spec.submodule_search_locations is not None:
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def absolute(name: str, package: str | None) -> str:
    try:
        return resolve_name(name, package)
    except ImportError:
        return ""


class Statement:
    """One at the top level of a module."""

    def __init__(self, node: ast.stmt) -> None:
        self.node = node

    @cached_property
    def digest(self) -> bytes:
        """Unlike `ast.dump`, this copes with a generated sum of thousands of terms."""
        hasher = hashlib.sha256()
        for node in ast.walk(self.node):
            fields = [_outlined(value) for _, value in ast.iter_fields(node)]
            hasher.update(marshal.dumps((type(node).__name__, fields), 2))
        return hasher.digest()

    def calls_any(self, functions: Container[str]) -> bool:
        """Whether it is an assignment that calls a function with one of these names."""
        calls = (each.func for each in _run(self.node) if isinstance(each, ast.Call))
        is_assignment = isinstance(self.node, ast.Assign | ast.AnnAssign)
        return is_assignment and any(word in functions for word in _words(calls))

    @cached_property
    def uses(self) -> tuple[tuple[Chain, ...], list[str]]:
        """The globals that it names, and what its functions import."""
        module, flags = ast.Module([self.node], []), __future__.annotations.compiler_flag
        try:
            code = compile(module, "<statement>", "exec", flags, dont_inherit=True)
        except (RecursionError, SyntaxError):  # a tree may not be as deep as a text
            return _rough_uses(self.node)
        imports = [name for inner in nested_in(code) for name in inner.imports]
        summary = summary_of(code)
        if not any(isinstance(each, ast.Import | ast.ImportFrom) for each in _run(self.node)):
            imports += summary.imports  # by `import_module`
        return summary.globals, imports


class Source:
    """A module without Python source, such as a compiled one, has only its `opaque` digest."""

    def __init__(self, name: str, spec: ModuleSpec) -> None:
        self.path = spec.origin if spec.has_location else None
        self.folders = list(spec.submodule_search_locations or ())
        self.package = name if self.folders else name.rpartition(".")[0]
        self.opaque = b""
        self.statements: list[Statement] = []  # all but plain imports
        self.effects: list[Statement] = []  # those that do more than make globals
        self.makers: dict[str, list[Statement]] = defaultdict(list)
        self.aliases: dict[str, list[tuple[str, Chain]]] = defaultdict(list)  # made by imports
        self.imported: list[str] = []  # names that may be modules
        if self.path:
            self._read(self.path, spec)

    def _read(self, path: str, spec: ModuleSpec) -> None:
        try:
            data = spec.loader.get_data(path)  # type: ignore[union-attr]
        except (AttributeError, OSError):
            try:
                with open(path, "rb") as file:
                    data = file.read()
            except OSError:
                return
        try:
            body = ast.parse(data, path).body
        except (SyntaxError, ValueError, RecursionError):
            self.opaque = hashlib.sha256(data).digest()
            return
        for node in body:
            if isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS:
                for other in node.orelse:
                    self._add(other)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                self._add(node)

    def _add(self, node: ast.stmt) -> None:
        statement, has_effect = Statement(node), False
        names: set[str] = set()
        for each in _run(node):
            if isinstance(each, ast.Import | ast.ImportFrom):
                self._add_import(each)
                names.update((one.asname or one.name).partition(".")[0] for one in each.names)
            elif isinstance(each, _DEFINITIONS):
                names.add(each.name)
            elif isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
                names.add(each.id)
            elif isinstance(each, ast.Attribute | ast.Subscript):
                has_effect |= not isinstance(each.ctx, ast.Load)
            elif isinstance(each, ast.Expr | ast.Match):
                has_effect = True
        if isinstance(node, ast.Import | ast.ImportFrom):
            return
        self.statements.append(statement)
        if has_effect:
            self.effects.append(statement)
        for name in names:
            self.makers[name].append(statement)

    def _add_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for each in node.names:
            if isinstance(node, ast.Import):
                module = each.name if each.asname else each.name.partition(".")[0]
                if (module, ()) not in (targets := self.aliases[each.asname or module]):
                    targets.append((module, ()))
                self.imported.append(each.name)
            else:
                module = absolute("." * node.level + (node.module or ""), self.package)
                member = () if each.name == "*" else (each.name,)
                self.aliases[each.asname or each.name].append((module, member))
                self.imported += (module, f"{module}.{each.name}")

    def is_movable(self, statement: Statement) -> bool:
        node = statement.node
        if not isinstance(node, _FUNCTIONS) or node.decorator_list:
            return False
        return len(self.makers[node.name]) == 1 and node.name not in self.aliases

    def starts_plain(self, name: str) -> bool:
        """Whether its statements give the global a value that can be read off them."""
        return all(
            isinstance(each.node, ast.Assign | ast.AnnAssign) and _is_plain(each.node.value)
            for each in self.makers.get(name, ())
        )

    @cached_property
    def mentions(self) -> dict[str, set[str]]:
        """The words in each definition. Under "" are those of the code that runs at the import."""
        words: dict[str, set[str]] = defaultdict(set)
        for name, targets in self.aliases.items():
            words[name].update(word for _, chain in targets for word in chain)
        for statement in self.statements:
            for node in _run(statement.node, into_classes=True):
                if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
                    name = getattr(node, "name", "")
                    words[name].update(_words(ast.walk(node)))
                    if isinstance(statement.node, _FUNCTIONS) and statement.node.decorator_list:
                        words[""].add(name)  # a decorator may call it
                elif not isinstance(node, ast.Name) or isinstance(node.ctx, ast.Load):
                    words[""].update(_words([node]))
        return words


def _run(top: ast.AST, into_classes: bool = False) -> Iterator[ast.AST]:
    """The parts of a statement, without the bodies of what it defines."""
    waiting = [top]
    while waiting:
        yield (node := waiting.pop())
        is_closed = isinstance(node, (*_FUNCTIONS, ast.Lambda)) or (
            isinstance(node, ast.ClassDef) and not into_classes
        )
        body = getattr(node, "body", ()) if is_closed else ()
        skipped = body if isinstance(body, list | tuple) else [body]
        waiting += reversed([each for each in ast.iter_child_nodes(node) if each not in skipped])


def _outlined(field: Any) -> Any:
    """A node's field without the nodes in it."""
    if isinstance(field, list):
        return [_outlined(each) for each in field]
    return () if isinstance(field, ast.AST) else field


def _rough_uses(top: ast.AST) -> tuple[tuple[Chain, ...], list[str]]:
    """As `Statement.uses`, but with local variables too, and without attributes."""
    names, imports = set(), list[str]()
    for node in ast.walk(top):
        if isinstance(node, ast.Name):
            names.add((node.id,))
        elif isinstance(node, ast.Import):
            imports += (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = "." * node.level + (f"{node.module}." if node.module else "")
            imports += (start + each.name for each in node.names)
    return tuple(names), imports


def _words(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr


def _is_plain(top: ast.expr | None) -> bool:
    """Whether it is made of literals and standard containers alone."""
    nodes: list[ast.AST] = [top] if top else []
    for node in nodes:
        if isinstance(node, ast.Call):
            kind = ".".join(_words(ast.walk(node.func))).removesuffix(".collections")
            if kind not in _CONTAINERS:
                return False
            nodes += (*node.args[kind == "defaultdict" :], *node.keywords)
        elif isinstance(node, ast.expr) and not isinstance(node, _LITERALS):
            return False
        else:
            nodes += ast.iter_child_nodes(node)
    return True
