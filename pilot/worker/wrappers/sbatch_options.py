"""Reads what a task asks of the real sbatch, on its command line and in the script's header."""

import contextlib
import os
import shutil
from collections.abc import Sequence

from pilot.directives import BATCH_MARKS
from pilot.directives.header import read_header, split_options
from pilot.directives.slurm.options import FLAGS, name_of
from pilot.model.errors import Refused

_NEEDS_NO_SCRIPT = {"wrap", "help", "usage", "version"}


def read_submit(arguments: Sequence[str]) -> dict[str | None, str]:
    """The options by name, as far as they can be read. sbatch itself reports any fault."""
    typed: dict[str | None, str] = {}
    in_header: dict[str | None, str] = {}
    script = None
    with contextlib.suppress(Refused, OSError):
        for option in split_options(0, arguments, name_of, FLAGS):
            if not option.typed.startswith("-"):
                script = option.typed.removesuffix(f" {option.value}")
                break
            typed[option.name] = option.value
        if not typed.keys() & _NEEDS_NO_SCRIPT:
            header = read_header("", _text_of(script))
            for option in header.options(BATCH_MARKS["slurm"], name_of, FLAGS, tight_comments=True):
                in_header[option.name] = option.value
    return {"job-name": os.path.basename(script or "sbatch"), **in_header, **typed}


def _text_of(script: str | None) -> str:
    if script in (None, "/dev/stdin") and not os.isatty(0):
        _keep_input()
        script = "/dev/stdin"
    if script is None or not os.path.isfile(script):
        return ""
    with open(script, errors="replace") as file:
        return file.read()


def _keep_input() -> None:
    """Turns standard input into a file, so that sbatch can read it again."""
    with open(os.memfd_create("script"), "wb") as kept, open(0, "rb", closefd=False) as piped:
        shutil.copyfileobj(piped, kept)
        kept.seek(0)
        os.dup2(kept.fileno(), 0)
