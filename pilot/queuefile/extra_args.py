"""What `extra_args` may not say, because pq could then not plan or find its allocations."""

import re
from collections.abc import Iterator, Sequence

from autoalloc.queue import Queue
from pilot.model.errors import Refused
from pilot.model.values import shown

_NODES = "sets the node count. Use the key `nodes`."
_WALLTIME = "sets the walltime. Use the key `walltime`."
_NAME = "sets the batch job's name, by which pq finds its allocations. Remove it."
_NOT_ONE_JOB = "would not queue one batch job with pq's script and return. Remove it."

_SBATCH = {
    **dict.fromkeys(["-N", "--nodes"], _NODES),
    **dict.fromkeys(["-t", "--time"], _WALLTIME),
    **dict.fromkeys(["-J", "--job-name"], _NAME),
    **dict.fromkeys(["-a", "--array", "-W", "--wait", "--wrap", "--test-only"], _NOT_ONE_JOB),
}
_QSUB = {
    **dict.fromkeys(["select", "nodes", "nodect"], _NODES),
    "walltime": _WALLTIME,
    "-N": _NAME,
    **dict.fromkeys(["-I", "-J", "-z"], _NOT_ONE_JOB),
}


def check_extra_args(backend: str, words: Sequence[str]) -> None:
    for previous, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and not re.fullmatch(r"-\w|--[\w-]+", previous):
            raise Refused(f"{shown(word)} is neither an option nor its value. Quote or remove it.")
        if word in ("-", "--"):
            raise Refused(f"'{word}' {_NOT_ONE_JOB}")
        if backend == "slurm":
            reasons = map(_SBATCH.get, _sbatch_options(word))
        else:
            reasons = map(_QSUB.get, _qsub_options(previous, word))
        if reason := next(filter(None, reasons), None):
            raise Refused(f"{shown(word)} {reason}")


def pbs_syntax_fault(queue: Queue) -> tuple[str, str] | None:
    """A key whose value qsub would read as more chunks or resources, and why."""
    pair = r"[\w-]+=[^:+,]+"
    if queue.constraint and not re.fullmatch(rf"{pair}(:{pair})*", queue.constraint):
        fault = "is not a list of chunk resources. Write it like model=rom:scratch=100gb."
        return "constraint", f"{shown(queue.constraint)} {fault}"
    for key, value in (("qos", queue.qos), ("gpu_type", queue.gpu_type)):
        if value and (mark := re.search("[:+,=]", value)):
            return key, f"qsub would split {shown(value)} at '{mark[0]}'. Give one plain name."
    return None


def _sbatch_options(word: str) -> Iterator[str]:
    """sbatch takes any start of a long option, and switches run together, as in -HN2."""
    if long := re.match(r"--[\w-]+", word):
        yield from (name for name in _SBATCH if name.startswith(long[0]))
    elif short := re.match(r"-([HOQsvW]*\w)", word):
        yield from (f"-{letter}" for letter in short[1])


def _qsub_options(previous: str, word: str) -> Iterator[str]:
    if word.startswith("-"):
        yield word[:2]
    if previous == "-l" or word.startswith("-l"):
        for resource in word.removeprefix("-l").split(","):
            yield resource.partition("=")[0].strip().lower()
