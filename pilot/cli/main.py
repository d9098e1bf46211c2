"""The entry point: the tree of commands, and errors as exit codes."""

import io
import os
import sys
from typing import NoReturn

import click

from autoalloc.stand_ins import drop_stand_ins
from pilot.cli.base import EXIT_INTERRUPTED, EXIT_NO_SERVER, EXIT_REFUSED, LazyGroup, examples
from pilot.cli.render.terminal import complain, drop_output, note
from pilot.model.errors import PilotError, ServerUnavailable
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


def main() -> NoReturn:
    if sys.getfilesystemencoding() == "ascii":  # it could open no path with an accent in it
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _prepare_streams()
    drop_stand_ins(os.environ)
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough
        code = 0
        drop_output(sys.stdout)
    except OSError as error:
        _explain_system_error(error)
        code = EXIT_REFUSED
        drop_output(sys.stdout)
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    sys.exit(code)


def _run(arguments: list[str]) -> int:
    if "_PQ_COMPLETE" in os.environ:
        pq.main(arguments, "pq")
    try:
        with pq.make_context("pq", arguments) as context:
            pq.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except SystemExit as done:
        return int(done.code or 0)
    except click.UsageError as error:
        _explain_usage(error)
        return EXIT_REFUSED
    except PilotError as error:
        complain(str(error))
        return EXIT_NO_SERVER if isinstance(error, ServerUnavailable) else EXIT_REFUSED
    return 0


def _explain_usage(error: click.UsageError) -> None:
    message = error.format_message()
    if message.startswith("Usage:"):  # a group without a command shows its help
        note(message)
    else:
        complain(f"{message} See `{error.ctx.command_path if error.ctx else 'pq'} --help`.")


def _explain_system_error(error: OSError) -> None:
    if isinstance(error, FileNotFoundError) and not error.filename:  # as from `os.getcwd`
        complain("The current folder no longer exists. Change to one that does.")
    else:
        place = f"{error.filename}: " if error.filename else ""
        complain(f"{place}{error.strerror or error}. Put that right and try again.")


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
        elif mode == "w" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
