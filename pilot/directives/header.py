"""Finds the directives at the top of a script, and splits them into options."""

import contextlib
import re
import shlex
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from pilot.directives import BATCH_MARKS, MARKS, PQ_MARK
from pilot.model.errors import Refused

_DIRECTIVE = re.compile(rf"\s*({'|'.join(MARKS)})([\s-].*|)", re.IGNORECASE)
_WORD = re.compile(r"""(?:[^\s'"\\]|\\.?|'[^']*'|"(?:[^"\\]|\\.)*")+|['"]""")
_BEFORE_COMMENT = re.compile(r"""(?:[^#'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*(?=#)""")
_PBS = BATCH_MARKS["pbs"]  # its lines may be indented or continued, and follow lines with a colon
_CONTINUED = re.compile(r"(?<!\\)(\\\\)*\\$")
_MOST_NOTES = 12
ENVIRONMENT, COMMAND_LINE = 0, -1  # the lines of options that stand in no script


class Directive(NamedTuple):
    line: int
    mark: str
    text: str  # what follows the mark


class Option(NamedTuple):
    line: int
    name: str | None  # None if the reader does not know it
    value: str
    typed: str  # the option as written, for messages


class Sbatch:
    """A call of the stand-in for sbatch."""

    def __init__(
        self, path: str, body: bytes, options: Sequence[Option], reads_variables: bool = True
    ) -> None:
        self.path = path  # absolute; empty if the script has no file
        self.body = body
        self.options = options  # on its command line
        self.reads_variables = reads_variables  # SBATCH_*, which mean nothing to srun
        # Filled in when the script is read: the options that the stand-in itself acts on or keeps.
        self.own: dict[str, str] = {}


class Header:
    """A script's directives, and notes on what is ignored in them."""

    def __init__(self, script: str) -> None:
        self.script = script
        self.directives: list[Directive] = []
        self.ignored: list[tuple[int, str]] = []
        self.remarks: list[str] = []  # on the script as a whole
        self.sbatch: Sbatch | None = None

    @property
    def dialect(self) -> str | None:
        """The batch system whose directives count, if it has any."""
        marks = {directive.mark for directive in self.directives}
        found = next((name for name, mark in BATCH_MARKS.items() if mark in marks), None)
        return "slurm" if self.sbatch else found

    def ignore(self, line: int, what: str, why: str) -> None:
        self.ignored.append((line, f"ignored {what} ({why})."))

    def notes(self) -> list[str]:
        notes = [f"{self._place(line)}: {text}" for line, text in sorted(self.ignored)]
        if len(notes) > _MOST_NOTES:
            rest = sorted({line for line, _ in sorted(self.ignored)[_MOST_NOTES:]})
            notes[_MOST_NOTES:] = [f"{self.script}: also lines {', '.join(map(str, rest))}."]
        return notes + [f"{self.script}: {text}" for text in self.remarks]

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Puts the script's name and this line before any `Refused` that the block raises."""
        try:
            yield
        except Refused as error:
            raise Refused(f"{self._place(line)}: {error}") from None

    @contextlib.contextmanager
    def about(self, option: Option) -> Iterator[None]:
        """Like `at`, and names the option too."""
        with self.at(option.line):
            try:
                yield
            except Refused as error:
                raise Refused(f"in {option.typed}, {error}") from None

    def options(
        self,
        mark: str,
        name_of: Callable[[str], str | None],
        flags: Container[str],
        tight_comments: bool = False,
    ) -> Iterator[Option]:
        """The options in the lines that start with `mark`.

        `name_of` maps a spelling, such as `-N` or `--nodes`, to the option's name. The options
        named in `flags` take no separate value. With `tight_comments`, a # starts a comment even
        within a word.
        """
        for line, found, text in self.directives:
            if found == mark:
                with self.at(line):
                    words = _words(text, tight_comments)
                    options = list(split_options(line, words, name_of, flags))
                yield from options

    def _place(self, line: int) -> str:
        return self.script if line <= ENVIRONMENT else f"{self.script}, line {line}"


def read_header(script: str, text: str) -> Header:
    """Finds a script's directives. As in Slurm and PBS, they end at its first command."""
    header, ended = Header(script), set[str]()  # the marks that no longer count
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        found = _DIRECTIVE.fullmatch(line)
        if not found:
            if line.strip()[:1] not in ("", "#"):
                ended.update(mark for mark in MARKS if (mark, line[0]) != (_PBS, ":"))
            continue
        mark, rest = found[1].upper(), found[2].strip()
        exact = (line.lstrip() if mark == _PBS else line).startswith(mark)
        while mark == _PBS and mark not in ended and _CONTINUED.search(rest):
            rest = rest[:-1] + next(lines, (0, ""))[1].rstrip()
        if not rest or not (exact or rest.startswith("-")):
            continue  # an ordinary comment
        if mark in ended:
            header.ignore(number, line.strip(), "it follows the first command")
        elif not exact and mark != PQ_MARK:
            header.ignore(number, line.strip(), f"it does not start with {mark}")
        else:
            header.directives.append(Directive(number, mark, rest))
    return header


def _words(text: str, tight_comments: bool) -> list[str]:
    words = []
    if tight_comments and (code := _BEFORE_COMMENT.match(text)):
        text = code[0]
    for raw in _WORD.findall(text):
        if raw.startswith("#"):
            break
        try:
            words += shlex.split(raw)
        except ValueError:
            raise Refused("a quote or a backslash is left open. Close it.") from None
    return words


def split_options(
    line: int,
    words: Sequence[str],
    name_of: Callable[[str], str | None],
    flags: Container[str],
) -> Iterator[Option]:
    """The options in these words; `Header.options` explains `name_of` and `flags`."""
    words = list(words)
    while words:
        word = typed = words.pop(0)
        if word[:1] in ("\N{EN DASH}", "\N{EM DASH}"):
            raise Refused(f"{word} starts with a typographic dash. Type plain hyphens.")
        if word.startswith("--"):
            spelling, joined, value = word.partition("=")
            spelling = spelling.lower().replace("_", "-")
        else:
            spelling, joined, value = word[:2], word[2:], word[2:]
        name = name_of(spelling) if word.startswith("-") else None
        if name in flags and joined and not word.startswith("--"):  # as in -Qv
            words.insert(0, f"-{joined}")
            typed, value = spelling, ""
        takes_next = name not in flags if name else bool(words) and not words[0].startswith("-")
        if takes_next and not joined:
            if not words:
                raise Refused(f"{word} has no value. Give one.")
            value = words.pop(0)
            typed += f" {value}"
        yield Option(line, name, value, typed)
