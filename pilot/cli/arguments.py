"""The kinds of value that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import CANCELED, STATES
from pilot.model.selectors import read_selector, read_target
from pilot.model.units import parse_duration


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A type of click parameter, whose text is read by a function that may raise `Refused`."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except Refused as error:
            self.fail(str(error), param, ctx)


def _states(text: str) -> tuple[str, ...]:
    words = [word.strip().lower().replace("cancelled", CANCELED) for word in text.split(",")]
    for word in words:
        if word not in STATES:
            hint = did_you_mean(word, STATES)
            raise Refused(f"'{word}' is not one of {', '.join(STATES)}.{hint}")
    return tuple(words)


JOB = Parsed("job", read_selector)
TARGET = Parsed("job[.task]", read_target)
DURATION = Parsed("duration", parse_duration)

state_option = click.option(
    "--state",
    "states",
    type=Parsed("state[,state]", _states),
    multiple=True,
    callback=lambda _context, _option, groups: sum(groups, ()),
    help=f"Only these: {', '.join(STATES)}.",
)
