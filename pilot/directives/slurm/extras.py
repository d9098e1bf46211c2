"""What only an allocation can ask for, read alike from a script and from a queue."""

import re
from collections.abc import Sequence

from pilot.directives.header import Option, split_options
from pilot.directives.needs import Extra, Licence, Wanted
from pilot.directives.slurm.options import FLAGS, name_of

_COUNT = re.compile(r"(\d{1,18})([kmgtp]?)b?", re.IGNORECASE | re.ASCII)


def extra(option: Option) -> Extra:
    line, name, value, typed = option
    licences = tuple(map(_licence, value.split(","))) if name == "licenses" else ()
    return Extra(line, typed, name or "", _wanted(name, value), licences)


def _licence(item: str) -> Licence:
    """Reads `NAME[@DATABASE][:COUNT]`. A choice such as `a|b` stays whole, so it names nothing."""
    found = re.fullmatch(r"(([^@:*|]+)(?:@[^:*|]+)?)(?:[:*](\d+))?", item.strip())
    return Licence((found[1], found[2]) if found else (), (found and found[3]) or "1", item)


def plain_gres(item: str) -> str:
    """An item of --gres or --tres-per-task in one spelling: `gres/gpu=2` becomes `gpu:2`."""
    return re.sub(r"^gres[:/]", "", item).replace("=", ":")


def gres_extra(option: Option, item: str) -> Extra:
    """For an item of a list, such as `nvme:fast:100G`."""
    return Extra(option.line, f"--{option.name}={item}", *_gres(item))


def of_queue(words: Sequence[str], constraint: str | None) -> dict[str, Wanted]:
    found = {"constraint": _wanted("constraint", constraint)} if constraint else {}
    last = {option.name: option.value for option in split_options(0, words, name_of, FLAGS)}
    for name, count in map(_gres, last.pop("gres", "").split(",")):
        untyped = name.partition(":")[0]  # a script that names no type takes any
        found |= dict.fromkeys((name, untyped), count)
    return found | {name: _wanted(name, value) for name, value in last.items() if name}


def _wanted(name: str | None, value: str) -> Wanted:
    if name == "tmp" and (size := _count(value, "m")) is not None:
        return size
    return frozenset([value])


def _gres(item: str) -> tuple[str, Wanted]:
    whole = plain_gres(item)
    kind, _, last = whole.rpartition(":")
    count = _count(last) if kind else None
    return (f"gres/{whole}", 1) if count is None else (f"gres/{kind}", count)


def _count(text: str, default_unit: str = "") -> int | None:
    if not (found := _COUNT.fullmatch(text)):
        return None
    return int(found[1]) << 10 * ("", *"kmgtp").index(found[2].lower() or default_unit)
