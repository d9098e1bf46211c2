"""The options of `submit` and `run`. Values stay text here: `pilot.model.options` reads them."""

from collections.abc import Mapping
from typing import Any

import click

from pilot.model.options import REPEATABLE, spelled

# Keyword, what its value is called (None for a flag), and help.
SECTIONS: dict[str, tuple[tuple[str, str | None, str], ...]] = {
    "Where, and with what (amounts are per node)": (
        ("alloc", "NAME[,NAME]", "Only in these queues, or on workers with that name."),
        ("nodes", "N", "N nodes at once; whole ones, unless --cpus is given."),
        ("cpus", "N", "Physical cores.  [default: one per rank]"),
        ("gpus", "N", "GPUs, or a share of one such as 0.25."),
        ("mem", "SIZE[,SIZE]", "Memory, such as 4G; over it, stop, or try the next."),
        ("resources", "NAME=N", "A numeric resource, used up while it runs. Repeatable."),
        ("tags", "NAME", "Only where this tag is. Repeatable."),
        ("not_tags", "NAME", "Never where this tag is. Repeatable."),
        ("ranks_per_node", "N", "MPI or torchrun processes, which share the CPUs."),
        ("each_node", None, "Start the command on every node, not the first alone."),
        (
            "alternatives",
            "'KEY=VALUE ...'",
            "Another way to run, as in 'gpus=0 cpus=4'. Repeatable.",
        ),
        ("no_check", None, "Accept a job that nothing known can run yet."),
    ),
    "Time (90s, 2h30m, 1.5h, 01:30:00, 1-00:00:00)": (
        ("time", "D[,D]", "Start where D is left; then stop, or try the next D."),
        ("min_time", "D", "Start only where D is left before the signal."),
        ("signal", "SIG@D", "Signal D before its time runs out; exit 75 continues."),
        ("grace", "D", "From SIGTERM to SIGKILL.  [default: the queue's, or 10s]"),
    ),
    "Arrays": (
        ("array", "RANGES", "A task per index, such as 1-100,200-300:10."),
        ("each_line", "FILE", "A task per non-blank line; - is standard input."),
        ("from_json", "FILE", "A task per item of a JSON list."),
        ("max_parallel", "N", "At most N of its tasks at once."),
        ("max_per_node", "N", "At most N of its tasks at once on each node."),
        ("max_fails", "N", "Cancel the rest after N failures."),
    ),
    "Order and reruns": (
        ("after", "JOB[.TASK]", "After that job or task finished. Repeatable."),
        ("after_any", "JOB[.TASK]", "After it ended in any way. Repeatable."),
        ("after_each", "JOB", "Each task after that array's same task. Repeatable."),
        ("hold", None, "Wait for `pq release`."),
        ("begin", "WHEN", "Not before, such as 2h, 18:00 or 2027-01-05T08:00."),
        ("priority", "N", "Higher runs first.  [default: 0]"),
        ("retries", "N", "Reruns after a failure.  [default: 0]"),
        ("max_restarts", "N", "Reruns after a lost worker or walltime.  [default: 3]"),
        ("key", "TEXT", "The same key again returns the first job."),
    ),
    "Surroundings and output": (
        ("name", "TEXT", "[default: the program's name]"),
        ("campaign", "NAME", "A label, selected as @NAME.  [default: $PQ_CAMPAIGN]"),
        ("notify", None, "Run the server's `notify` line when the job ends."),
        ("cwd", "FOLDER", "Where it runs; may hold {task}, {entry}.  [default: here]"),
        ("env", "NAME=VALUE", "Set a variable; may hold {task}, {entry}. Repeatable."),
        ("clean_env", None, "Pass on only the basic variables, such as HOME and PATH."),
        ("tmpdir", None, "Give each attempt a private TMPDIR."),
        ("stdin", "PATH", "Its input; - stores pq's own.  [default: none]"),
        ("stdout", "PATH", "May hold {job}, {task}, {attempt}, {name}; none discards."),
        ("stderr", "PATH", "Likewise."),
    ),
}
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
