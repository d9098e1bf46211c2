"""The qsub command for an order, and what its answer means."""

import math
import os
import re

from autoalloc.backends.base import Accepted, Order, Rejected, Submission, Unknown
from autoalloc.backends.host import Completed, Place
from autoalloc.backends.script import LOG

_NOT_CONNECTED = re.compile(r"(cannot|couldn't) connect to", re.IGNORECASE)
# Errors after which the request may still have reached the PBS server.
_UNANSWERED = re.compile(
    r"End of File|Premature end|protocol|timed? ?out|Connection reset|Broken pipe|System error"
    r"|Internal server error|Error \(\d+\) submitting|daemon",
    re.IGNORECASE,
)
# A wrapper's exit codes when qsub was killed by a signal. Other codes above 128 are qsub's own.
_SIGNALLED = (129, 130, 137, 139, 141, 143)
# Errors that go away by themselves.
_TEMPORARY = re.compile(
    r"would exceed|Maximum number of jobs|Queue is not enabled|shutting down|No free connections"
    r"|temporarily|try again",
    re.IGNORECASE,
)


def qsub_command(order: Order, place: Place) -> list[str]:
    """The whole command. `extra_args` come last, as qsub takes the last of two values."""
    queue = order.queue
    assert queue.walltime is not None, "the queue file requires it"
    minutes, seconds = divmod(math.ceil(queue.walltime), 60)
    sharing = ":exclhost" if queue.exclusive or queue.cpus is None else ""
    # Without -f, qsub leaves a daemon behind, which would submit after a time-out.
    command = ["qsub", "-f", "-N", order.token, "-r", "n", "-m", "n"]
    output = [f"{place.folder}/{LOG}"] if delivers(place) else [os.devnull, "-R", "oe"]
    command += ["-j", "oe", "-o", *output]
    command += ["-l", f"select={_select(order)}", "-l", f"place=scatter{sharing}"]
    command += ["-l", f"walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}"]
    if queue.partition is not None:
        command += ["-q", queue.partition]
    if queue.account is not None:
        command += ["-A", queue.account]
    if queue.qos is not None:
        command += ["-l", f"qos={queue.qos}"]
    return [*command, *queue.extra_args]


def delivers(place: Place) -> bool:
    """True if PBS can be told to put the job's output in the allocation's folder.

    qsub refuses a path that is not ASCII, and scp may hand it to a shell.
    """
    return bool(re.fullmatch(r"[\w./~@+=-]+", place.folder, re.ASCII))


def read_submission(done: Completed) -> Submission:
    if done.code == 0:
        # A site's wrapper may print more than the id.
        ids = re.findall(r"^(\d+(?:\.\S+)?)\s*$", done.stdout, re.MULTILINE)
        return Accepted(ids[-1]) if ids else Unknown(f"qsub printed no job id: {done.message}")
    message = done.message.partition("\nusage:")[0]
    if _NOT_CONNECTED.search(message):
        return Rejected(message, permanent=False)
    if done.code < 0 or done.code in _SIGNALLED or _UNANSWERED.search(message):
        return Unknown(message)
    return Rejected(message, permanent=not _TEMPORARY.search(message))


def _select(order: Order) -> str:
    queue = order.queue
    wanted = {
        "ncpus": queue.cpus,
        "ngpus": queue.gpus or None,
        "gpu_type": queue.gpu_type,
        "mem": None if queue.mem is None else f"{math.ceil(queue.mem / 2**20)}mb",
    }
    given = queue.constraint.split(":") if queue.constraint else []
    overridden = {part.partition("=")[0] for part in given}
    own = [f"{name}={value}" for name, value in wanted.items() if value and name not in overridden]
    return ":".join([str(order.nodes), *([*own, *given] or ["ncpus=1"])])
