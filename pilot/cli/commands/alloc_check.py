"""`pq alloc check`: a queue file as understood, without a server and without submitting."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from autoalloc.backends import open_backend
from autoalloc.backends.base import Home, Order
from autoalloc.queue import Queue
from pilot.cli.base import command, json_option
from pilot.cli.render.terminal import note, print_json, say
from pilot.model.config import Config
from pilot.model.units import counted, format_duration, format_size
from pilot.protocol.folder import Folder
from pilot.protocol.startup import pq_python
from pilot.queuefile.keys import DURATION_KEYS
from pilot.queuefile.parse import parse_config
from pilot.queuefile.source import load_config, queue_file_path, read_queue_file

_WITHOUT_A_FILE = {
    "machine": "`local` is this machine",
    "allocation": "`local` is the allocation that you are in",
    "login": "only `--alloc local` runs, on this login node; `pq init` writes a file",
}


@command("pq alloc check", "pq alloc check --full", "pq alloc check queues.yaml --json")
@click.argument("file", required=False, type=click.Path(readable=False))
@click.option("--full", is_flag=True, help="Also show keys at their defaults, and the scripts.")
@json_option
def check(file: str | None, full: bool, as_json: bool) -> None:
    """Show each queue as understood, with its batch command.

    Needs no server and submits nothing. FILE defaults to the one that the server would read.
    """
    folder = Folder()
    config = load_config(folder) if file is None else parse_config(read_queue_file(file), file)
    if config.origin != "file":
        note(f"There is no {folder.queue_file}, so {_WITHOUT_A_FILE[config.origin]}.")
    if as_json:
        queues = {name: _keys(queue) for name, queue in config.queues.items()}
        print_json({"queues": queues, "server": asdict(config.server)})
        return
    say("\n".join(_lines(config, folder, full)))
    if config.origin == "file":
        note(f"{file or queue_file_path(folder)} is valid: {counted(len(config.queues), 'queue')}.")
    if config.queues and not full:
        note("--full also shows the keys at their defaults, and the batch scripts.")


def _keys(queue: Queue) -> dict[str, Any]:
    return {key: value for key, value in asdict(queue).items() if key != "name"}


def _lines(config: Config, folder: Folder, full: bool) -> Iterator[str]:
    home = Home(Path(folder.path), pq_python("pilot"), ("127.0.0.1", 0), _no_access)
    for queue in config.queues.values():
        yield f"queue {queue.name}"
        defaults = {} if full else _keys(Queue(queue.name, backend=""))
        yield from _settings({k: v for k, v in _keys(queue).items() if v != defaults.get(k)})
        if queue.task_time is not None:
            yield f"  Takes tasks of up to {format_duration(queue.task_time)}."
        backend = open_backend(queue.site, home)
        order = Order(queue, 1, "pq-TOKEN", 1, min_walltime=queue.min_walltime)
        described = [backend.describe(replace(order, nodes=size)) for size in queue.nodes]
        for size, (argv, _) in zip(queue.nodes, described, strict=True):
            yield f"  Command for {counted(size, 'node')}:\n    {shlex.join(argv)}"
        if full:
            yield f"  Script for {counted(queue.nodes[0], 'node')}:"
            yield from (f"    {line}".rstrip() for line in described[0][1].rstrip().split("\n"))
        yield ""
    yield "server"
    host = os.environ.get("PQ_HOST") or config.server.host
    yield from _settings(asdict(config.server) | {"host": host})


def _no_access(*_address: object) -> str:
    """Stands in for `Home.access`. There are no keys without a server, and none are shown."""
    return ""


def _settings(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if value not in (None, (), {}):
            yield f"  {key:<17}{_written(key, value)}".replace("\n", "\n" + " " * 19)


def _written(key: str, value: Any) -> str:
    if key in DURATION_KEYS:
        return format_duration(value)
    if key == "mem":
        return format_size(value)
    if key == "extra_args":
        return shlex.join(value)
    if isinstance(value, dict):
        return ", ".join(f"{name}={amount:.15g}" for name, amount in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
