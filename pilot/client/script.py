"""As with sbatch, a script in the current folder needs neither `./` nor an execute bit."""

import codecs
import os
import re
from collections.abc import Sequence

from pilot.directives import may_have_directives
from pilot.model import limits
from pilot.model.errors import Refused

_HEAD_BYTES = 512
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_INTERPRETERS = (*_SHELLS, "csh", "tcsh", "perl", "Rscript", "python")
_TAKES_CODE = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_TAKES_A_VALUE = re.compile(r"[-+][a-z]*[oO]|-[WX]|--(rcfile|init-file)")


def find_script(program: str, cwd: str) -> str | None:
    """The path by which a task in `cwd` reaches the file that `program` names, if there is one.

    A bare name that is on the PATH too means the local file only if that is clearly a program.
    """
    local = program if "/" in program else f"./{program}"
    for path in (local, os.path.abspath(program)):
        whole = os.path.join(cwd, path)
        if not os.path.isfile(whole):
            continue
        is_program = "/" in program or os.access(whole, os.X_OK) or b"#!" in _head(whole)[:5]
        if is_program or not _is_on_path(program):
            return path
    return None


def read_script(program: str, cwd: str) -> tuple[str, bytes]:
    """The absolute path and the bytes of a text file that `program` names; else both are empty."""
    if (path := find_script(program, cwd)) is None:
        return "", b""
    path = os.path.abspath(os.path.join(cwd, path))
    try:
        with open(path, "rb") as file:
            head = file.read(512)
            is_text = b"#" in head[:4] or b"\0" not in head
            return (path, head + file.read(limits.SCRIPT_BYTES)) if is_text else ("", b"")
    except OSError:
        return "", b""  # a program may be executable without being readable


def has_header(program: str, cwd: str) -> bool:
    if not may_have_directives(data := read_script(program, cwd)[1]):
        return False
    from pilot.directives.header import read_header

    return bool(read_header(program, data.decode(errors="replace")).directives)


def script_of_interpreter(words: Sequence[str]) -> str | None:
    """The file in a command such as `bash -eo pipefail job.sh`."""
    if words[0].rpartition("/")[2].rstrip("0123456789.") not in _INTERPRETERS:
        return None
    rest = iter(words[1:])
    for word in rest:
        if _TAKES_CODE.fullmatch(word):
            return None
        if _TAKES_A_VALUE.fullmatch(word):
            next(rest, None)
        elif not word.startswith(("-", "+")):
            return word
    return None


def launcher(program: str, cwd: str) -> tuple[str, ...]:
    """The words that start `program` in a task whose folder is `cwd`."""
    path = find_script(program, cwd)
    if path is None:
        return (program,)
    whole = os.path.join(cwd, path)
    head = _head(whole)
    return start_of(program, path, head, os.access(whole, os.X_OK))


def start_of(program: str, path: str, head: bytes, executable: bool) -> tuple[str, ...]:
    """The words that start a file which begins with `head`. Refuses one that cannot start."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"#\0!\0", b"\0#\0!")):
        raise Refused(
            f"{program} is saved as UTF-16, which no interpreter reads. Save it as UTF-8 with "
            f"Unix line ends, for example with `dos2unix {program}`."
        )
    line = head.removeprefix(codecs.BOM_UTF8).partition(b"\n")[0]
    if not line.startswith(b"#!"):
        if b"\0" in head or (executable and not head):
            return (path,)
        if b"\r" in line.rstrip():
            raise Refused(
                f"{program}, line 1: its lines end in a carriage return (CR) alone, so a shell "
                f"would read them as one. Convert the file with `mac2unix {program}`."
            )
        return _interpreted(["/bin/sh"], path, head)
    if b"\r" in line:
        raise Refused(
            f"{program}, line 1: the shebang ends in a carriage return (CR, a Windows line end), "
            f"so Linux cannot find the interpreter. Convert the file with `dos2unix {program}`."
        )
    # Like Linux, pass all that follows the interpreter as one argument.
    interpreter = os.fsdecode(line[2:]).strip().split(None, 1)
    if executable and interpreter and head.startswith(b"#!"):
        return (path,)
    return _interpreted(interpreter or ["/bin/sh"], path, head)


def _interpreted(interpreter: list[str], path: str, head: bytes) -> tuple[str, ...]:
    is_shell = any(os.path.basename(word) in _SHELLS for word in interpreter)
    if is_shell and head.startswith(codecs.BOM_UTF8):  # which a shell would take for a command
        return (*interpreter, "-c", 'eval "$(tail -c +4 "$0")"', path)
    return (*interpreter, path)


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""


def _is_on_path(program: str) -> bool:
    return any(os.access(os.path.join(folder, program), os.X_OK) for folder in os.get_exec_path())
