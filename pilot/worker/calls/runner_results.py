"""Makes one result of those of a call's ranks, without unpickling them; see `runner_values.py`."""

import contextlib
import os
import pickle
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .runner_values import FILE_COUNT, FileTrouble, Values, pickles, write_file


class RankResults:
    """Any number of threads may add files."""

    def __init__(self, drafts: str) -> None:
        self._drafts = drafts
        self._places: dict[int, list[int]] = defaultdict(list)  # of each rank's files
        self._count = 0
        self._is_discarded = False
        self._lock = threading.Lock()

    def add_file(self, rank: int, pieces: Iterable[bytes | memoryview]) -> int:
        """Returns its place. Raises `FileTrouble`, or after `discard` an `EOFError`."""
        with self._lock:  # the worker removes drafts up to the first gap in their numbers
            if self._is_discarded:
                raise EOFError
            place, self._count = self._count, self._count + 1
            write_file(path := self._path(place), ())
            self._places[rank].append(place)
            file = open(path, "wb")  # noqa: SIM115
        try:
            with file:
                file.writelines(pieces)
        except ConnectionError:
            raise
        except OSError as error:
            raise FileTrouble(path, error) from None
        return place

    def as_list(self, values: Sequence[bytes]) -> bytes:
        """A result that loads as the list of these, which are by rank."""
        cutter = pickles.Cutter()
        _Pickler(cutter).dump(
            [_Nested(each[FILE_COUNT.size :], self._places[n]) for n, each in enumerate(values)]
        )
        cutter.cut()
        body = cutter.body(lambda chunks: self.add_file(len(values), chunks))
        return FILE_COUNT.pack(self._count) + body

    def as_exception(self, rank: int, value: bytes, heading: str) -> bytes:
        """A rank's failure as the call's, with `heading` above its traceback."""
        paths = [self._path(place) for place in self._places[rank]]
        pickled, trace = pickles.load(value[FILE_COUNT.size :], paths, pickles.read_file)
        self.discard()
        return Values.result((pickled, heading + trace), self._drafts, write_file)

    def discard(self) -> None:
        with self._lock:
            self._is_discarded = True
            for place in reversed(range(self._count)):
                with contextlib.suppress(OSError):
                    os.unlink(self._path(place))

    def _path(self, place: int) -> str:
        return f"{self._drafts}.{place}"


class _Nested(NamedTuple):
    body: bytes
    places: Sequence[int]


class _Pickler(pickle.Pickler):
    def __init__(self, cutter: "pickles.Cutter") -> None:
        super().__init__(cutter, pickles.PROTOCOL, buffer_callback=cutter.keeps_in_band)
        self._cutter = cutter

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, _Nested):
            return self._cutter.reduced_to((pickles.NESTED, tuple(value)))
        return NotImplemented
