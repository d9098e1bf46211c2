"""How to run the copy of a stored script, so that it takes itself for the original."""

import codecs
import functools
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from pilot.model.script import Script

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_NAMELESS = "pq-script"  # `$0` of a script from standard input
_OWN_SOURCE = re.compile(rb"(?<!\\)\$(\{?)BASH_SOURCE(?:\[0\]|(?![\w[]))")
_QUOTED_HERE_DOCUMENT = re.compile(rb"""(<<-?\s*['"\\](\w+)['"]?.*?\n\t*\2$)""", re.DOTALL | re.M)

# It also runs under Python 2. With -c, `sys.path[0]` is the current folder, unless -I or -P is on.
_PYTHON = """\
def _pq_load():
    import os, sys
    copy, sys.argv = sys.argv[1], sys.argv[2:]
    path = os.path.abspath(sys.argv[0])
    if sys.path[:1] == ['']:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    import linecache
    with open(copy, 'rb') as file:
        body = file.read()
    linecache.cache[path] = len(body), None, body.decode('utf-8', 'replace').splitlines(True), path
    globals()['__file__'] = path
    del globals()['_pq_load']
    return compile(body, path, 'exec')
exec(_pq_load())"""


class Start(NamedTuple):
    interpreter: tuple[str, ...]
    kind: str  # "shell", "python", or empty for one that cannot be told another name
    body: bytes  # of the copy

    def arguments(self, script: Script, copy: str, prelude: str) -> Sequence[str]:
        """All but the script's own. A shell runs `prelude` after its login files."""
        name = script.path or _NAMELESS
        if self.kind == "shell":  # on one line, so that the script's lines keep their numbers
            code = f'{prelude}eval "$(command -p cat {shlex.quote(copy)})"'
            return *self.interpreter, "-c", code, name
        if self.kind == "python":
            return *self.interpreter, "-c", _PYTHON, copy, name
        return *self.interpreter, copy


@functools.lru_cache(64)
def start_for(script: Script) -> Start:
    body = script.body.removeprefix(codecs.BOM_UTF8)
    line = os.fsdecode(body[2:].partition(b"\n")[0]).strip() if body.startswith(b"#!") else ""
    # Like Linux, pass all that follows the interpreter as one argument.
    interpreter = tuple(line.split(None, 1)) or (script.shell,)
    words = line.split() or [script.shell]
    if os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word[0] != "-" and "=" not in word] or words
    program = os.path.basename(words[0])
    if program in _SHELLS:
        interpreter = tuple(word for word in interpreter if word not in ("-", "--"))
        return Start(interpreter, "shell", _with_own_source(body))
    return Start(interpreter, "python" if re.fullmatch(r"python[\d.]*", program) else "", body)


def _with_own_source(body: bytes) -> bytes:
    """bash leaves `BASH_SOURCE` empty in `eval`. In a script's own text it equals `$0`."""
    if b"BASH_SOURCE" not in body:
        return body
    pieces = _QUOTED_HERE_DOCUMENT.split(body)  # code, a document and its delimiter, in turn
    return b"".join(
        piece if n % 3 else _OWN_SOURCE.sub(rb"$\g<1>0", piece)
        for n, piece in enumerate(pieces)
        if n % 3 != 2
    )
