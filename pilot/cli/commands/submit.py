"""`pq submit`. Engines call it in loops, so it imports little."""

import os
from typing import TYPE_CHECKING, Any

from pilot.cli.base import command
from pilot.cli.connection import connect
from pilot.cli.job_options import JobCommand, given
from pilot.cli.render.terminal import note
from pilot.client.script import find_script, launcher
from pilot.model import options as model
from pilot.model.errors import Refused

if TYPE_CHECKING:
    from pilot.client.channel import Channel
    from pilot.client.submission import Submission

_SCRIPT_BYTES = 1 << 20  # as far as directives are looked for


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
    carry options in #PQ, #SBATCH or #PBS lines at its top; the command line wins.
    """
    print(send(prepared(connect(), words, given(values))))


def prepared(channel: "Channel", words: tuple[str, ...], options: dict[str, Any]) -> "Submission":
    from pilot.client.submission import Submission

    if not words:
        raise Refused("There is no command. Put one last, as in `pq submit -- hostname`.")
    dialect, notes = None, list[str]()
    if script := _script_with_directives(words[0], options.get("cwd", "")):
        from pilot.directives.merge import merged

        launcher(words[0], options.get("cwd", ""))  # refuses a script that cannot start at all
        options, dialect, notes = merged(words[0], script, options, channel.starting_api)
    for keyword in ("after", "after_any"):
        if keyword in options:
            from pilot.cli.arguments import selectors

            options[keyword] = selectors(keyword, options[keyword])
    submission = Submission(channel)
    spec = submission.add(words, options)
    submission.templates[0] = submission.templates[0]._replace(dialect=dialect)
    for text in (*notes, *model.hints(spec)):
        note(text)
    return submission


def send(submission: "Submission") -> int:
    done = submission.send()
    for text in done["notes"]:
        note(text)
    return done["jobs"][0]


def _script_with_directives(program: str, cwd: str) -> bytes | None:
    path = find_script(program, cwd)
    if path is None:
        return None
    from pilot.directives import may_have_directives

    try:
        with open(os.path.join(cwd, path), "rb") as file:
            data = file.read(_SCRIPT_BYTES)
    except OSError:
        return None  # a program may be executable without being readable
    return data if may_have_directives(data) else None
