"""sbatch. `pilot.directives.slurm` reads its options, as it does those of scripts."""

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pilot.cli.as_slurm.arguments import Misuse, answer_questions, complain
from pilot.client.command import submission_for
from pilot.client.quick_channel import QuickChannel
from pilot.client.submission import Submission
from pilot.directives.header import COMMAND_LINE, Option, Sbatch, split_options
from pilot.directives.slurm import options as known
from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER, FAILED, FINISHED, Labels
from pilot.protocol import rpc
from pilot.protocol.folder import Folder
from pilot.worker.wrappers.calling import Call

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_BAD_OPTION = 255  # sbatch's exit code
_OWN = ("wrap", "wait", "help", "usage", "version")


class Caller:
    """A task must not start a server, which would be a second one if its node lacks `$PQ_DIR`."""

    def __init__(self, channel: "Channel | QuickChannel") -> None:
        self.folder = channel.folder
        self.starting_api = rpc.api(partial(channel.call, start="PQ_JOB_ID" not in os.environ))


def main(call: Call) -> int:
    options, words = _command_line(call.arguments)
    given = {option.name or "": option.value for option in options}
    supported = sorted(known.LONG - known.REFUSED.keys() | set(_OWN))
    answer_questions(call.name, given, ", ".join(f"--{name}" for name in supported))
    name, path, body = _script(words, given.get("wrap"))
    sbatch = Sbatch(path, body, [option for option in options if option.name != "wrap"])
    with QuickChannel(Folder()) as channel:
        submission, notes = prepared(channel, sbatch, (path or name, *words[1:]))
        done = submission.send()
        if "quiet" not in sbatch.own:
            if _is_stderr_apart():
                for text in (*notes, *done["notes"]):
                    complain(call.name, text)
            print(_announcement(done["slurm_id"], sbatch), flush=True)
        return _wait(channel.channel, done["jobs"][0]) if "wait" in sbatch.own else 0


def prepared(
    channel: "Channel | QuickChannel", sbatch: Sbatch, words: tuple[str, ...], **options: Any
) -> tuple[Submission, list[str]]:
    """The submission and its notes. `options` are pq's own, which win."""
    submission, notes = submission_for(Caller(channel), words, options, sbatch=sbatch)
    variables: Mapping[str, str] = os.environ if sbatch.reads_variables else {}
    labels = (sbatch.own.get(n) or variables.get(f"SBATCH_{n.upper()}", "") for n in known.LABELS)
    (spec,), templates = submission.specs, submission.templates
    templates[spec.template] = templates[spec.template]._replace(as_slurm=Labels._make(labels))
    return submission, notes


def _command_line(arguments: Sequence[str]) -> tuple[list[Option], list[str]]:
    """The options, and the script with its arguments."""
    options, words = list[Option](), list(arguments)
    while words and words[0].startswith("-") and words[0] not in ("-", "--"):
        used = 1
        try:
            found = list(split_options(COMMAND_LINE, words[:1], known.name_of, known.FLAGS))
        except Refused:  # its value is the next word
            used = 2
            found = list(split_options(COMMAND_LINE, words[:2], known.name_of, known.FLAGS))
        if unknown := [option.typed for option in found if option.name is None]:
            raise Misuse(f"unrecognized option '{unknown[0]}'", _BAD_OPTION)
        options += found
        del words[:used]
    words = words[1:] if words[:1] == ["--"] else words
    if words[:1] == [":"]:
        raise Refused("A heterogeneous job is not supported.")
    return options, words


def _script(words: Sequence[str], wrapped: str | None) -> tuple[str, str, bytes]:
    """The job's default name if it has no file, its file's path, and its text."""
    if wrapped is not None:
        if words:
            raise Refused("Script arguments not permitted with --wrap option")
        return "wrap", "", b"#!/bin/sh\n" + os.fsencode(wrapped) + b"\n"
    path = ""
    try:
        if words:
            import shutil  # slow to load

            found = words[0] if os.path.exists(words[0]) else shutil.which(words[0], os.R_OK)
            with open(found or words[0], "rb") as file:
                body = file.read(limits.SCRIPT_BYTES + 1)
            is_lasting = os.path.isfile(file.name) and not file.name.startswith(("/dev/", "/proc/"))
            path = os.path.abspath(file.name) if is_lasting else ""
        else:
            body = sys.stdin.buffer.read(limits.SCRIPT_BYTES + 1)
    except OSError as error:
        raise Refused(f"Unable to open file {''.join(words[:1])}: {error.strerror}") from None
    _check(body)
    return os.path.basename(words[0]) if words else "sbatch", path, body


def _check(body: bytes) -> None:
    if not body.strip():
        raise Refused("Batch script is empty!")
    if not body.startswith(b"#!"):
        raise Refused("This does not look like a batch script. Its first line must start with #!")
    if b"\0" in body:
        raise Refused("A batch script cannot hold a NUL character.")
    if b"\r\n" in body:
        raise Refused("Batch script contains DOS line breaks (\\r\\n). Convert it with dos2unix.")


def _is_stderr_apart() -> bool:
    """False if a program reads both streams as one: it would take a note's word for the id."""
    try:
        return os.isatty(2) or not os.path.sameopenfile(1, 2)
    except OSError:
        return False


def _announcement(number: int | None, sbatch: Sbatch) -> str:
    cluster = sbatch.own.get("clusters", "").partition(",")[0]
    cluster = CLUSTER if cluster == "all" else cluster
    if "parsable" in sbatch.own:
        return f"{number};{cluster}" if cluster else str(number)
    return f"Submitted batch job {number}" + f" on cluster {cluster}" * bool(cluster)


def _wait(channel: "Channel", job: int) -> int:
    """The highest exit code of its tasks, where a signal or a cancel counts as 1."""
    from pilot.client.watch import Watch

    watch, state = Watch(channel), ""
    watch.add([job])
    while watch.unended:
        state = next((row.state for row in reversed(watch.step())), state)
    if state != FAILED:
        return int(state != FINISHED)
    tasks = rpc.list_tasks(channel.api, str(job), None, [FAILED])
    return max([1, *(task["exit_code"] or 0 for task in tasks if not task["signal"])])
