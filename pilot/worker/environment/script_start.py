"""How to run the copy of a stored script, so that it takes itself for the original."""

import codecs
import functools
import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from pilot.model.script import Script

_SHELLS = ("sh", "bash", "dash", "ksh")
_NAMELESS = "pq-script"  # `$0` of a script from standard input
_OWN_SOURCE = re.compile(rb"(?<!\\)\$(\{?)BASH_SOURCE(?:\[(?:0|-1)\]|(?![\w[]))")
# The parts of shell code in which a quote or a dollar sign means something else than around them.
_PARTS = re.compile(
    rb"""(?P<comment> (?<![^\s;]) \#[^\n]* )
    | (?P<expanded>
        \\. | <<-? \s* (?P<end>[A-Za-z_]\w*) .*? \n\t* (?P=end) \n | " (?:[^"\\]|\\.)* "
        | \b (?: trap\s+ | PS4= ) '[^']*' )
    | (?P<literal> <<-? \s* ['"\\] (?P<quoted_end>\w+) .*? \n\t* (?P=quoted_end) \n | '[^']*' )""",
    re.VERBOSE | re.DOTALL,
)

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
    body: bytes
    takes_prelude: bool = False  # it is for a shell, though it has no `kind`

    def text(self, prelude: str) -> bytes:
        """Of the copy. The prelude shares its first line, so that the lines keep their numbers."""
        return os.fsencode(prelude) + self.body if self.takes_prelude else self.body

    def arguments(self, script: Script, copy: str, prelude: str) -> Sequence[str]:
        """All but the script's own. A shell runs `prelude` after its login files."""
        name = script.path or _NAMELESS
        if self.kind == "shell":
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
    if program == "zsh":  # whose `eval` would read the whole script before it runs any of it
        name = os.fsencode(f"0={shlex.quote(script.path or _NAMELESS)}; ")
        return Start(interpreter, "", name + body, takes_prelude=True)
    if program in _SHELLS:
        interpreter = tuple(word for word in interpreter if word not in ("-", "--"))
        if (code := _with_own_source(body)) is None:
            return Start(interpreter, "", body, takes_prelude=True)
        return Start(interpreter, "shell", code)
    return Start(interpreter, "python" if re.fullmatch(r"python[\d.]*", program) else "", body)


def _with_own_source(body: bytes) -> bytes | None:
    """bash leaves `BASH_SOURCE` empty in `eval`, but in a script's own code it equals `$0`.

    None if the script uses it in any other way, or within text that may be for another script.
    """
    if b"BASH_SOURCE" not in body:
        return body
    parts = _PARTS.finditer(body)
    if any(b"BASH_SOURCE" in (part["literal"] or b"") for part in parts):
        return None
    replaced = _OWN_SOURCE.sub(rb"$\g<1>0", body)
    code = _PARTS.sub(lambda part: b"" if part["comment"] else part[0], replaced)
    return None if re.search(rb"(?<!\\\$)(?<!\\\$\{)BASH_SOURCE", code) else replaced
