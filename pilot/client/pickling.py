"""Function calls as bytes, and their outcomes back. `pilot.worker.calls.runner` is the other end.

A call is a pickle of (the function's own pickle, whether that may be kept, arguments, keywords).
A finished call's value is a pickle of its result. A failed one's, if the function raised, is a
pickle of (the exception's own pickle or None, its traceback as text).
"""

import enum
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from pilot.client.errors import CallFailed
from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import Interpreter
from pilot.model.units import format_size
from pilot.protocol.views import CallResult
from pilot.values import generators
from pilot.values.pickles import ATOMS

PickledFunction = tuple[bytes, bool]

_CAREFUL_WITH_HASHES = sys.stdlib_module_names | {"numpy", "pandas", "sympy"}
_REASONS = {
    "timeout": "ran past its time and was stopped",
    "memory": "ran out of memory",
    "walltime": "was cut off by the end of its allocation",
    "worker_lost": "lost its worker too often",
    "launch": "could not be started",
}


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a call, so that Python prints where it was raised."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a library's global random generator by name, so that each process uses its own.

    It also keeps the file names that cloudpickle 3.1.3 drops, for the lines of tracebacks.
    """

    def reducer_override(self, value: object) -> Any:
        if type(value) is not CodeType:
            return generators.by_name(value) or super().reducer_override(value)
        build, fields = self.dispatch_table[CodeType](value)
        return build, tuple(
            value.co_filename if type(field) is str and field == "<dynamic-code>" else field
            for field in fields
        )


def is_immutable(kind: Any) -> bool:
    if kind is FunctionType or issubclass(kind, (type, ModuleType, enum.Enum)):
        return True
    if getattr(vars(kind).get("__dataclass_params__"), "frozen", False):
        return True
    # Elsewhere, as in PyTorch, a hash of its own does not show that a class is immutable.
    is_careful = str(kind.__module__).partition(".")[0] in _CAREFUL_WITH_HASHES
    return is_careful and kind.__hash__ not in (None, object.__hash__)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def this_interpreter() -> Interpreter:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    path = tuple(os.path.abspath(entry) for entry in sys.path)
    return Interpreter(sys.executable, version, path)


def name_of(function: object) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))[: limits.NAME_CHARACTERS]


def may_keep(function: Callable[..., Any]) -> bool:
    """A warm process keeps a plain function, whose globals then last as a module's would.

    A closure, a bound method or a partial carries data, of which each call gets a fresh copy.
    """
    return type(function) is FunctionType and not function.__closure__


def pickle_function(function: Callable[..., Any]) -> PickledFunction:
    return _dumps(function), may_keep(function)


def pickle_call(
    function: PickledFunction, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> bytes:
    simple = not keywords and ATOMS.issuperset(map(type, arguments))
    call = (pickle.dumps if simple else _dumps)((*function, arguments, keywords))
    if len(call) > limits.CALL_BYTES:
        raise Refused(
            f"The function and its arguments take {format_size(len(call))} when pickled; the "
            f"limit is {format_size(limits.CALL_BYTES)}. Put the data in a file, and pass its path."
        )
    return call


def unpickle_value(job: int, task: int, value: bytes) -> Any:
    try:
        return pickle.loads(value)
    except BaseException as error:
        raise CallFailed(
            f"Call {job}.{task} returned a value that cannot be unpickled here: {error!r}."
        ) from error


def failure_of(
    job: int,
    result: CallResult,
    load: Callable[[bytes], Any] = pickle.loads,
    load_exception: Callable[[bytes], Any] = pickle.loads,
) -> BaseException:
    """What the function raised if possible, else a `CallFailed`."""
    reason = result.reason or "exit"
    if result.value is None or reason != "exit":
        what = _REASONS.get(reason, "failed")
        cause = f": {result.message.rstrip('.')}" if result.message else ""
        name = f"{job}.{result.task}"
        return CallFailed(f"Call {name} {what}{cause}. See `pq why {name}`.", reason)
    pickled, traceback = load(result.value)
    try:
        error = load_exception(pickled)
    except BaseException:
        error = None
    if not isinstance(error, BaseException):
        error = CallFailed(
            f"Call {job}.{result.task} raised an exception that cannot be brought back: "
            f"{result.message}"
        )
    error.__cause__ = RemoteTraceback(f"in call {job}.{result.task}\n{traceback.rstrip()}")
    return error  # type: ignore[no-any-return]
