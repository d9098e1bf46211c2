"""`pq worker start`."""

import re
import sys
from typing import Any

import click

from pilot.cli.arguments import DURATION, Parsed
from pilot.cli.base import command
from pilot.model import values
from pilot.model.errors import Refused
from pilot.worker.node.options import WorkerOptions

_MOST_IDS = 65_536


def _ids(text: str, example: str) -> tuple[str, ...]:
    """Words and ranges of numbers, each once."""
    found: dict[str, None] = {}
    for word in map(str.strip, text.split(",")):
        span = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word, re.ASCII)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else ()
        if 0 < len(numbers) <= _MOST_IDS:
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


def _cpu_ids(text: str) -> tuple[int, ...]:
    ids = _ids(text, "0-7 or 0,2,4")
    if not all(map(str.isdecimal, ids)):
        raise Refused(f"{values.shown(text)} names a GPU. Give numbers, such as 0-7.")
    return tuple(map(int, ids))


def _gpu_count(text: str) -> int:
    if (count := values.count(text)) > _MOST_IDS:
        raise Refused(f"give a number from 0 to {_MOST_IDS:,}.")
    return count


def _each(read: Any) -> dict[str, Any]:
    """The settings of a repeatable option whose values are read together."""

    def callback(_context: click.Context, _option: click.Parameter, given: Any) -> Any:
        try:
            return read(given)
        except Refused as error:
            raise click.BadParameter(str(error)) from None

    return {"multiple": True, "callback": callback}


@command(
    "pq worker start",
    "pq worker start --cpu-ids 0-7 --gpu-ids 0 --tag a100",
    "pq worker start --access access.json --alloc lab",
)
@click.option("--cpus", type=Parsed("n", values.whole), help="CPUs to offer.")
@click.option("--cpu-ids", type=Parsed("ids", _cpu_ids), help="These CPUs, such as 0-7.")
@click.option("--gpus", type=Parsed("n", _gpu_count), help="GPUs to offer.")
@click.option(
    "--gpu-ids",
    type=Parsed("ids", lambda text: _ids(text, "0,1 or GPU-UUID")),
    help="These GPUs: numbers, UUIDs, MIG ids or tiles.",
)
@click.option("--hyperthreads", is_flag=True, help="Count each hardware thread as a CPU.")
@click.option("--mem", type=Parsed("size", values.size), help="Memory to offer.")
@click.option("--tag", "tags", metavar="NAME", help="A tag; repeatable.", **_each(values.tags))
@click.option(
    "--resource",
    "resources",
    metavar="NAME=N",
    help="A numeric resource; repeatable.",
    **_each(values.resources),
)
@click.option(
    "--alloc",
    "allocs",
    metavar="NAME",
    help="Take the tasks pinned to this name; repeatable.",
    **_each(values.names),
)
@click.option("--backfill", is_flag=True, help="With --alloc, take unpinned tasks too.")
@click.option(
    "--group",
    type=Parsed("name", values.label),
    help="A multi-node task stays within one group.  [default: the batch job]",
)
@click.option("--walltime", type=Parsed("duration", values.duration), help="Leave after this long.")
@click.option("--idle-timeout", type=DURATION, help="Leave after this long without a task.")
@click.option(
    "--access",
    type=Parsed("file", values.label),
    help="From `pq server access`, where the server's folder is not shared; - reads stdin.",
)
@click.option("--allocation", hidden=True)
@click.option("--batch-id", hidden=True)
@click.option("--ends-at", type=int, hidden=True)
@click.option("--baseline-env", hidden=True)
@click.option("--grace", type=Parsed("duration", values.delay), hidden=True)
@click.option("--scratch", multiple=True, hidden=True)
@click.option("--declared", is_flag=True, hidden=True)
def start(**given: Any) -> None:
    """Run a worker here, in the foreground.

    What is not given is detected. Tasks are pinned to CPUs only if the worker has all of them,
    or has --cpu-ids.
    """
    for kind in ("cpu", "gpu"):
        if given[f"{kind}s"] is not None and given[f"{kind}_ids"] is not None:
            raise Refused(f"--{kind}s and --{kind}-ids both say what to offer. Give only one.")
    from pilot.worker.main import run_worker

    sys.exit(run_worker(WorkerOptions(**given)))
