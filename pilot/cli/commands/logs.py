"""`pq logs`."""

import sys

import click

from pilot.cli.arguments import TARGET
from pilot.cli.base import command, json_option
from pilot.cli.connection import connect, each_job, names_several, outlasting
from pilot.cli.render.terminal import note, print_json
from pilot.model.errors import Refused
from pilot.model.job import DISCARD
from pilot.output.reader import read_output


@command("pq logs last", "pq logs 12.7 --stderr --follow")
@click.argument("target", metavar="JOB[.TASK]", type=TARGET)
@click.option("--stderr", is_flag=True, help="Print standard error instead.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until it has ended.")
@json_option
def logs(target: tuple[str, int | None], stderr: bool, follow: bool, as_json: bool) -> None:
    """Print a task's output, or a whole job's, byte for byte."""
    if as_json and follow:
        raise Refused("--json prints all at once, so it cannot --follow. Give one of them.")
    selector, task = target
    channel = connect()
    server = outlasting(channel) if follow else channel.api
    stream, texts = "stderr" if stderr else "stdout", []
    for job in each_job(channel, selector, task):
        view = channel.api.output(job)
        if (view["stderr"] if stderr else view["stdout"]) == DISCARD:
            note(f"Job {view['job']} has `--{stream} {DISCARD}`, so that output is not kept.")
        chunks = read_output(server, view, task, stderr=stderr, follow=follow)
        if as_json:
            text = b"".join(chunks).decode(errors="replace")
            texts.append({"job": view["job"], "task": task, "text": text})
            continue
        for chunk in chunks:
            sys.stdout.buffer.write(chunk)
            if follow:
                sys.stdout.buffer.flush()
    if as_json:
        print_json(texts if names_several(selector) else texts[0])
