"""Lists of CPU and GPU ids, as users write them."""

import re
from collections.abc import Iterable, Sequence

from pilot.model import values
from pilot.model.errors import Refused

_MOST_IDS = 65_536


def read_cpu_ids(text: str) -> tuple[int, ...]:
    ids = _ids(text, "0-7 or 0,2,4")
    if not all(map(str.isdecimal, ids)):
        raise Refused(f"{values.shown(text)} names a GPU. Give numbers, such as 0-7.")
    return tuple(map(int, ids))


def read_gpu_ids(text: str) -> tuple[str, ...]:
    return _ids(text, "0,1 or GPU-UUID")


def read_gpu_count(text: str) -> int:
    if (count := values.count(text)) > _MOST_IDS:
        raise Refused(f"give a number from 0 to {_MOST_IDS:,}.")
    return count


def listed(ids: Iterable[int | str]) -> str:
    """As they are read, with three or more numbers in a row as a range."""
    runs: list[list[str]] = []
    for word in map(str, ids):
        if runs and runs[-1][-1].isdecimal() and word == str(int(runs[-1][-1]) + 1):
            runs[-1].append(word)
        else:
            runs.append([word])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)


def listed_devices(gpu_ids: Sequence[str], cpu_ids: Sequence[int]) -> str:
    sorts: dict[str, Sequence[int | str]] = {"GPU": gpu_ids, "CPU": cpu_ids}
    return "; ".join(
        f"{sort}{'s' * (len(ids) > 1)} {listed(ids)}" for sort, ids in sorts.items() if ids
    )


def _ids(text: str, example: str) -> tuple[str, ...]:
    """Words and ranges of numbers, each once."""
    found: dict[str, None] = {}
    for word in map(str.strip, text.split(",")):
        span = re.fullmatch(r"(\d{1,9})(?: *- *(\d{1,9}))?", word, re.ASCII)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else ()
        if 0 < len(numbers) <= _MOST_IDS and len(found) < _MOST_IDS:
            found |= dict.fromkeys(map(str, numbers))
        elif re.fullmatch(r"(GPU|MIG)-[\w/-]+", word, re.ASCII):
            found[word] = None
        elif tile := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", word, re.ASCII):  # of an Intel GPU
            found[f"{int(tile[1])}.{int(tile[2])}"] = None
        else:
            raise Refused(f"{values.shown(text)} is not a list of ids, such as {example}.")
    for word in found:
        if "." in word and (whole := word.partition(".")[0]) in found:
            raise Refused(f"{word} is a tile of GPU {whole}. Give only one of them.")
    return tuple(found)
