"""Turns what would give a Dask program a wrong result, or end it with 0, into errors."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_MARK = ".pq-shuffle"


def guarded(function: Callable[..., T]) -> Callable[..., T]:
    """Any other function stays as it is, since its caller can look at the future's exception."""
    if getattr(function, "__module__", None) != "dask.local":
        return function

    def dask(*arguments: Any, **keywords: Any) -> T:  # the job takes this name
        try:
            results = function(*arguments, **keywords)
        except Exception:
            raise
        except BaseException as error:
            raise RuntimeError(f"A task ended with {error!r}, and so has no result.") from error
        if "partd" in sys.modules:
            _check_shuffles(arguments[0], results)
        return results

    return dask


def _check_shuffles(tasks: Any, results: Any) -> None:
    """Dask's shuffle on disk takes a missing folder for an empty one, and so would lose rows.

    The task that makes the folder marks it, and each task that uses it must find the mark.
    """
    for (_, task, _, loads, *_), (_, result, failed) in zip(tasks, results, strict=True):
        if failed:
            continue
        for store in _on_disk(loads(task)[1].values()):
            if not os.path.exists(os.path.join(store.path, _MARK)):
                raise RuntimeError(
                    f"Dask shuffles through {store.path}, which {os.uname().nodename} does not "
                    'have. Call dask.config.set({"dataframe.shuffle.method": "tasks"}) before you '
                    "build the graph."
                )
        for store in _on_disk(loads(result)[:1]):
            store._explicitly_given_path = True  # or it removes the folder when it is freed
            with open(os.path.join(store.path, _MARK), "w"):
                pass


def _on_disk(values: Iterable[Any]) -> Iterator[Any]:
    partd = sys.modules["partd"]
    for value in values:
        store = value
        while isinstance(store, partd.Encode | partd.Buffer):
            store = store.slow if isinstance(store, partd.Buffer) else store.partd
        if isinstance(store, partd.File):
            yield store
