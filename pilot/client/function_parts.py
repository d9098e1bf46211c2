"""Tells whether a function would pickle as it did before, in a tenth of the time of a pickling."""

import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from pilot.values.pickles import ATOMS

_OF_ITS_MODULE = ("__name__", "__package__", "__path__", "__file__")  # sent with any function
_MOST_PARTS = 500
_ABSENT = object()


def parts_of(function: object) -> list[object] | None:
    """All the objects that its pickle depends on. None if one of them can change in place.

    While they stay the very same objects, the pickle stays right.
    """
    parts, walked = [function], set[object]()
    for part in parts:  # which grow meanwhile
        kind = type(part)
        if kind in ATOMS or kind is CodeType or part is _ABSENT:
            continue
        if kind is FunctionType:
            if part not in walked and not _add_function(part, parts):
                return None
            walked.add(part)
        elif kind is tuple:
            parts += part  # type: ignore[arg-type]
        elif not _is_sent_by_name(part):
            return None
        if len(parts) > _MOST_PARTS:
            return None
    return parts


def _add_function(function: Any, parts: list[object]) -> bool:
    if function.__module__ != "__main__" and cloudpickle._should_pickle_by_reference(function):
        parts += function.__module__, function.__qualname__
        return True
    if function.__closure__ or function.__dict__ or getattr(function, "__annotate__", None):
        return False
    code, names = function.__code__, function.__globals__
    parts += code, function.__name__, function.__qualname__, function.__module__
    parts += function.__doc__, function.__defaults__
    for mapping in function.__annotations__, function.__kwdefaults__:
        if mapping:
            parts += (*mapping, *mapping.values())
        parts.append(_ABSENT)
    for name in (*_OF_ITS_MODULE, *cloudpickle._extract_code_globals(code)):
        parts.append(names.get(name, _ABSENT))
    return True


def _is_sent_by_name(part: Any) -> bool:
    kind = type(part)
    if kind is BuiltinFunctionType:
        return type(part.__self__) is ModuleType
    if kind is ModuleType and sys.modules.get(part.__name__) is not part:
        return False
    is_named = kind is ModuleType or issubclass(kind, type)
    return is_named and bool(cloudpickle._should_pickle_by_reference(part))
