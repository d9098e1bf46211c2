"""Bars that show shares of a whole."""

from collections.abc import Mapping, Sequence

from pilot.cli.render.table import CYAN, DIM, GREEN, RED, YELLOW, Line, Styled, can_draw
from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING

# Each state's Unicode character, ASCII character and colour. Shapes tell them apart without colour.
_LOOKS = {
    FINISHED: ("━=", GREEN),
    FAILED: ("×x", RED),  # noqa: RUF001
    CANCELED: ("╌~", YELLOW),
    RUNNING: ("╍>", CYAN),
    WAITING: ("─.", DIM),
}


def task_bar(tasks: Mapping[str, int], width: int) -> Line:
    return _bar([(tasks.get(state, 0), *look) for state, look in _LOOKS.items()], width)


def use_bar(used: float, total: float, width: int) -> Line:
    parts = [(used, _LOOKS[FINISHED][0], CYAN), (max(total - used, 0), *_LOOKS[WAITING])]
    return _bar(parts, width)


def _bar(parts: Sequence[tuple[float, str, str]], width: int) -> Line:
    """A bar of these parts. Any above zero gets a cell, so one failure in a million shows."""
    present = [part for part in parts if part[0] > 0] or [parts[-1]]
    total = sum(amount for amount, _, _ in present) or 1
    cells = [max(1, round(amount / total * width)) for amount, _, _ in present]
    cells[cells.index(max(cells))] += width - sum(cells)
    glyph = 0 if can_draw() else 1
    return [
        Styled(glyphs[glyph] * count, style)
        for count, (_, glyphs, style) in zip(cells, present, strict=True)
    ]
