"""A command written as one text, split into words as a shell would, though none is involved."""

import os
import re

from pilot.model.errors import Refused

_PIECE = re.compile(
    r"""(?P<space>[^\S\n]+)|\\\n|\\(?P<escaped>.)|'(?P<single>[^']*)'"""
    r"""|"(?P<double>(?:[^"\\]|\\.)*)"|(?P<bare>[^\s'"\\]+|\n)""",
    re.DOTALL,
)
# What a shell would act on outside quotes, and at the start of a word.
_ACTIVE = re.compile(r"&&|\|\||>>|[|&;<>()`*?\n]|\$\S*|\[.*\]|\{[^{}]*(?:,|\.\.)[^{}]*\}")
_ACTIVE_AT_START = re.compile(r"[#~]")
_ACTIVE_IN_QUOTES = re.compile(r"`|\$[\w{(@*#?$!][\w}]*")
_SHELL = re.compile(r"(ba|da|k|z|t?c)?sh")


def split(text: str) -> list[str]:
    """Refuses what only a shell could do, since the program would get it as a plain word."""
    text = text.strip()
    if assignment := re.match(r"[A-Za-z_]\w*=", text):
        raise Refused(f"only a shell sets a variable with {assignment[0]}. Put it under `env`.")
    words: list[str] = []
    in_word, position = False, 0
    while position < len(text):
        piece = _PIECE.match(text, position)
        if not piece:
            raise Refused("a quote or a backslash is left open. Close it.")
        position = piece.end()
        if piece.lastgroup == "space":
            in_word = False
        elif piece.lastgroup:  # or else the line is only continued
            if not in_word:
                words.append("")
            words[-1] += _plain(piece.lastgroup, piece[piece.lastgroup], words, in_word)
            in_word = True
    return words


def _plain(kind: str, text: str, words: list[str], in_word: bool) -> str:
    active = None
    if kind == "bare":
        active = (not in_word and _ACTIVE_AT_START.match(text)) or _ACTIVE.search(text)
    elif kind == "double":
        if not _is_shell_code(words):
            active = _ACTIVE_IN_QUOTES.search(re.sub(r"\\.", " ", text))
        text = re.sub(r"""\\(?:\n|([$`"\\]))""", lambda found: found[1] or "", text)
    if active:
        what = "a second line" if active[0] == "\n" else f"`{active[0]}`"
        raise Refused(
            f"{what} needs a shell, and none is involved. Write `sh -c '...'` around the "
            "command, or put plain text in single quotes."
        )
    return text


def _is_shell_code(words: list[str]) -> bool:
    """Whether the last word is code for a shell, which will expand its variables in the task."""
    has_shell = any(_SHELL.fullmatch(os.path.basename(word)) for word in words[:-2])
    return has_shell and bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[-2]))
