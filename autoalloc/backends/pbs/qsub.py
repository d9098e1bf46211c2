"""The qsub command for an order, and what its answer means."""

import os
import re

from autoalloc.backends.base import Accepted, Order, Rejected, Submission, Unknown
from autoalloc.backends.host import Completed, Place
from autoalloc.backends.pbs.request import resource_options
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
_BY_A_HOOK = 32  # qsub exits with the low byte of PBS's error number
# PBS's own refusals that waiting does not cure. What follows one of these is not about the job.
_FINAL = re.compile(
    r"Unknown (queue|resource)|Illegal|Job violates|Unauthorized|Access (to|from)|Bad [UG]ID"
    r"|rejected by all|No default queue|cannot be used with|invalid option",
    re.IGNORECASE,
)
_AT_CAP = re.compile(
    r"would exceed (.*limit|queue|complex)|(Maximum number of|too many) .*jobs|job (count )?limit"
    r"|limit (of \d+|on the number of) .*jobs",
    re.IGNORECASE,
)
_ONLY_PENDING = "'Q' state"  # running jobs do not count against such a cap
# Other errors that go away by themselves.
_TEMPORARY = re.compile(
    r"Queue is not enabled|shutting down|No free connections|temporarily|try again (later|in)"
    r"|got an alarm call|encountered an exception|maintenance",
    re.IGNORECASE,
)
# A word in `omit`, and the options that it stands for.
_OMISSIBLE = {"f": ["-f"], "r": ["-r", "n"], "m": ["-m", "n"]}


def qsub_command(order: Order, place: Place) -> list[str]:
    """The whole command. `extra_args` come last, as qsub takes the last of two values."""
    queue = order.queue

    def unless_omitted(name: str) -> list[str]:
        return [] if name in queue.omit else _OMISSIBLE[name]

    # Without -f, qsub leaves a daemon behind, which would submit after a time-out.
    command = ["qsub", *unless_omitted("f"), "-N", order.token]
    command += [*unless_omitted("r"), *unless_omitted("m")]
    output = [f"{place.folder}/{LOG}"] if delivers(place) else [os.devnull, "-R", "oe"]
    command += ["-j", "oe", "-o", *output]
    for resources in resource_options(order):
        command += ["-l", resources]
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
    """A site's wrapper and hooks may print more than the id or the error, before and after."""
    ids = set(re.findall(r"^\s*(\d+\.[A-Za-z]\S*)\s*$", done.stdout, re.MULTILINE))
    if done.code == 0:
        ids = ids or set(re.findall(r"^(\d+(?:\.\S+)?)\s*$", done.stdout, re.MULTILINE))
        if len(ids) == 1:
            return Accepted(ids.pop())
        return Unknown(f"qsub printed no clear job id: {done.message}")
    message, verdict = _error(done)
    if ids or done.code < 0 or done.code in _SIGNALLED:
        return Unknown(message)
    if _NOT_CONNECTED.search(verdict):
        return Rejected(message, permanent=False)
    if _FINAL.search(verdict.partition("\n")[0]):
        return Rejected(message, permanent=True)
    if _AT_CAP.search(verdict):
        return Rejected(message, permanent=False, at_cap=_ONLY_PENDING not in verdict)
    if done.code != _BY_A_HOOK and _UNANSWERED.search(verdict.partition("\n")[0]):
        return Unknown(message)
    return Rejected(message, permanent=not _TEMPORARY.search(verdict))


def _error(done: Completed) -> tuple[str, str]:
    """What to show of a failure, and the part of it by which it is judged.

    That part starts at qsub's own last line. A hook's message may go on, up to an empty line.
    """
    for stream in (done.stderr, done.stdout):
        text = stream.partition("\nusage:")[0]
        if starts := [found.start() for found in re.finditer(r"^qsub: ", text, re.MULTILINE)]:
            verdict = text[starts[-1] :].partition("\n\n")[0].strip()
            # The cause of a failed connection comes on the line before.
            return text.strip() if _NOT_CONNECTED.search(verdict) else verdict, verdict
    message = done.message.partition("\nusage:")[0]
    lines = [line for line in message.splitlines() if re.search(r"\w", line)]
    errors = [line for line in lines if re.search(r"error|reject|denied|fail", line, re.IGNORECASE)]
    return message, "\n".join(errors or lines[-1:])
