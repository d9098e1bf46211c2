"""The errors that users see. Each message names the cause and the next step."""

import errno
from collections.abc import Iterable

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class PilotError(Exception):
    """Base of every error that pq raises."""


class Refused(PilotError):
    """Bad input, or a request that can never be met. Nothing was changed."""


class ServerUnavailable(PilotError):
    """No server answers, or it cannot store anything at present."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling, led by a space; empty if none is near."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[near[0]]}'?" if near else ""
