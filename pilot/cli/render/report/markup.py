"""The pieces of HTML of which the page is made. Users' words go through `text`."""

import html
from collections.abc import Iterable, Sequence

from pilot.cli.render.terminal import printable

_LONGEST_NAME = 60
_BAR = '<div class="bar"'


def text(words: str | None) -> str:
    return html.escape(printable(words or ""))


def name(words: str | None) -> str:
    words = words or ""
    return text(words if len(words) <= _LONGEST_NAME else f"{words[: _LONGEST_NAME - 1]}…")


def faint(markup: str) -> str:
    return f'<p class="faint">{markup}</p>'


def table(headers: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    """Cells are markup. A header that starts with `>` aligns right. Empty columns are left out."""
    shown = [n for n in range(len(headers)) if any(row[n] for row in rows)]
    kinds = {n: " class=number" if headers[n].startswith(">") else "" for n in shown}
    kinds |= {n: " class=bars" for n in shown if any(_BAR in (row[n] or "") for row in rows)}

    def line(tag: str, cells: Sequence[str | None]) -> str:
        return "<tr>" + "".join(f"<{tag}{kinds[n]}>{cells[n] or ''}</{tag}>" for n in shown)

    lines = [line("th", [each.strip(">?") for each in headers]), *(line("td", r) for r in rows)]
    return '<div class="wide"><table>\n' + "\n".join(lines) + "\n</table></div>"


def bar(parts: Iterable[tuple[str, float, str]]) -> str:
    """Each part is a class, an amount and a label. A part stays visible however small it is."""
    listed = [part for part in parts if part[1] > 0]
    whole = sum(amount for _, amount, _ in listed)
    pieces = (
        f'<i class="{kind}" style="flex:{1000 * amount / whole:.2f}"></i>'
        for kind, amount, _ in listed
    )
    title = text(", ".join(label for *_, label in listed))
    return f'{_BAR} role="img" title="{title}">{"".join(pieces)}</div>' if listed else ""


def legend(keys: Iterable[tuple[str, str]]) -> str:
    """Each key is a class and its markup."""
    pieces = (f'<span><i class="{kind}"></i>{label}</span>' for kind, label in keys)
    return f'<p class="legend">{"".join(pieces)}</p>'
