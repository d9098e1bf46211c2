"""`pq worker list` and `pq worker stop`."""

import re
from collections.abc import Iterator

import click

from pilot.cli.base import command, json_option
from pilot.cli.connection import connect
from pilot.cli.render.rows import USE_HEADERS, brief_duration, one_line, use_cells
from pilot.cli.render.table import print_table, state_cell
from pilot.cli.render.terminal import note, print_json_rows
from pilot.model.errors import Refused
from pilot.model.units import counted, format_size
from pilot.protocol.views import PoolView, WorkerView
from pilot.worker.node.ids import listed_devices

_HEADERS = (
    *(">WORKER", "HOST", "STATE", "ALLOC"),
    *(">TASKS", ">CPUS", ">GPUS", ">MEM", *USE_HEADERS, ">LEFT", "NOTE"),
)


@command("pq worker list", "pq worker list --all --json", name="list")
@click.option("--all", "everything", is_flag=True, help="Include the lost and the stopped.")
@json_option
def list_workers(everything: bool, as_json: bool) -> None:
    """List workers, with what is reserved of what they offer, and what is in use."""
    workers = connect().api.workers(everything)
    if as_json:
        print_json_rows(workers)
    else:
        print_table(_HEADERS, (row for each in workers for row in (_row(each), *_pool_rows(each))))


def _row(worker: WorkerView) -> list[object]:
    offers = [*worker["tags"], *(f"{name}={n:g}" for name, n in worker["resources"].items())]
    return [
        worker["id"],
        worker["host"],
        state_cell(worker["state"]),
        worker["allocation"] or (None if worker.get("pools") else ",".join(worker["allocs"])),
        *_reserved(worker),
        format_size(worker["mem"]),
        *use_cells(worker.get("use"), bool(worker["gpus"])),
        None if worker["time_left"] is None else brief_duration(max(worker["time_left"], 0)),
        one_line(worker["reason"]) or " ".join(offers) or None,
    ]


def _pool_rows(worker: WorkerView) -> Iterator[list[object]]:
    for name, pool in worker.get("pools", {}).items():  # an older server lists none
        devices = listed_devices(pool["gpu_ids"], pool["cpu_ids"] or ())
        blank = [None] * (len(USE_HEADERS) + 2)
        yield [worker["id"], None, "pool", name, *_reserved(pool), *blank, devices or None]


def _reserved(part: WorkerView | PoolView) -> list[object]:
    gpus = f"{part['gpus_used']:g}/{part['gpus']}" if part["gpus"] else None
    return [part["tasks"], f"{part['cpus_used']}/{part['cpus']}", gpus]


@command("pq worker stop 3 4", "pq worker stop all")
@click.argument("words", metavar="ID...", nargs=-1, required=True)
def stop(words: tuple[str, ...]) -> None:
    """Stop workers; their tasks run again elsewhere.

    ID is a worker's id, or all.
    """
    for word in words:
        if not re.fullmatch(r"\d{1,18}|all", word, re.ASCII):
            raise Refused(f"'{word}' is not a worker. Give an id from `pq worker list`, or all.")
    ids = None if "all" in words else tuple(map(int, words))
    note(f"Stopping {counted(connect().api.stop_workers(ids), 'worker')}.")
