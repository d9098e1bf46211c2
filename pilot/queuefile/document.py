"""YAML as a tree of text with line numbers.

The usual loaders turn `10:00` into 600, `0123` into 83 and `no` into false, let a repeated key
win silently, and follow any nesting and any number of aliases. This one does none of that.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from pilot.model import limits, values
from pilot.model.errors import Refused

FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MOST_WEIGHT = 4 * limits.QUEUE_FILE_BYTES
_NODE_WEIGHT = 8
_NULLS = ("", "~", "null", "Null", "NULL")
_QUOTE_IT = "If that is part of a value, put the whole value in quotes."


class Fault(Exception):
    """An error in the file, with its line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Scalar:
    line: int
    text: str
    is_null: bool = False
    is_folded: bool = False  # unquoted lines, which YAML joins with spaces


@dataclass(frozen=True)
class Items:
    line: int
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Table:
    line: int
    pairs: tuple[tuple[Scalar, "Node"], ...]
    merged: tuple[tuple[Scalar, "Node"], ...] = ()  # by `<<`; the first of a key counts

    def entries(self, fold: Callable[[str], str] = str) -> dict[str, tuple[Scalar, "Node"]]:
        """The pairs by key. `fold` maps all spellings of a key to one."""
        found: dict[str, tuple[Scalar, Node]] = {}
        for key, value in self.pairs:
            if first := found.get(fold(key.text)):
                raise Fault(
                    key.line,
                    f"'{key.text}' is repeated; it is on line {first[0].line} already. "
                    "Remove or rename one of the two.",
                )
            found[fold(key.text)] = key, value
        for key, value in self.merged:
            found.setdefault(fold(key.text), (key, value))
        return found


Node = Scalar | Items | Table


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null


def text_of(node: Node) -> str:
    """Raises `Refused`, as does `flag_of`; the caller adds the line and the key."""
    if isinstance(node, Items):
        raise Refused("give one value, not a list. If the brackets belong to it, put it in quotes.")
    if isinstance(node, Table):
        raise Refused("give a value, not a mapping. If `: ` or braces belong to it, quote it.")
    return values.text(node.text)


def flag_of(node: Node) -> bool:
    word = text_of(node).strip()
    if word.lower() not in FLAG_WORDS:
        raise Refused(f"{values.shown(word)} is neither true nor false. Write one of the two.")
    return FLAG_WORDS[word.lower()]


def read_document(text: str) -> Node:
    lines = [_tidy(line) for line in re.split(r"\r\n|\r|\n", text.lstrip("\ufeff"))]
    text = "\n".join(lines) + "\n"
    try:
        loader = yaml.SafeLoader(text)
    except yaml.reader.ReaderError as error:
        raise Fault(
            text.count("\n", 0, error.position) + 1,
            f"there is a control character, U+{error.character:04X}. Save the file as plain text.",
        ) from None
    try:
        return _Composer(iter(loader.get_event, None)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, lines) from None
    except (ValueError, OverflowError):  # PyYAML raises these for an escape such as \U99999999
        raise Fault(loader.line + 1, "a number or escape is out of range. Correct it.") from None


def _tidy(line: str) -> str:
    """Drops trailing blanks, and replaces the no-break spaces of text copied from the web."""
    line = line.rstrip(" \t\xa0")
    if "\xa0" not in line:
        return line
    return re.sub(r"(?:^|(?<=[:,-]))[ \xa0]+", lambda blanks: " " * len(blanks[0]), line)


class _Composer:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._weight = 0  # roughly the size of the text so far, were its aliases written out

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        root: Node = Scalar(1, "", is_null=True)
        for _ in starts:
            node = self._node(next(self._events), 1)
            if is_null(root):
                root = node
            elif not is_null(node):
                raise Fault(node.line, "a second document begins. Remove the `---` above it.")
        return root

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if depth > limits.NESTING:
            raise Fault(line, f"this is nested over {limits.NESTING} levels deep. Flatten it.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Fault(line, f"*{event.anchor} names no finished anchor above. {_QUOTE_IT}")
            node, weight = self._anchors[event.anchor]
            self._weigh(weight, line)
            return node
        if event.tag not in (None, *(f"tag:yaml.org,2002:{t}" for t in ("str", "seq", "map"))):
            raise Fault(line, f"YAML reads `!` as the start of a tag. {_QUOTE_IT}")
        before = self._weight
        self._weigh(_NODE_WEIGHT, line)
        if isinstance(event, yaml.ScalarEvent):
            self._weigh(len(event.value), line)
            node = _scalar(event, line)
        else:
            children = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(inner, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Items(line, tuple(children)) if is_list else _table(children, line)
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - before
        return node

    def _weigh(self, weight: int, line: int) -> None:
        self._weight += weight
        if self._weight > _MOST_WEIGHT:
            raise Fault(line, "with its aliases written out, the file is too large. Shorten it.")


def _scalar(event: Any, line: int) -> Scalar:
    try:
        # JSON writes a character beyond the first 65,536 as two escapes.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise Fault(line, "an escape is not a whole character. Correct it.") from None
    plain = not event.style and not event.tag
    return Scalar(line, text, plain and text in _NULLS, plain and event.end_mark.line >= line)


def _table(children: list[Node], line: int) -> Table:
    pairs: list[tuple[Scalar, Node]] = []
    merged: list[tuple[Scalar, Node]] = []
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key, Scalar):
            raise Fault(key.line, f"a list or mapping stands where a key should. {_QUOTE_IT}")
        if key.text != "<<":
            pairs.append((key, value))
            continue
        for source in value.items if isinstance(value, Items) else [value]:
            if not isinstance(source, Table):
                raise Fault(key.line, "`<<` merges mappings only. Write it like `<<: *common`.")
            merged += source.entries().values()
    return Table(line, tuple(pairs), tuple(merged))


def _syntax_fault(error: yaml.MarkedYAMLError, lines: list[str]) -> Fault:
    mark, problem, context = error.problem_mark, error.problem or "", error.context or ""
    line = min(mark.line + 1 if mark else 1, len(lines))
    opened = error.context_mark.line + 1 if error.context_mark else line
    if "'\\t'" in problem:
        return Fault(line, "YAML does not allow a tab here. Use spaces.")
    if lines[line - 1].startswith("```"):
        return Fault(line, "this is a Markdown fence, not YAML. Remove the lines with ```.")
    if "cannot start any token" in problem:
        return Fault(line, f"YAML {problem}. {_QUOTE_IT}")
    if "simple key" in context:
        return Fault(opened, "this is not `key: value`. Put a colon and a space after the key.")
    if "quoted scalar" in context and "escape" not in problem:
        return Fault(opened, "a quote opens here and is never closed. Close it.")
    if "flow" in context:
        return Fault(
            opened,
            f"inside the brackets here, YAML {problem} (line {line}). "
            "Close them, and quote any value that holds brackets or commas.",
        )
    if "mapping values" in problem:
        above = next((n for n in range(line - 1, 0, -1) if lines[n - 1].strip()), None)
        if above and re.match(r"\s*[\w-]+(:\S|\s*=|$)", lines[above - 1]):
            return Fault(above, "this is not `key: value`. Put a colon and a space after the key.")
        return Fault(line, f"YAML expects no `: ` here. Check the indentation. {_QUOTE_IT}")
    if "escape" in problem:
        return Fault(line, f"YAML {problem}. Use single quotes, in which a backslash is text.")
    return Fault(line, f"YAML {problem}. Check the indentation and the quotes.")
