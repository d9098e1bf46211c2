"""What a code object does, apart from where it stands, and which names and modules it uses."""

import dis
import hashlib
import marshal
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Chain = tuple[str, ...]  # a name and its attributes: `model.layers.dense`

_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_OF_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_IMPORTERS = frozenset(("import_module", "__import__"))


class Summary(NamedTuple):
    """Of a code object and all that is nested in it."""

    digest: bytes
    globals: tuple[Chain, ...]  # sorted, like the next two
    cells: tuple[Chain, ...]
    imports: tuple[str, ...]  # names that may be modules; relative ones begin with dots


_SUMMARIES: dict[int, Summary] = {}  # by id, since hashing a code object reads all of it


def summary_of(code: CodeType) -> Summary:
    if (summary := _SUMMARIES.get(id(code))) is None:
        summary = _SUMMARIES[id(code)] = _summarise(code)
        weakref.finalize(code, _SUMMARIES.pop, id(code), None)
    return summary


def nested_in(code: CodeType) -> list[Summary]:
    return [summary_of(each) for each in code.co_consts if type(each) is CodeType]


def _summarise(code: CodeType) -> Summary:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names, cells = set(_chains(steps, _OF_GLOBALS)), set(_chains(steps, _OF_CELLS))
    imports = set(_imports(steps))
    if not _IMPORTERS.isdisjoint(code.co_names):
        imports.update(each for each in code.co_consts if type(each) is str)
    for inner in nested_in(code):
        names.update(inner.globals)
        cells.update(inner.cells)
        imports.update(inner.imports)
    return Summary(
        _digest(code, steps), tuple(sorted(names)), tuple(sorted(cells)), tuple(sorted(imports))
    )


def _digest(code: CodeType, steps: list[dis.Instruction]) -> bytes:
    # Since Python 3.13, the body of a class begins by storing the number of its line.
    is_line = [step.argval == "__firstlineno__" and step.opname == "STORE_NAME" for step in steps]
    instructions = [
        (step.opname, _constant(step.argval) if step.opcode in dis.hasconst else step.arg)
        for step, skip in zip(steps, [*is_line[1:], False], strict=True)
        if not skip
    ]
    fields = (
        sys.version_info[:2],
        instructions,
        getattr(code, "co_exceptiontable", b""),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
        (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        None if any(is_line) else _constant(code.co_consts),
    )
    return hashlib.sha256(marshal.dumps(fields, 2)).digest()


def _constant(value: object) -> bytes:
    if type(value) is CodeType:
        return summary_of(value).digest
    if type(value) is tuple:
        return marshal.dumps(tuple(map(_constant, value)), 2)
    if type(value) is frozenset:
        return marshal.dumps(sorted(map(_constant, value)), 2)
    return repr(value).encode() if type(value) is not int else marshal.dumps(value, 2)


def _chains(steps: list[dis.Instruction], starts: tuple[str, ...]) -> Iterator[Chain]:
    chain: Chain = ()
    for step in steps:
        if chain and step.opname in _OF_ATTRIBUTES:
            chain += (step.argval,)
            continue
        if chain:
            yield chain
        chain = (step.argval,) if step.opname in starts else ()


def _imports(steps: list[dis.Instruction]) -> Iterator[str]:
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[at - 2].argval, steps[at - 1].argval
            module = "." * level + step.argval
            yield module
            for member in members or ():
                yield f"{module}.{member}" if step.argval else module + member
