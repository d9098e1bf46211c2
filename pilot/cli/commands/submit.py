"""`pq submit`. Most command lines take the shorter way in `pilot.cli.submitting`."""

from typing import Any

import click

from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.job_command import JobCommand, given
from pilot.cli.render.terminal import note
from pilot.cli.submitting import prepared, send
from pilot.model.errors import Refused


@command(
    "pq submit -- python train.py --epochs 3",
    "pq submit --alloc gpu --nodes 2 --time 2h -- mpirun ./app",
    "pq submit --each-line rates.txt --gpus 0.5 -- python train.py lr={entry}",
    "pq submit --after last job.sbatch",
    "pq submit --file flow.yaml",
    cls=JobCommand,
)
@click.option(
    "--file",
    metavar="FLOW.yaml",
    type=click.Path(readable=False, allow_dash=True),
    help="Submit all its jobs or none; other options go to each.",
)
def submit(words: tuple[str, ...], file: str | None, **values: Any) -> None:
    """Submit a command or a script, and print the job's id.

    No shell is involved. {task}, {entry} and {hostfile} are replaced in arguments. A script may
    carry options in #PQ, #SBATCH or #PBS lines at its top; the command line wins. With no
    command, the script is read from standard input.
    """
    if file is None:
        print(send(prepared(connect(), words, given(values))))
    elif words:
        raise Refused(f"--file holds the commands, so '{words[0]}' has no place. Remove it.")
    else:
        _submit_workflow(file, given(values))


def _submit_workflow(path: str, options: dict[str, Any]) -> None:
    from pilot.client.workflow import submit_workflow

    ids, notes = submit_workflow(connect(), path, options)
    for text in notes:
        note(text)
    print(*ids, sep="\n")
