"""A server in the background. See `pilot.client.launch`, which reads its one word."""

import os
import sys

from autoalloc.stand_ins import drop_stand_ins
from pilot.model.errors import PilotError, Refused
from pilot.protocol.claims import standing_claim
from pilot.protocol.folder import Folder
from pilot.protocol.startup import ServerOptions, StartupAnswer
from pilot.server.io.log import log


def _answer(text: str) -> None:
    """Tells the starting process how the start went. Only the first answer is delivered."""
    try:
        os.write(1, text.encode(errors="backslashreplace"))
    except OSError:
        log("Whoever started this server is no longer waiting for it.")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _main(folder: Folder, options: ServerOptions) -> None:
    if not (options.takeover or options.trial) and standing_claim(
        folder
    ):  # before the slow imports
        _answer(StartupAnswer.TAKEN)
        return
    from pilot.server.main import serve

    try:
        if not serve(folder, options, lambda: _answer(StartupAnswer.LISTENING)):
            _answer(StartupAnswer.TAKEN)
    except PilotError as error:
        log(str(error))
        word = StartupAnswer.REFUSED if isinstance(error, Refused) else StartupAnswer.FAILED
        _answer(f"{word} {error}")


def _detach() -> bool:
    """True in the child, so that the starter has none to reap."""
    try:
        return not os.fork()
    except OSError as error:
        _answer(
            f"{StartupAnswer.FAILED} The server cannot start a process: {error.strerror}. "
            "See `ulimit -u`, and end some."
        )
        return False


drop_stand_ins(os.environ)
if _detach():
    _main(Folder(sys.argv[1]), ServerOptions.from_text(sys.argv[2]))
os._exit(0)  # a thread may still be waiting on a batch command
