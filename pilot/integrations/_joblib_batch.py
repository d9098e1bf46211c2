"""Runs one batch of joblib's on its node. Stored calls name `run` and `_read_only`."""

import os
import sys
import time
from typing import Any

Batch = Any  # joblib's `BatchedCalls`


def run(batch: Batch) -> tuple[list[Any], float]:
    """The results, and how many seconds they took."""
    # A nested `n_jobs=-1` then means this call's CPUs, also where the worker does not pin tasks.
    os.environ["LOKY_MAX_CPU_COUNT"] = os.environ["PQ_CPUS"]
    began = time.perf_counter()
    try:
        return batch(), time.perf_counter() - began
    except ValueError as error:
        if "read-only" not in str(error) or not any(map(_is_memmap, _arguments(batch))):
            raise
        raise ValueError(
            f"{error}: a call gets only a copy of a memmap, so what it writes would be lost. "
            "Return the values, or pass the file's name and open it in the call."
        ) from error


def protect_memmaps(batch: Batch) -> None:
    """A write to one must fail, since it would not reach the file as with other backends."""
    if "numpy" in sys.modules:
        batch.items = [
            (function, tuple(map(_sent, args)), {key: _sent(kwargs[key]) for key in kwargs})
            for function, args, kwargs in batch.items
        ]


class _ReadOnly:
    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only, (self._array,)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _sent(value: Any) -> Any:
    base = value
    while isinstance(base, sys.modules["numpy"].ndarray):
        if _is_memmap(base) and base.mode in ("r+", "w+"):
            return _ReadOnly(value)
        base = base.base
    return value


def _is_memmap(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].memmap)


def _arguments(batch: Batch) -> list[Any]:
    return [each for _, args, kwargs in batch.items for each in (*args, *kwargs.values())]
