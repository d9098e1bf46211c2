"""The batch scripts of jobs that are to be retried, as those are now."""

import contextlib
import functools
from collections.abc import Iterable, Sequence

from pilot.client.script import start_of
from pilot.directives.header import read_header
from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.model.units import counted
from pilot.protocol.rpc import Api

Bodies = list[tuple[int, bytes | None]]


def new_bodies(server: Api, selectors: Iterable[str]) -> tuple[Bodies, list[str]]:
    """The scripts that have changed, in the form of `Api.retry`, and notes for the user."""
    found = [_stored_scripts(server, selector) for selector in selectors]
    stored, is_brief = [row for rows, _ in found for row in rows], all(each for _, each in found)
    bodies: Bodies = []
    notes, old, last = [], b"", None
    read = functools.lru_cache(16)(_read)
    for job, path, given, waiting in stored:
        old = old if given is None else given
        try:
            body = read(path)
        except OSError as error:
            notes.append(f"Job {job} keeps the script that it had: {path}: {error.strerror}.")
            continue
        if body == old:
            continue
        start_of(path, path, body, executable=False)
        bodies.append((job, None if is_brief and body == last else body))
        last = body
        also = f", and so do its {counted(waiting, 'waiting task')}" if waiting else ""
        notes.append(f"Job {job} takes {path} as it is now{also}.")
        if _directives(body) != _directives(old):
            notes.append("Its changed directives do not count. Submit it anew for those.")
    return bodies, notes


def _stored_scripts(
    server: Api, selector: str
) -> tuple[Sequence[tuple[int, str, bytes | None, int]], bool]:
    """Older servers refuse one form or both. Any other reason `retry` gives again."""
    with contextlib.suppress(Refused):
        return server.stored_scripts(selector, True), True
    with contextlib.suppress(Refused):
        return server.stored_scripts(selector), False
    return (), False


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(limits.SCRIPT_BYTES + 1)


@functools.lru_cache(2)
def _directives(body: bytes) -> list[tuple[str, str]]:
    return [(mark, text) for _, mark, text in read_header("", decode_text(body)).directives]
