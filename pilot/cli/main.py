"""The entry point: it runs a command, and turns errors into exit codes."""

import gc
import io
import os
import sys
from typing import NoReturn

from autoalloc.stand_ins import drop_stand_ins
from pilot.cli.exit_codes import EXIT_INTERRUPTED, EXIT_NO_SERVER, EXIT_REFUSED
from pilot.cli.render.terminal import complain, drop_output
from pilot.model.errors import PilotError, ServerUnavailable


def main() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # it could open no path with an accent in it
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _prepare_streams()
    drop_stand_ins(os.environ)
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough
        code = 0
        drop_output(sys.stdout)
    except OSError as error:
        _explain_system_error(error)
        code = EXIT_REFUSED
        drop_output(sys.stdout)
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    gc.freeze()  # or Python's exit takes milliseconds to look for garbage
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    try:
        if arguments[:1] == ["submit"] and "_PQ_COMPLETE" not in os.environ:
            from pilot.cli.submitting import submit_if_plain

            if submit_if_plain(arguments[1:]):
                return 0
        from pilot.cli import tree

        return tree.run(arguments)
    except SystemExit as done:
        return int(done.code or 0)
    except PilotError as error:
        complain(str(error))
        return EXIT_NO_SERVER if isinstance(error, ServerUnavailable) else EXIT_REFUSED


def _explain_system_error(error: OSError) -> None:
    if isinstance(error, FileNotFoundError) and not error.filename:  # as from `os.getcwd`
        complain("The current folder no longer exists. Change to one that does.")
    else:
        place = f"{error.filename}: " if error.filename else ""
        complain(f"{place}{error.strerror or error}. Put that right and try again.")


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
