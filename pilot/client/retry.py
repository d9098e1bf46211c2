"""Runs failed and canceled tasks again, with their batch scripts as those are now."""

from pilot.client.script import start_of
from pilot.directives.header import read_header
from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.model.units import counted
from pilot.protocol.rpc import Api


def retry(server: Api, selector: str) -> tuple[int, list[str]]:
    """How many tasks wait again, and notes for the user."""
    try:
        stored = server.stored_scripts(selector)
    except Refused:  # by a server of 0.1.0, or for a reason that `retry` gives again
        stored = ()
    bodies, notes = [], []
    for job, path, old, waiting in stored:
        try:
            with open(path, "rb") as file:
                body = file.read(limits.SCRIPT_BYTES + 1)
        except OSError as error:
            notes.append(f"Job {job} keeps the script that it had: {path}: {error.strerror}.")
            continue
        if body == old:
            continue
        start_of(path, path, body, executable=False)
        bodies.append((job, body))
        also = f", and so do its {counted(waiting, 'waiting task')}" if waiting else ""
        notes.append(f"Job {job} takes {path} as it is now{also}.")
        if _directives(body) != _directives(old):
            notes.append("Its changed directives do not count. Submit it anew for those.")
    count = server.retry(selector, bodies) if bodies else server.retry(selector)
    return count, notes


def _directives(body: bytes) -> list[tuple[str, str]]:
    return [(mark, text) for _, mark, text in read_header("", decode_text(body)).directives]
