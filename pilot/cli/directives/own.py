"""`#PQ` lines, which hold the options of `pq submit`."""

from typing import Any

from pilot.cli.directives.header import PQ, Header
from pilot.cli.job_options import REPEATABLE, SECTIONS
from pilot.model.errors import Refused, did_you_mean
from pilot.model.options import read_option, spelled

_KEYWORDS = {spelled(row[0]): row[0] for section in SECTIONS.values() for row in section}
_FLAGS = {row[0] for section in SECTIONS.values() for row in section if row[1] is None}
_READ_LATER = ("each_line", "from_json")  # these name files


def read_own(header: Header) -> dict[str, Any]:
    options: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for line, keyword, text, typed in header.options(PQ, _KEYWORDS.get, _FLAGS):
        with header.at(line):
            if keyword is None:
                word = typed.replace("=", " ").partition(" ")[0]
                hint = did_you_mean(word, _KEYWORDS) or " See `pq submit --help`."
                raise Refused(f"'{word}' is not an option.{hint}")
            if keyword in _FLAGS and text:
                raise Refused(f"{spelled(keyword)} takes no value. Remove '={text}'.")
            value = True if keyword in _FLAGS else text
            if keyword not in _READ_LATER:
                read_option(keyword, value)
            if keyword in REPEATABLE:
                options[keyword] = (*options.get(keyword, ()), value)
            elif options.setdefault(keyword, value) != value:
                raise Refused(f"{spelled(keyword)} is on line {lines[keyword]} too. Remove one.")
            lines.setdefault(keyword, line)
    return options
