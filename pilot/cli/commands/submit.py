"""`pq submit`. Engines call it in loops, so it imports little."""

from typing import TYPE_CHECKING, Any

from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.job_options import JobCommand, given
from pilot.cli.render.terminal import note

if TYPE_CHECKING:
    from pilot.client.channel import Channel
    from pilot.client.submission import Submission


@command(
    "pq submit -- python train.py --epochs 3",
    "pq submit --alloc gpu --nodes 2 --time 2h -- mpirun ./app",
    "pq submit --each-line rates.txt --gpus 0.5 -- python train.py lr={entry}",
    "pq submit --after last job.sbatch",
    cls=JobCommand,
)
def submit(words: tuple[str, ...], **values: Any) -> None:
    """Submit a command or a script, and print the job's id.

    No shell is involved. {task}, {entry} and {hostfile} are replaced in arguments. A script may
    carry options in #PQ, #SBATCH or #PBS lines at its top; the command line wins. With no
    command, the script is read from standard input.
    """
    print(send(prepared(connect(), words, given(values))))


def prepared(channel: "Channel", words: tuple[str, ...], options: dict[str, Any]) -> "Submission":
    from pilot.client.command import submission_for

    submission, notes = submission_for(channel, words, options)
    for text in notes:
        note(text)
    return submission


def send(submission: "Submission") -> int:
    done = submission.send()
    for text in done["notes"]:
        note(text)
    return done["jobs"][0]
