"""The end of a task's output, as lines."""

import codecs
import re
from collections import deque

from pilot.cli.render.log_notes import discard_note, origin_mark
from pilot.cli.render.table import DIM, Line, Styled
from pilot.output.attempt_reader import Origin, is_shared
from pilot.output.tail import TailReader
from pilot.protocol.rpc import Api

_MOST_BYTES = 256 << 10  # read at a time
_MOST_LINES = 5000
_LONGEST_LINE = 2000  # a longer one is divided, so that wrapping it stays quick
_COLOUR_OR_ERASE = re.compile(r"\x1b\[[0-9;]*[mK]")


class Log:
    """For one feed, since its reader keeps that feed's connection."""

    def __init__(self, job: int, task: int | None, stderr: bool) -> None:
        self._job, self._task, self._stderr = job, task, stderr
        self._reader: TailReader | None = None

    def fetch(self, server: Api) -> list[Line]:
        task = server.tasks(str(self._job), self._task, (), 0)["rows"][0]
        reader = self._reader
        if reader is None or reader.is_rewritten or task["attempt"] != self._attempt:
            reader = self._begin(server, task["task"], task["attempt"])
        self._reader = None  # a read that fails may lose what it had taken, so the next starts anew
        for origin, data in reader.marked():
            self._add(origin, data)
        self._reader = reader
        rest = [_line(self._open_line)] if self._open_line else []
        notes = [discard_note(self._view, self._stderr)]
        if not notes[0] and is_shared(self._view, self._stderr):
            notes.append("The job's tasks all write to this file.")
        if self._has_dropped:
            whole = f"{self._job}.{task['task']}" if self._view["array"] else str(self._job)
            option = " --stderr" * self._stderr
            notes.append(f"This is only the end. `pq logs {whole}{option}` prints all of it.")
        if not (self._lines or rest or notes[0]):
            notes.append("Nothing yet." if task["ended"] is None else "Nothing here.")
        return [*([Styled(note, DIM)] for note in notes if note), *self._lines, *rest]

    def _begin(self, server: Api, task: int, attempt: int) -> TailReader:
        self._view = server.output(str(self._job))
        self._attempt: int = attempt
        self._lines = deque[Line](maxlen=_MOST_LINES)
        self._open_line, self._has_dropped = "", False
        self._origin: Origin | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        return TailReader(server, self._view, task, self._stderr, _MOST_BYTES, self._skip)

    def _skip(self) -> None:
        """What was read before does not lead up to what comes next."""
        self._lines.clear()
        self._open_line, self._origin, self._has_dropped = "", None, True

    def _add(self, origin: Origin | None, data: bytes) -> None:
        new: list[Line] = []
        if origin != self._origin:
            new += [_line(self._open_line)] if self._open_line else []
            new.append([Styled(origin_mark(self._view, origin), DIM)])
            self._origin, self._open_line = origin, ""
        *whole, rest = (self._open_line + self._decoder.decode(data)).split("\n")
        rest = rest[rest.rfind("\r", 0, len(rest.rstrip("\r"))) + 1 :]
        done = len(rest) - len(rest) % _LONGEST_LINE
        self._open_line = rest[done:]
        self._has_dropped |= len(whole) > _MOST_LINES
        for text in [*whole[-_MOST_LINES:], *[rest[:done]] * bool(done)]:
            ((shown, _),) = _line(text)
            starts = range(0, len(shown) or 1, _LONGEST_LINE)
            new += ([Styled(shown[start : start + _LONGEST_LINE])] for start in starts)
        self._has_dropped |= len(self._lines) + len(new) > _MOST_LINES
        self._lines += new


def _line(text: str) -> Line:
    """As a terminal would leave it: a progress bar shows its last state, and colours are gone."""
    return [Styled(_COLOUR_OR_ERASE.sub("", text).rstrip("\r").rpartition("\r")[2])]
