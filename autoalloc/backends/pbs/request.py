"""What an order asks PBS for: as options of qsub, and as the amounts that limits apply to."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autoalloc.backends.base import Order
from autoalloc.backends.pbs.records import amount
from autoalloc.queue import Queue

_ADD_UP = ("ncpus", "ngpus", "mem", "vmem", "mpiprocs")
_DEFAULT_PROJECT = "_pbs_project_default"


class Request(NamedTuple):
    queue: str  # empty for the server's default
    server: str  # empty for the default one
    project: str
    nodes: int
    chunk: dict[str, str]  # what each node must have
    totals: dict[str, str]  # for the whole job


def resource_options(order: Order) -> list[str]:
    """The values of qsub's -l that say how much is wanted, and for how long."""
    queue, chunk = order.queue, _chunk(order.queue)
    if "select" in queue.omit:  # PBS takes no `place` beside totals
        lists = [_joined(_totals(chunk, order.nodes), ",")] if chunk else []
    else:
        lists = [f"select={order.nodes}:{_joined(chunk, ':') or 'ncpus=1'}"]
        if "place" not in queue.omit:
            is_exclusive = queue.exclusive or queue.cpus is None
            lists.append("place=scatter:exclhost" if is_exclusive else "place=scatter")
    return [*lists, _joined(_times(order), ",")]


def shrinks(order: Order) -> bool:
    """True if PBS may grant less than the queue's walltime."""
    return order.min_walltime is not None and order.min_walltime < (order.queue.walltime or 0)


def request_of(order: Order) -> Request:
    queue, chunk = order.queue, _chunk(order.queue)
    totals = {name: each for name, each in _totals(chunk, order.nodes).items() if name in _ADD_UP}
    if "select" not in queue.omit:
        totals["nodect"] = str(order.nodes)
    totals["walltime"] = _clock(queue.walltime or 0)  # limits apply to max_walltime too
    totals |= _times(order)
    for listed in _values(queue.extra_args, "-l"):
        totals |= _pairs(listed, ",")
    name, _, server = [queue.partition or "", *_values(queue.extra_args, "-q")][-1].partition("@")
    project = [_DEFAULT_PROJECT, *_values(queue.extra_args, "-P")][-1]
    return Request(name, server, project, order.nodes, chunk, totals)


def _chunk(queue: Queue) -> dict[str, str]:
    wanted = {
        "ncpus": queue.cpus,
        "ngpus": queue.gpus,
        "gpu_type": queue.gpu_type,
        "mem": queue.mem and f"{math.ceil(queue.mem / 2**20)}mb",
    }
    given = _pairs(queue.constraint or "", ":")
    own = {
        name: str(value)
        for name, value in wanted.items()
        if value and name not in given and name.replace("_", "-") not in queue.omit
    }
    return own | given


def _totals(chunk: dict[str, str], nodes: int) -> dict[str, str]:
    def total(value: str) -> str:
        if amount(value) is None:
            return value
        return re.sub(r"^\d+", lambda count: str(int(count[0]) * nodes), value)

    return {name: total(value) if name in _ADD_UP else value for name, value in chunk.items()}


def _times(order: Order) -> dict[str, str]:
    assert order.queue.walltime is not None, "the queue file requires it"
    longest = _clock(order.queue.walltime)
    if shrinks(order):
        return {"min_walltime": _clock(order.min_walltime or 0), "max_walltime": longest}
    return {"walltime": longest}


def _clock(duration: float) -> str:
    minutes, seconds = divmod(math.ceil(duration), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


def _joined(resources: dict[str, str], separator: str) -> str:
    return separator.join(f"{name}={value}" for name, value in resources.items())


def _pairs(text: str, separator: str) -> dict[str, str]:
    parts = (part.strip().partition("=") for part in text.split(separator))
    return {name: value for name, equals, value in parts if equals}


def _values(words: Sequence[str], option: str) -> Iterator[str]:
    for previous, word in zip(("", *words), words, strict=False):
        if previous == option:
            yield word
        elif word.startswith(option) and word != option:
            yield word.removeprefix(option)
