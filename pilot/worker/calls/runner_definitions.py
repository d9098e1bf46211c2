"""Lets a call pickle the driver's functions and classes, as the driver itself could.

They have arrived by value, so pickle cannot find them by name in this process's `__main__`.

- For plain pickle, which mpi4py and PyTorch use, `__main__` gives the one that the calling code
  knows by that name, or else the newest.
- For multiprocessing, each has a *token*. A forked child has inherited it, with its globals, and
  needs only that. Any other child also gets a copy.
"""

import functools
import io
import itertools
import os
import pickle
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle

from . import runner_package
from .runner_imports import after_import

if TYPE_CHECKING or __package__ != "pq_runner":
    from pilot.values import generators
else:
    from . import generators

_Token = tuple[int, int]  # the process that first had the thing, and the moment at which it came

_PASSED_ON_BYTES = 1 << 20  # of a copy that a child sends with each message that needs it
_NAMESPACE = "__pq_namespace__"  # a function's globals hold their own token under this name

_moments = itertools.count()
_tokens: "weakref.WeakKeyDictionary[Any, _Token]" = weakref.WeakKeyDictionary()
_births: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # of children
_received: dict[_Token, Any] = {}  # from other processes, by token
_namespaces: dict[_Token, dict[str, Any]] = {}  # likewise
_arrivals: list[Any] | None = None
_own_main = sys.modules["__main__"]  # which must outlast its place there


def install() -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__getattr__"] = _by_name
    for maker in "_make_function", "_lookup_class_or_track":
        if make := getattr(cloudpickle.cloudpickle, maker, None):
            setattr(cloudpickle.cloudpickle, maker, _noting(make))
    after_import("multiprocessing.reduction", _extend_pickler)
    after_import("multiprocessing.process", _note_births)
    after_import("multiprocessing.spawn", _install_in_children)


def record_arrivals() -> list[Any]:
    """A list that gets each function and class as it is unpickled. The caller empties it."""
    global _arrivals
    _arrivals = []
    return _arrivals


def _noting(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_and_note(*arguments: Any) -> Any:
        made = make(*arguments)
        _tokens.setdefault(made, (os.getpid(), next(_moments)))
        if _arrivals is not None:
            _arrivals.append(made)
        return made

    return make_and_note


def _known() -> list[Any]:
    """The newest first."""
    return [each for reference in _tokens.keyrefs()[::-1] if (each := reference()) is not None]


def _by_name(name: str) -> Any:
    named = [e for e in _known() if e.__qualname__ == name and e.__module__ == "__main__"]
    if not named:
        raise AttributeError(f"module '__main__' has no attribute '{name}'")
    in_use = (frame.f_globals.get(name) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each for each in in_use if any(each is known for known in named)), named[0])


def _extend_pickler(reduction: Any) -> None:
    reduction.ForkingPickler.reducer_override = _reduce


def _note_births(process: Any) -> None:
    start = process.BaseProcess.start

    @functools.wraps(start)
    def note_and_start(child: Any) -> None:
        _births[child] = next(_moments)
        start(child)

    process.BaseProcess.start = note_and_start


def _install_in_children(spawn: Any) -> None:
    """Under spawn and forkserver, this is the first thing that a child unpickles."""
    describe = spawn.get_preparation_data

    def describe_with_runner(name: str) -> dict[str, Any]:
        code = f"import {__name__}; {__name__}.install()"
        return {**describe(name), "pq": runner_package.RunsWhenUnpickled(code)}

    spawn.get_preparation_data = describe_with_runner


def _reduce(_: pickle.Pickler, value: Any) -> Any:
    token = _tokens.get(value) if isinstance(value, FunctionType | type) else None
    if token is None:
        return NotImplemented
    import multiprocessing.context

    # `active_children` would wait for them, which is not safe in a pool's threads.
    children = list(multiprocessing.process._children)  # type: ignore[attr-defined]
    is_spawned = multiprocessing.context.get_spawning_popen() is not None or any(
        getattr(child._popen, "method", "fork") != "fork" for child in children
    )
    pid, moment = token
    if pid != os.getpid():  # it has come from the parent, or from another child
        is_inherited = not children
    else:
        is_inherited = bool(children) and all(_births.get(each, -1) > moment for each in children)
    if is_inherited and not is_spawned:
        # What has come as a copy may be new to the other children, such as a manager.
        copy = _copy_to_pass_on(token) if token in _received else None
        return _find, (token, copy, "the process did not inherit it")
    try:
        return _find, (token, _copy_of(value), "")
    except Exception as error:
        problem = f"{value.__qualname__} and the globals that it uses cannot be pickled: {error}"
        if not is_spawned:  # it may be meant for one of the children that have it
            return _find, (token, None, problem)
        raise pickle.PicklingError(f"{problem}. Define it in a module, or use fork.") from error


@functools.cache
def _copy_to_pass_on(token: _Token) -> bytes | None:
    """None if it would be a burden, since most messages go to the parent, which needs no copy."""
    try:
        copy = _copy_of(_received[token])
    except Exception:
        return None
    return copy if len(copy) <= _PASSED_ON_BYTES else None


def _copy_of(value: Any) -> bytes:
    file = io.BytesIO()
    copier = _Copier(file)
    copier.dump(value)
    copier.dump(dict(copier.tokens))  # as references to what it has just written
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For what leaves this process, as a result or for a child."""

    def reducer_override(self, value: object) -> Any:
        return generators.by_name(value) or super().reducer_override(value)


class _Copier(Pickler):
    """Functions that share their globals here do so in the child, as a pool's initializer needs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tokens: dict[_Token, Any] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FunctionType | type) and value in _tokens:
            self.tokens[_tokens[value]] = value
            if isinstance(value, FunctionType):
                self.globals_ref.setdefault(id(value.__globals__), _Namespace(value.__globals__))
        return super().reducer_override(value)


class _Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self._token = names.setdefault(_NAMESPACE, (os.getpid(), next(_moments)))
        self._of_the_module = {n: names[n] for n in ("__name__", "__file__") if n in names}

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self._token, self._of_the_module)


def _namespace(token: _Token, of_the_module: dict[str, Any]) -> dict[str, Any]:
    return _namespaces.setdefault(token, {_NAMESPACE: token, **of_the_module})


def _find(token: _Token, copy: bytes | None, problem: str) -> Any:
    """It raises nothing, since a pool waits for ever for a task that it could not unpickle."""
    if token in _received:
        return _received[token]
    for each in _known():
        if _tokens[each] == token:
            return each
    if copy is not None:
        before = {key: dict(names) for key, names in _namespaces.items()}
        try:
            unpickler = pickle.Unpickler(io.BytesIO(copy))
            found = unpickler.load()
            for its_token, each in unpickler.load().items():
                _tokens[_received.setdefault(its_token, each)] = its_token
            return found
        except Exception as error:
            problem = repr(error)
        finally:
            for key, names in before.items():  # what this process has set since stays
                _namespaces[key].update(names)

    def fail(*_: object, **__: object) -> NoReturn:
        raise pickle.UnpicklingError(
            f"A function or class of the driver's did not reach this child process: {problem}. "
            "Define it in a module, or start the process in the call that uses it."
        )

    return fail
