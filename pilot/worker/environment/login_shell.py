"""Runs a prelude after the login files of a shell that, unlike bash, has no hook for that."""

import os
import re
from collections.abc import Sequence

from pilot.worker.io.waits import touch

_SHELLS = ("sh", "dash", "ksh", "zsh")
_FLAGS = re.compile(r"-[a-np-zA-Z]+|--login")  # -o takes a value
_SHEBANG_BYTES = 256


def with_prelude(argv: Sequence[str], cwd: str, prelude: str) -> Sequence[str]:
    """`argv`, changed only if it starts such a login shell, by name or by its script's shebang."""
    words = argv if _is_shell(argv[0]) else (*_shebang(argv[0], cwd), *argv)
    if not _is_shell(words[0]):
        return argv
    end = next((n for n, word in enumerate(words) if n and not _FLAGS.fullmatch(word)), 0)
    letters = "".join(words[1:end]).replace("--login", "l")
    if "l" not in letters or "s" in letters or words[end].startswith(("-", "+")):
        return argv
    if "c" in letters:
        return *words[:end], prelude + words[end], *words[end + 1 :]
    if os.path.basename(words[0]) == "zsh":  # whose scripts can tell that they are being sourced
        return argv
    script = '"$0"' if "/" in words[end] else '"./$0"'
    return *words[:end], "-c", f"{prelude}. {script}", *words[end:]


def _is_shell(program: str) -> bool:
    return os.path.basename(program) in _SHELLS


def _shebang(program: str, cwd: str) -> list[str]:
    if "/" not in program:
        return []
    touch(os.path.join(cwd, program))
    try:
        descriptor = os.open(os.path.join(cwd, program), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            line = os.pread(descriptor, _SHEBANG_BYTES, 0).partition(b"\n")[0]
        finally:
            os.close(descriptor)
    except OSError:
        return []
    return os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []
