"""Reads what a task asks of the real sbatch or qsub, on its command line and in its script."""

import contextlib
import os
import shutil
from collections.abc import Callable, Container, Sequence

from pilot.directives import BATCH_MARKS
from pilot.directives.header import Option, read_header, split_options
from pilot.model.errors import Refused

_NEED_NO_SCRIPT = ("--wrap", "--help", "--usage", "--version", "-I", "-- ")


def read_submit(
    dialect: str,
    arguments: Sequence[str],
    name_of: Callable[[str], str | None],
    flags: Container[str],
) -> tuple[str | None, list[Option]]:
    """The script's path, and the options from the weakest on. The real command reports faults."""
    typed, in_header, script = list[Option](), list[Option](), None
    with contextlib.suppress(Refused, OSError):
        for option in split_options(0, arguments, name_of, flags):
            if option.typed == "-" or not option.typed.startswith("-"):
                script = option.typed.removesuffix(f" {option.value}")
                break
            typed.append(option)
        if not any(option.typed.startswith(_NEED_NO_SCRIPT) for option in typed):
            header = read_header("", _text_of(script))
            in_header += header.options(BATCH_MARKS[dialect], name_of, flags, dialect == "slurm")
    return script, [*in_header, *typed]


def _text_of(script: str | None) -> str:
    if script in (None, "-", "/dev/stdin") and not os.isatty(0):
        _keep_input()
        script = "/dev/stdin"
    if script is None or not os.path.isfile(script):
        return ""
    with open(script, errors="replace") as file:
        return file.read()


def _keep_input() -> None:
    """Turns standard input into a file, so that the real command can read it again."""
    with open(os.memfd_create("script"), "wb") as kept, open(0, "rb", closefd=False) as piped:
        shutil.copyfileobj(piped, kept)
        kept.seek(0)
        os.dup2(kept.fileno(), 0)
