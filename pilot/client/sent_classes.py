"""The classes that travel by value, such as the script's, and that results bring back.

cloudpickle knows such a class again by a random id, and then overwrites it with the pickle's copy.
Here the id follows from the class's definition, so that an earlier run's results are instances of
this run's classes. And no result changes a class of this program's.
"""

import contextlib
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from cloudpickle import cloudpickle

from pilot.client.fingerprints.walk import MADE_AT_RUN_TIME, Walk
from pilot.client.own_modules import globals_of

_sent: "weakref.WeakSet[type]" = weakref.WeakSet()
_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)  # by digest


def note(kind: type, stand_in: Callable[[object], bytes | None]) -> None:
    """Before a class is pickled."""
    if not kind.__flags__ & MADE_AT_RUN_TIME or cloudpickle._should_pickle_by_reference(kind):
        return
    if kind not in _sent and kind not in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS:
        with contextlib.suppress(Exception):  # it then gets a random id
            walk = Walk(lambda *_: b"", stand_in, follows_globals=False)
            _track(kind, walk.digest(kind)[:16].hex())
    _sent.add(kind)


def _track(kind: type, digest: str) -> None:
    """Equal classes are numbered. But one that a notebook has defined again replaces the old."""
    ids, classes = (
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS,
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID,
    )
    is_named = globals_of(sys.modules.get(kind.__module__)).get(kind.__qualname__) is kind
    with cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
        if kind in ids:  # by another thread
            return
        numbered = (f"{digest}.{number}" for number in _numbers[digest])
        name = digest if is_named else next(each for each in numbered if each not in classes)
        if (old := classes.get(name)) is not None:
            ids.pop(old, None)
        ids[kind], classes[name] = name, kind


def define(kind: type, state: Any, is_nested: bool) -> None:
    """For `pickles.load`. The copy's methods would no longer see this program's globals."""
    if kind not in _sent:
        cloudpickle._class_setstate(kind, state)
