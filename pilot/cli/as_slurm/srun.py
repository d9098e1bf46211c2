"""srun outside a task: `pq run` of a batch script that holds this one step."""

import os
import select
import shlex
import stat
from typing import Any

import click

from pilot.cli.as_slurm.arguments import answer_questions, complain
from pilot.cli.as_slurm.sbatch import prepared
from pilot.cli.commands.run import run_job
from pilot.cli.connection import connect
from pilot.client import own_input
from pilot.client.channel import Channel
from pilot.client.submission import Submission
from pilot.directives.header import COMMAND_LINE, Option, Sbatch
from pilot.directives.slurm import options as of_sbatch
from pilot.model.errors import Refused
from pilot.output import paths
from pilot.worker.wrappers.calling import Call
from pilot.worker.wrappers.srun_options import (
    LONG,
    OTHER_VARIABLES,
    VARIABLES,
    Options,
    from_variables,
    read_options,
)

# sbatch has these too, but there they are about the script.
_OF_THE_STEP = (
    *("input", "output", "error", "open-mode", "chdir", "wait", "verbose", "mem-bind", "cpu-freq"),
)
_REFUSED = {
    "jobid": "To enter a running job, use `pq exec`.",
    "immediate": "A job may have to wait for an allocation.",
}
_INPUT_PATIENCE = 0.5  # for a pipe's first byte, since one that stays open would never end


def main(call: Call) -> int:
    options = _with_variables(read_options(call.arguments, {}))
    answer_questions(call.name, options.typed, ", ".join(f"--{name}" for name in sorted(LONG)))
    for name in options.typed:
        if name in _REFUSED or name not in LONG:
            raise Refused(f"--{name} is not supported. {_REFUSED.get(name, '')}".strip())
    if not options.command:
        raise Refused("No command given to execute.")
    with click.Context(click.Command(call.name)):
        channel = connect()
        if "pty" in options.typed:
            return _run_on_terminal(channel, options)
        own: dict[str, Any] = {"stdin": own_input.STANDARD} if _has_input(options) else {}
        own |= {"stdout": paths.default_pattern(0), "stderr": paths.default_pattern(1)}
        code = run_job(channel, lambda: _prepared(channel, options, max_restarts=0, **own))
    if "stdin" not in own and "input" not in options.typed and own_input.has_data():
        raise Refused("Its input came too late for the job. Write it to a file, and give that.")
    return code


def _with_variables(options: Options) -> Options:
    """Takes them out of the environment, or the step would read them a second time."""
    if "SLURM_JOB_ID" in os.environ:  # they describe the real job that the caller is in
        return options
    variables = VARIABLES | OTHER_VARIABLES
    inherited = from_variables(os.environ, variables)
    for name in variables:
        os.environ.pop(name, None)
    if options.typed.keys() & set(of_sbatch.SIZES):
        inherited = {n: value for n, value in inherited.items() if n not in of_sbatch.SIZES}
    if "nodefile" in inherited:
        raise Refused("SLURM_HOSTFILE is not supported: pq chooses a job's nodes itself.")
    return options._replace(typed=inherited | options.typed)


def _has_input(options: Options) -> bool:
    if options.typed.get("input", "all") != "all" and not options.typed["input"].isdecimal():
        return False
    if stat.S_ISFIFO(os.fstat(0).st_mode):
        select.select([0], [], [], _INPUT_PATIENCE)
    return own_input.has_data()


def _prepared(channel: Channel, options: Options, **own: Any) -> Submission:
    typed = {"job-name": os.path.basename(options.command[0]), **options.typed}
    of_job, step = [], []
    for name, value in typed.items():
        word = f"--{name}={value}" if value else f"--{name}"
        is_of_step = name in _OF_THE_STEP and not (name == "chdir" and "pty" in typed)
        if name in of_sbatch.LONG and not is_of_step:
            of_job.append(Option(COMMAND_LINE, name, value, word))
        elif name != "pty":
            step.append(word)
    # A terminal is for one process, which then needs no step.
    words = options.command if "pty" in typed else ["srun", "--export=ALL", *step, *options.command]
    body = os.fsencode(f"#!/bin/bash\nexec {shlex.join(words)}\n")
    sbatch = Sbatch("", body, of_job, reads_variables=False)
    submission, notes = prepared(channel, sbatch, ("srun",), **own)
    for text in notes if "quiet" not in typed else ():
        complain("srun", text.removeprefix("srun: "))
    return submission


def _run_on_terminal(channel: Channel, options: Options) -> int:
    from pilot.cli.commands.run_pty import IMPLIED, run_attached
    from pilot.cli.interactive import own_terminal

    if not own_terminal.is_ours():
        raise Refused("--pty needs a terminal on standard input.")
    submission = _prepared(channel, options, **IMPLIED)
    submission.templates[:] = (each._replace(pty=True) for each in submission.templates)
    return run_attached(channel, submission)
