"""`#PQ` lines, which hold the options of `pq submit`."""

from typing import Any

from pilot.directives import PQ_MARK
from pilot.directives.header import Header
from pilot.model.errors import Refused, did_you_mean
from pilot.model.options import FLAGS, KEYWORDS, REPEATABLE, read_option, spelled

_KEYWORDS = {spelled(keyword): keyword for keyword in KEYWORDS}
_READ_LATER = ("each_line", "from_json")  # these name files


def read_own(header: Header) -> dict[str, Any]:
    options: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for line, keyword, text, typed in header.options(PQ_MARK, _KEYWORDS.get, FLAGS):
        with header.at(line):
            if keyword is None:
                word = typed.replace("=", " ").partition(" ")[0]
                hint = did_you_mean(word, _KEYWORDS) or " See `pq submit --help`."
                raise Refused(f"'{word}' is not an option.{hint}")
            if keyword in FLAGS and text:
                raise Refused(f"{spelled(keyword)} takes no value. Remove '={text}'.")
            value = True if keyword in FLAGS else text
            if keyword not in _READ_LATER:
                read_option(keyword, value)
            if keyword in REPEATABLE:
                options[keyword] = (*options.get(keyword, ()), value)
            elif options.setdefault(keyword, value) != value:
                raise Refused(f"{spelled(keyword)} is on line {lines[keyword]} too. Remove one.")
            lines.setdefault(keyword, line)
    return options
