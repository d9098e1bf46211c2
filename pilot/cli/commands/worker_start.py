"""`pq worker start`."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from pilot.cli.arguments import DURATION, Parsed
from pilot.cli.base import command
from pilot.model import values
from pilot.model.errors import Refused
from pilot.worker.node.ids import read_cpu_ids, read_gpu_count, read_gpu_ids
from pilot.worker.node.options import WorkerOptions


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
    "pq worker start --config worker.yaml",
)
@click.option(
    "--config",
    type=Parsed("file", values.label),
    help="These options as YAML, and `pools`. The command line wins.",
)
@click.option("--cpus", type=Parsed("n", values.whole), help="CPUs to offer.")
@click.option("--cpu-ids", type=Parsed("ids", read_cpu_ids), help="These CPUs, such as 0-7.")
@click.option("--gpus", type=Parsed("n", read_gpu_count), help="GPUs to offer.")
@click.option(
    "--gpu-ids",
    type=Parsed("ids", read_gpu_ids),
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
def start(config: str | None, **given: Any) -> None:
    """Run a worker here, in the foreground.

    What is not given is detected. Tasks are pinned to CPUs only if the worker has all of them,
    or has --cpu-ids.
    """
    for kind in ("cpu", "gpu"):
        if given[f"{kind}s"] is not None and given[f"{kind}_ids"] is not None:
            raise Refused(f"--{kind}s and --{kind}-ids both say what to offer. Give only one.")
    from pilot.worker.main import run_worker

    if config:
        from pilot.worker.node.config_file import with_config_file  # YAML is slow to import

        source = click.get_current_context().get_parameter_source
        typed = {key: given[key] for key in given if source(key) is ParameterSource.COMMANDLINE}
        sys.exit(run_worker(with_config_file(config, typed)))
    sys.exit(run_worker(WorkerOptions(**given)))
