"""Submits a Snakemake job's request, and words pq's answers in terms of its resources."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pilot
from pilot.integrations._snakemake_resources import Request

# A batch script would run elsewhere, but a rule may get its GPUs by nothing else than its place.
_UNMET = re.compile(r"(.*: )ignored .* \((no queue or worker names .*)\)\.")
_SHORT = {"-p": "--partition", "-C": "--constraint", "-G": "--gpus", "-M": "--clusters"}


def submit(
    client: "pilot.Client", request: Request, code: str, script: str, **options: Any
) -> "pilot.Job":
    """Runs the shell `code`, from the file `script` if it needs one. Adds to `request.notes`."""
    options |= request.options

    def reworded(text: str) -> str:
        def resource(place: re.Match[str]) -> str:
            return f"{request.lines[int(place[1]) - 2][0]}: " if place[1] else ""

        text = re.sub(rf"{re.escape(script)}(?:, line (\d+))?: ", resource, text)
        return text.replace("--alloc", "pq_alloc")

    def keep_note(record: logging.LogRecord) -> bool:
        note = record.getMessage().removeprefix("pq: ")
        if unmet := _UNMET.fullmatch(note):  # it comes before the job is sent
            raise pilot.Refused(
                f"{unmet[1]}{unmet[2]}. Give a queue that partition, constraint or gpu_type, "
                "or choose one with --alloc."
            )
        request.notes.append(reworded(note))
        return False

    logger = logging.getLogger("pilot")
    logger.addFilter(keep_note)
    try:
        if not request.lines:
            return client.submit(["/bin/sh", "-c", code], **options)
        header = [f"#SBATCH {shlex.join(words)}" for _, words in request.lines]
        with open(script, "w", errors="surrogateescape") as file:
            print("#!/bin/sh", *header, code, sep="\n", file=file)
        with _without_rival_variables(request):
            return client.submit_script(script, **options)
    except pilot.Refused as error:
        raise pilot.Refused(reworded(str(error))) from None
    finally:
        logger.removeFilter(keep_note)


@contextmanager
def _without_rival_variables(request: Request) -> Iterator[None]:
    """`SBATCH_*` variables win over a script's lines, but must not win over a rule's resources."""
    names = {_SHORT.get(word[:2]) or word.partition("=")[0] for word in request.words}
    rivals = {f"SBATCH_{name[2:].upper().replace('-', '_')}" for name in names}
    if "--mem-per-cpu" in names:
        rivals |= {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_GPU"}
    hidden = {name: os.environ.pop(name) for name in rivals & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
