"""Aligned columns. rich would take seconds over 10,000 rows, and read markup in users' text."""

import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from pilot.cli.render.terminal import has_colour, is_terminal, printable, terminal_size

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"

_STATE_STYLES = {
    **dict.fromkeys(("finished", "active"), GREEN),
    **dict.fromkeys(("running",), CYAN),
    **dict.fromkeys(("waiting", "pending", "submitting", "unknown"), YELLOW),
    **dict.fromkeys(("suspect", "suspended"), YELLOW),
    **dict.fromkeys(("failed", "lost", "paused", "set_aside", "stuck"), RED),
}
_GAP = "  "
_NARROWEST = 12  # no column is cut below this
_ROWS_AT_ONCE = 20_000


class Styled(NamedTuple):
    """Text and its style, which is a terminal's SGR code."""

    text: str
    style: str = ""


Line = list[Styled]


def state_cell(state: str) -> Styled:
    return Styled(state, _STATE_STYLES.get(state, DIM))


def width_of(text: str) -> int:
    """How many of a terminal's cells the text takes."""
    return len(text) if text.isascii() else sum(map(_character_width, text))


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def cropped(line: Line, width: int) -> Line:
    if sum(width_of(piece.text) for piece in line) <= width:
        return line
    kept: Line = []
    room = width - 1
    for text, style in line:
        for index, character in enumerate(text):
            room -= _character_width(character)
            if room < 0:
                return [*kept, Styled(text[:index] + ("…" if can_draw() else "~"), style)]
        kept.append(Styled(text, style))
    return kept


def wrapped(line: Line, width: int) -> list[Line]:
    """The line as rows of at most `width` cells. They end at a space, where one is near."""
    text = "".join(piece.text for piece in line)
    if width_of(text) <= width:
        return [line]
    ends, start, room = [], 0, width
    for index, character in enumerate(text):
        room -= _character_width(character)
        if room < 0 and index > start:
            start = text.rfind(" ", (start + index) // 2, index) + 1 or index
            ends.append(start)
            room = width - width_of(text[start : index + 1])
    return [_part(line, *span) for span in pairwise([0, *ends, len(text)])]


def _part(line: Line, start: int, end: int) -> Line:
    found = []
    for text, style in line:
        found.append(Styled(text[max(start, 0) : max(end, 0)], style))
        start, end = start - len(text), end - len(text)
    return found


def can_draw() -> bool:
    """True if stdout can take characters beyond ASCII."""
    return sys.stdout.encoding.lower().startswith("utf")


def painted(line: Line, colour: bool) -> str:
    pieces = (f"\x1b[{style}m{text}\x1b[0m" if colour and style else text for text, style in line)
    return "".join(pieces).rstrip()


def _line_of(cell: object) -> Line:
    if isinstance(cell, list):
        return [Styled(printable(text), style) for text, style in cell]
    if isinstance(cell, Styled):
        return [Styled(printable(cell.text), cell.style)]
    return [Styled("-", DIM) if cell is None or cell == "" else Styled(printable(str(cell)))]


def table_lines(
    headers: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> list[Line]:
    """The lines of a table, whose cells are each a value, a `Styled` or a `Line`.

    A header that starts with `>` aligns right. The widest columns are cut until all fit in
    `width`. The last column holds notes, and is left out if there are none.
    """
    cells = list(rows)
    grid = [[[Styled(header.lstrip(">"), BOLD)] for header in headers]]
    grid += [[*map(_line_of, row[:-1]), _line_of(row[-1]) if row[-1] else []] for row in cells]
    if cells and not any(row[-1] for row in cells):
        headers, grid = headers[:-1], [row[:-1] for row in grid]
    widths = [max(map(_line_width, column)) for column in zip(*grid, strict=True)]
    if width is not None:
        widths = _narrowed(widths, width - len(_GAP) * (len(widths) - 1))
    return [_aligned(row, headers, widths) for row in grid]


def columns_of(widths: Mapping[str, int], rows: Iterable[Sequence[object]]) -> list[Line]:
    """As `table_lines`, with a given width for each header."""
    headers = list(widths)
    grid = [[Styled(header.lstrip(">"), BOLD) for header in headers], *rows]
    return [_aligned([*map(_line_of, row)], headers, [*widths.values()]) for row in grid]


def cell_width(cell: object) -> int:
    return _line_width(_line_of(cell))


def _line_width(line: Line) -> int:
    return sum(width_of(piece.text) for piece in line)


def _narrowed(widths: list[int], room: int) -> list[int]:
    limit = min(max(widths), max(room, _NARROWEST))
    while limit > _NARROWEST and sum(min(width, limit) for width in widths) > room:
        limit -= 1
    return [min(width, limit) for width in widths]


def _aligned(row: list[Line], headers: Sequence[str], widths: list[int]) -> Line:
    line: Line = []
    for cell, header, width in zip(row, headers, widths, strict=True):
        if (spare := width - _line_width(cell)) < 0:
            cell = cropped(cell, width)
            spare = width - _line_width(cell)
        if header.startswith(">"):
            line += [Styled(" " * spare), *cell, Styled(_GAP)]
        else:
            line += [*cell, Styled(" " * spare + _GAP)]
    return line[:-1]


def print_lines(lines: Iterable[Line]) -> None:
    colour = has_colour(sys.stdout)
    sys.stdout.writelines(painted(line, colour) + "\n" for line in lines)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table: cut to the width of a terminal, or whole and plain into a pipe.

    A column whose header ends in `?` is left out unless one of the first rows fills it.
    """
    remaining, skip = iter(rows), 0
    while (batch := list(islice(remaining, _ROWS_AT_ONCE))) or not skip:
        if not skip:
            shown = [n for n, h in enumerate(headers) if h[-1] != "?" or any(r[n] for r in batch)]
            headers = [headers[n].rstrip("?") for n in shown]
        if batch and len(shown) < len(batch[0]):
            batch = list(map(itemgetter(*shown), batch))
        if is_terminal(sys.stdout):
            print_lines(table_lines(headers, batch, terminal_size(sys.stdout).columns)[skip:])
        else:
            sys.stdout.writelines(_plain_lines(headers, batch)[skip:])
        skip = 1  # the headers


def _plain_lines(headers: Sequence[str], rows: list[Sequence[object]]) -> list[str]:
    """As `table_lines` without styles, and several times as fast: pipes get the long listings."""
    *columns, notes = list(zip(*rows, strict=True)) or [()] * len(headers)
    texts = [[_plain(cell) for cell in column] for column in columns]
    if any(notes) or not rows:
        texts.append([_plain(note) if note else "" for note in notes])
    padded = map(_padded, headers, texts)
    return [_GAP.join(row).rstrip() + "\n" for row in zip(*padded, strict=True)]


def _plain(cell: object) -> str:
    if cell is None or cell == "":
        return "-"
    return printable(cell.text if isinstance(cell, Styled) else str(cell))


def _padded(header: str, column: list[str]) -> list[str]:
    texts = [header.lstrip(">"), *column]
    widths = list(map(width_of, texts))
    most, pad = max(widths), str.rjust if header.startswith(">") else str.ljust
    return [pad(text, len(text) + most - width) for text, width in zip(texts, widths, strict=True)]
