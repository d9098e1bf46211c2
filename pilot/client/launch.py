"""Starts a server that outlives its caller."""

import os
import subprocess
import sys

from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol.folder import Folder
from pilot.protocol.startup import ServerOptions, StartupAnswer, pq_python


def start_server(folder: Folder, options: ServerOptions = ServerOptions()) -> bool:  # noqa: B008
    """Returns once the new server listens; False if another one holds the folder.

    That one may still be starting, or may be unreachable: `find_server` and `dial` tell.
    """
    folder.create()
    try:
        log = os.open(folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError as error:
        raise ServerUnavailable(f"Cannot write {folder.log}: {error.strerror}.") from None
    try:
        with subprocess.Popen(
            [*pq_python("pilot.server"), folder.path, options.to_text()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            start_new_session=True,
        ) as starter:
            assert starter.stdout is not None
            answer, _, message = starter.stdout.read().decode(errors="replace").partition(" ")
    except OSError as error:
        raise ServerUnavailable(f"Cannot run {sys.executable}: {error.strerror}.") from None
    finally:
        os.close(log)
    if answer == StartupAnswer.REFUSED:
        raise Refused(message)
    if answer not in (StartupAnswer.LISTENING, StartupAnswer.TAKEN):
        raise ServerUnavailable(message or f"The server did not start. See {folder.log}.")
    return answer == StartupAnswer.LISTENING
