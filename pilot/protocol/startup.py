"""What a new server is told, and the one word that it answers on its standard output."""

import json
import sys
from typing import NamedTuple

IN_NOTIFY = "PQ_IN_NOTIFY"  # for the `notify` line: the folder of the server that runs it


class ServerOptions(NamedTuple):
    config: str | None = None  # an absolute path
    host: str | None = None
    port: int | None = None
    takeover: bool = False
    trial: bool = False  # only find out whether it could start, and answer as if it had

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "ServerOptions":
        return cls(*json.loads(text)[: len(cls._fields)])


class StartupAnswer:
    LISTENING = "listening"
    TAKEN = "taken"  # another server holds the folder
    REFUSED = "refused"  # a space and the message follow, here and below
    FAILED = "failed"


def pq_python(module: str) -> tuple[str, ...]:
    """The command that runs one of pq's modules, whatever the current folder holds.

    `python -m` would let a user's `pilot.py` or `random.py` there shadow the real one.
    """
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
        f"runpy.run_module('{module}', run_name='__main__')"
    )
    same_encoding = ("-X", "utf8") if "utf8" in sys._xoptions else ()
    return sys.executable, *same_encoding, "-c", code
