"""What `?` shows."""

from pilot.cli.render.table import BOLD, Line, Styled

_KEYS = {
    "1 to 5, Tab": "Change the view",
    "Up, Down, k, j": "Move by a row; PgUp and PgDn by a screen",
    "Home, End, g, G": "Go to the first row or the last. At its end, a log is followed",
    ":": "Go to a job or task by its number",
    "/": "Filter, as in `failed canceled relax` or `@scan`",
    "Enter": "Open an array's tasks, a task's log, or what a worker runs",
    "o, e, w, d": "Open output, errors, `pq why`, or the details of `pq show`",
    "c, r": "Cancel or retry the job or task, once y confirms it",
    "Esc": "Clear the filter, or go back",
    "q": "Quit from a listing, or close a page. Ctrl-C always quits",
}
_FIGURES = {
    "3.9/4": "In use now, of what is reserved. 1.0 is one CPU, 100% one GPU",
    "3.9/4/8": "For workers and queues: in use, reserved and offered",
    "?, 3.9+": "Unknown, or partly so: too new, or the driver does not say",
}


def help_lines() -> list[Line]:
    keys, figures = (
        [[Styled(label.ljust(17), BOLD), Styled(text)] for label, text in part.items()]
        for part in (_KEYS, _FIGURES)
    )
    return [[], *keys, [], *figures]
