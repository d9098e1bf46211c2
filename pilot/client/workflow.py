"""`pq submit --file`: one submission for all jobs of a workflow file."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from pilot.client import own_input
from pilot.client.command import submission_for
from pilot.client.environment import default_campaign
from pilot.client.parents import Earlier
from pilot.client.submission import Caller, Submission
from pilot.client.workflow_file import FileJob, parents_first, read_jobs
from pilot.directives.merge import laid_over
from pilot.model import limits
from pilot.model import options as model
from pilot.model.errors import Refused
from pilot.model.text import decode_text
from pilot.model.units import format_size
from pilot.queuefile.document import Fault

_OF_ONE_JOB = ("name", *model.ARRAY_OPTIONS)
_OPERATORS = ("|", "||", "&&", "&", ">", ">>", "<", "2>", "2>&1")
_POSITION = re.compile(r"(?:Job (\d+) of the \d+|The job) is refused: ")


def submit_workflow(
    caller: Caller, path: str, typed: dict[str, Any]
) -> tuple[list[int], list[str]]:
    """The ids in the file's order, and notes. The `typed` options win over each job's own."""
    for keyword, value in typed.items():
        if keyword in _OF_ONE_JOB:
            raise Refused(f"{model.spelled(keyword)} is for one job. Put it in {path}.")
        model.read_option(keyword, value)
    whole = Submission(caller, default_campaign() or _campaign_of(path))
    text = _read(path, whole.own_input)
    notes: list[str] = []
    try:
        jobs = read_jobs(text)
        ordered = parents_first(jobs)
        positions = {job.name: position for position, job in enumerate(ordered)}
        for job in ordered:
            said = _add(whole, caller, job, positions, typed)
            notes += [f"{path}, line {job.line}: in {job.name}, {note}" for note in said]
        ids, of_the_server = _send(path, whole, ordered)
    except Fault as fault:
        raise Refused(f"{path}, line {fault.line}: {fault}") from None
    notes += [*_other_folder_notes(path, jobs, typed), *of_the_server]
    places = [positions[job.name] for job in jobs]
    for place in places:
        spec = whole.specs[place]
        notes.append(
            f"Job {ids[place]} is {spec.name}"
            + (f", in @{spec.campaign}." if spec.campaign else ".")
        )
    return [ids[place] for place in places], notes


def _campaign_of(path: str) -> dict[str, str]:
    stem = os.path.splitext(os.path.basename(path))[0].replace(",", "-").lstrip("@")
    return {"campaign": stem} if stem and not own_input.is_own(path) else {}


def _read(path: str, source: own_input.OwnInput) -> str:
    def start_of(file: BinaryIO) -> bytes:
        return file.read(limits.QUEUE_FILE_BYTES + 1)

    try:
        if own_input.is_own(path):
            data = source.read_with("--file", path, start_of)
        else:
            with open(path, "rb") as file:
                data = start_of(file)
    except OSError as error:
        raise Refused(f"--file: cannot read {path}: {error.strerror}.") from None
    if len(data) > limits.QUEUE_FILE_BYTES:
        raise Refused(
            f"{path} is over {format_size(limits.QUEUE_FILE_BYTES)}, the limit of a workflow file. "
            "Use arrays, or Python's `submit_many`."
        )
    return decode_text(data)


def _add(
    whole: Submission,
    caller: Caller,
    job: FileJob,
    positions: dict[str, int],
    typed: dict[str, Any],
) -> list[str]:
    """Returns notes on the job."""
    options: dict[str, Any] = job.options | {"name": job.name}
    for keyword, name, task, _ in job.parents:
        options.setdefault(keyword, []).append(Earlier(positions[name], task))
    options = laid_over(options, typed)
    if "key" in typed:
        options["key"] = f"{typed['key']}/{job.name}"
    try:
        part, notes = submission_for(caller, job.words, options, whole)
    except Refused as error:
        raise _fault(job, str(error)) from None
    whole.join(part)
    if operator := next((word for word in job.words if word in _OPERATORS), None):
        notes.append(f"`{operator}` is a plain argument. For a shell, write `sh -c '...'`.")
    return notes


def _send(
    path: str, whole: Submission, ordered: Sequence[FileJob]
) -> tuple[Sequence[int], Sequence[str]]:
    try:
        done = whole.send()
    except Refused as error:
        if found := _POSITION.match(str(error)):
            raise _fault(ordered[int(found[1] or 1) - 1], str(error)[found.end() :]) from None
        for job, spec in zip(ordered, whole.specs, strict=True):
            if str(error).startswith(f"The key '{spec.key}' "):
                raise _fault(job, f"--key: {error}") from None
        raise Refused(f"{path}: {error}") from None
    return done["jobs"], done["notes"]


def _fault(job: FileJob, message: str) -> Fault:
    """It has the line of the option that the message begins with, or else the job's."""
    option = re.match(r"--[\w-]+", message)
    line = job.lines.get((option and model.keyword_of(option[0])) or "", job.line)
    return Fault(line, f"in {job.name}, {message}")


def _other_folder_notes(path: str, jobs: Sequence[FileJob], typed: model.Options) -> Iterator[str]:
    folder = os.path.dirname(path)
    for job in jobs if folder and "cwd" not in typed else ():
        for word in job.words if "cwd" not in job.options else ():
            if word and not os.path.exists(word) and os.path.exists(os.path.join(folder, word)):
                yield (
                    f"{word} lies beside {path}, but jobs run in the current folder. "
                    f"To run them there, add `--cwd {folder}`."
                )
                return
