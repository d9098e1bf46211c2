"""The options of `submit` and `run`, as click reads and shows them."""

from collections.abc import Mapping
from typing import Any

import click

from pilot.cli.job_options import SECTIONS
from pilot.model.options import REPEATABLE, spelled

_PATHS = ("FILE", "FOLDER", "PATH")
# Our options, each with what somebody used to sbatch would type instead.
_HABITS = {
    "--alloc": ("-p", "--partition", "-q", "--queue"),
    "--nodes": ("-N",),
    "--ranks-per-node": ("-n", "--ntasks", "--ntasks-per-node"),
    "--cpus": ("-c", "--cpus-per-task"),
    "--gpus": ("-G", "--gres", "--gpus-per-node"),
    "--tag": ("-C", "--constraint"),
    "--time": ("-t",),
    "--array": ("-a",),
    "--after": ("-d", "--dependency"),
    "--hold": ("-H",),
    "--begin": ("-b",),
    "--resource": ("-L", "--licenses"),
    "--notify": ("--mail-type",),
    "--name": ("-J", "--job-name"),
    "--cwd": ("-D", "--chdir"),
    "--stdin": ("-i", "--input"),
    "--stdout": ("-o", "--output"),
    "--stderr": ("-e", "--error"),
    "--env": ("--export",),
    "sh -c '...'": ("--wrap",),
    "pq run": ("-W", "--wait"),
}


def parameters() -> list[click.Parameter]:
    return [
        click.Option(
            [spelled(keyword), keyword],
            metavar=value,
            is_flag=value is None or None,
            multiple=keyword in REPEATABLE,
            type=click.Path(readable=False) if value in _PATHS else None,
            help=text,
        )
        for section in SECTIONS.values()
        for keyword, value, text in section
    ]


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of click's values that the user set."""
    return {keyword: value for keyword, value in values.items() if value or value == ""}


class JobCommand(click.Command):
    """A command with the job options. They end at the user's command, which has its own."""

    allow_interspersed_args = False

    def __init__(self, name: str, params: list[click.Parameter], **settings: Any) -> None:
        words = click.Argument(
            ["words"], metavar="[--] COMMAND [ARG]...", nargs=-1, type=click.Path(readable=False)
        )
        self._own = params
        super().__init__(name, params=[*parameters(), *params, words], **settings)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            for ours, theirs in _HABITS.items():
                if error.option_name in theirs:
                    ctx.fail(f"No such option '{error.option_name}'. Use `{ours}`.")
            if error.option_name == "--file":
                ctx.fail(
                    f"{ctx.command_path} follows one job, so it has no --file. "
                    "Use `pq submit --file FLOW.yaml`, and then `pq wait @FLOW`."
                )
            if error.option_name == "--pty":
                ctx.fail("A terminal needs a command that waits for the task. Use `pq run --pty`.")
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (f"{spelled(keyword)} {value or ''}".ljust(22), text)
                        for keyword, value, text in section
                    ]
                )
        if rows := [row for each in self._own if (row := each.get_help_record(ctx))]:
            with formatter.section("Terminal" if self.name == "run" else "Workflows"):
                formatter.write_dl([(option.ljust(22), text) for option, text in rows])
