"""The tree of commands, as click reads it."""

import os

import click

from pilot.cli.base import LazyGroup, examples
from pilot.cli.exit_codes import EXIT_REFUSED
from pilot.cli.render.terminal import complain, note
from pilot.version import __version__

alloc = LazyGroup(
    "alloc",
    {
        "check": "alloc_check:check",
        "load": "alloc:load",
        "list": "alloc:list_queues",
        "pause": "alloc:pause",
        "resume": "alloc:resume",
        "test": "alloc_test:test",
        "logs": "alloc:logs",
        "cancel": "alloc:cancel",
    },
    help="Queues, and the allocations that they buy.",
    epilog=examples("pq alloc load queues.yaml", "pq alloc list"),
)

worker = LazyGroup(
    "worker",
    {"start": "worker_start:start", "list": "worker:list_workers", "stop": "worker:stop"},
    help="Workers, the processes that run tasks.",
    epilog=examples("pq worker start --cpus 4", "pq worker list"),
)

server = LazyGroup(
    "server",
    {
        **{name: f"server:{name}" for name in ("start", "status", "restart", "stop", "access")},
        "salvage": "server_salvage:salvage",
    },
    help="The server, which keeps the jobs and buys allocations.",
    epilog=examples("pq server start", "pq server stop"),
)


def _set_folder(_context: click.Context, _option: click.Parameter, path: str | None) -> None:
    if path == "":
        raise click.BadParameter("it is empty. Name a folder.")
    if path is not None:
        os.environ["PQ_DIR"] = os.path.abspath(os.path.expanduser(path))


pq = LazyGroup(
    "pq",
    {
        "submit": "submit:submit",
        "run": "run:run",
        "exec": "exec:exec_",
        "wait": "wait:wait",
        "jobs": "jobs:jobs",
        "tasks": "jobs:tasks",
        "logs": "logs:logs",
        "why": "why:why",
        "show": "show:show",
        **{
            name: f"job_edits:{name}"
            for name in ("cancel", "retry", "modify", "hold", "release", "forget")
        },
        **{name: f"{name}:{name}" for name in ("status", "top", "report", "events")},
        "as-slurm": "as_slurm:as_slurm",
        "init": "init:init",
        "alloc": alloc,
        "worker": worker,
        "server": server,
        "completion": "completion:completion",
    },
    help="Run many jobs in few Slurm or PBS allocations, which pq buys and releases for you.",
    epilog=examples(
        "pq init",
        "pq submit --alloc gpu --nodes 2 -- mpirun ./app",
        "pq status",
    ),
    params=[
        click.Option(
            ["--dir"],
            metavar="FOLDER",
            type=click.Path(),
            callback=_set_folder,
            expose_value=False,
            help="Where the state lives.  [default: $PQ_DIR or ~/.pq]",
        )
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(__version__, message="pq %(version)s")(pq)


def run(arguments: list[str]) -> int:
    if "_PQ_COMPLETE" in os.environ:
        pq.main(arguments, "pq")
    try:
        with pq.make_context("pq", arguments) as context:
            pq.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        _explain_usage(error)
        return EXIT_REFUSED
    return 0


def _explain_usage(error: click.UsageError) -> None:
    message = error.format_message()
    if message.startswith("Usage:"):  # a group without a command shows its help
        note(message)
    else:
        complain(f"{message} See `{error.ctx.command_path if error.ctx else 'pq'} --help`.")
