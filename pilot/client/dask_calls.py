"""Keeps a Dask task that calls `sys.exit(0)` from ending the whole program with 0."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def guarded(function: Callable[..., T]) -> Callable[..., T]:
    """Any other function stays as it is, since its caller can look at the future's exception."""
    if getattr(function, "__module__", None) != "dask.local":
        return function

    def dask(*arguments: Any, **keywords: Any) -> T:  # the job takes this name
        try:
            return function(*arguments, **keywords)
        except Exception:
            raise
        except BaseException as error:
            raise RuntimeError(f"A task ended with {error!r}, and so has no result.") from error

    return dask
