"""The keys of the queue file, each with the reader of its value.

A reader raises `Refused`; its caller adds the line and the key.
"""

import re
from collections.abc import Callable
from typing import Any

from autoalloc.queue import BACKENDS
from pilot.model import values
from pilot.model.errors import Refused, did_you_mean
from pilot.model.units import from_parts, parse_duration, parse_size
from pilot.queuefile.document import (
    FLAG_WORDS,
    Items,
    Node,
    Scalar,
    Table,
    flag_of,
    is_null,
    text_of,
)

Reader = Callable[[Node], Any]


def _texts(node: Node) -> list[str]:
    return [text_of(item) for item in (node.items if isinstance(node, Items) else [node])]


def _words(node: Node) -> list[str]:
    """The items of a list, further split at commas as on the command line."""
    return [word.strip() for text in _texts(node) for word in text.split(",")]


def one_line(text: str) -> str:
    if not text.strip():
        raise Refused("a value is empty. Give one, or leave it out.")
    if re.search(r"[\x00-\x1f\x7f]", text.strip()):
        raise Refused(f"{values.shown(text)} holds a line break or control character. Remove it.")
    return values.label(text.strip())


def _label(node: Node) -> str:
    return one_line(text_of(node))


def _backend(node: Node) -> str:
    name = _label(node)
    if name.lower() not in BACKENDS:
        hint = did_you_mean(name, BACKENDS) or f" Choose from {', '.join(BACKENDS)}."
        raise Refused(f"{values.shown(name)} is not a backend.{hint}")
    return name.lower()


def _positive(node: Node) -> int:
    return values.whole(text_of(node))


def _count(node: Node) -> int:
    return values.count(text_of(node))


def _port(node: Node) -> int:
    if (port := _positive(node)) > 65535:
        raise Refused(f"{port} is not a port. Give a number from 1 to 65535.")
    return port


def _sizes(node: Node) -> tuple[int, ...]:
    words = _words(node)
    if not words or any(re.fullmatch(r"\d+ *- *\d+", word) for word in words):
        raise Refused("give a number of nodes, or list each size, as in [1, 2, 4].")
    return tuple(sorted(set(map(values.whole, words))))


def _delay(node: Node) -> float:
    return parse_duration(text_of(node))


def _duration(node: Node) -> float:
    return values.duration(text_of(node))


def _memory(node: Node) -> int:
    if not (size := parse_size(text_of(node))):
        raise Refused(
            "tasks would get no memory. Give a size such as 64G; "
            "for all of a Slurm node's, write `extra_args: [--mem=0]` instead."
        )
    return size


def _number(text: str, example: str) -> float:
    try:
        values.amount(text)
    except Refused as error:
        raise Refused(f"{error} Write it like {example}.") from None
    return float(text)


def _share(node: Node) -> float:
    word = text_of(node).strip()
    share = _number(word.removesuffix("%"), "0.5 or 50%") / (100 if word.endswith("%") else 1)
    if share > 1:
        raise Refused(f"{word} is more than a whole allocation. Write it like 0.5 or 50%.")
    return share


def _budget(node: Node) -> float:
    return _number(text_of(node), "500 or 2.5, in node-hours")


def _tags(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(one_line, _words(node))))


def _variable_names(node: Node) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(word.removeprefix("$") for word in _words(node)))
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise Refused(f"{values.shown(name)} is not the name of a variable, such as JOB_TMP.")
    return names


def _option_names(node: Node) -> tuple[str, ...]:
    """Names of a batch command's options, which may be written with their hyphens."""
    names = (one_line(word).lstrip("-").lower().replace("_", "-") for word in _words(node))
    return tuple(dict.fromkeys(names))


def _resources(node: Node) -> dict[str, float]:
    if not isinstance(node, Table):
        raise Refused("give names with amounts, as in {scratch_gb: 500}.")
    found: dict[str, float] = {}
    for name, (_, amount) in node.entries(str.strip).items():
        if "=" in name or is_null(amount):
            raise Refused(f"{values.shown(name)} is not a name with an amount, such as `disk: 50`.")
        try:
            found[one_line(name)] = from_parts(values.amount(text_of(amount)))
        except Refused as error:
            raise Refused(f"{name}: {error}") from None
    return found


def _host_name(text: str) -> str:
    if re.search(r"\[\d[\d,-]*(\]|$)", text):
        raise Refused(f"{values.shown(text)} is a range. Name each machine, as in [cn1, cn2].")
    if re.search(r"^-|\s", one_line(text)):
        raise Refused(f"{values.shown(text)} is not a host. Write it like cn1 or user@cn1.")
    return text


def _host(node: Node) -> str:
    return _host_name(_label(node))


def _hosts(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(_host_name, _words(node))))


def _shell_lines(node: Node) -> str | None:
    return "\n".join(_texts(node)).strip() or None


def _notify_line(node: Node) -> str | None:
    line = text_of(node).strip()
    if line.lower() in FLAG_WORDS or re.fullmatch(r"[\w.+-]+@[\w.-]+|https?://\S+", line):
        raise Refused(
            f"{values.shown(line)} is not a command that passes an event on. "
            "Give a shell line, such as `mail -s pq me@example.org`, or leave the key out."
        )
    return line or None


def _arguments(node: Node) -> tuple[str, ...]:
    words: list[str] = []
    for text in _texts(node):
        if text.startswith("-") and re.search(r"\s--[a-z]|^-[\w-]+\s+-[a-zA-Z]", text):
            raise Refused(
                f"{values.shown(text)} holds several options. List them, as in [--mem=0, --nice]."
            )
        # "-l place=excl", as it would stand in a batch script
        spaced = re.fullmatch(r"(-[\w-]+) +(\S.*)", text.strip(), re.DOTALL)
        words += spaced.groups() if spaced else [text]
    return tuple(words)


def is_folded_script(key: Scalar, node: Node) -> bool:
    """True for several lines under a key that lacks its `|`, which YAML joins into one.

    A long value that a program has wrapped does not count: it begins on the key's own line.
    """
    return isinstance(node, Scalar) and node.is_folded and node.line > key.line


QUEUE_KEYS: dict[str, Reader] = {
    "backend": _backend,
    "partition": _label,
    "constraint": _label,
    "account": _label,
    "qos": _label,
    "extra_args": _arguments,
    "omit": _option_names,
    "nodes": _sizes,
    "walltime": _duration,
    "min_walltime": _duration,
    "cpus": _positive,
    "gpus": _count,
    "gpu_type": _label,
    "mem": _memory,
    "exclusive": flag_of,
    "hyperthreads": flag_of,
    "tags": _tags,
    "resources": _resources,
    "max_allocations": _positive,
    "max_pending": _positive,
    "min_utilization": _share,
    "budget": _budget,
    "idle_timeout": _delay,
    "hedge_after": _delay,
    "buy_ahead": _delay,
    "backfill": flag_of,
    "pinned_only": flag_of,
    "grace": _delay,
    "scratch": _variable_names,
    "setup": _shell_lines,
    "teardown": _shell_lines,
    "hosts": _hosts,
    "submit_host": _host,
    "ssh_command": _label,
    "pq_command": _shell_lines,
}

SERVER_KEYS: dict[str, Reader] = {
    "host": _host,
    "port": _port,
    "max_allocations": _positive,
    "poll_interval": _duration,
    "worker_timeout": _duration,
    "keep": _duration,
    "resources": _resources,
    "notify": _notify_line,
}

DURATION_KEYS = {
    key for key, reader in (QUEUE_KEYS | SERVER_KEYS).items() if reader in (_delay, _duration)
}

# What batch systems and other tools call these keys. They are suggested, not accepted.
OTHER_NAMES = {
    **dict.fromkeys(["time", "time_limit", "timelimit"], "walltime"),
    **dict.fromkeys(["cores", "ncpus", "cpus_per_task", "cpus_per_node"], "cpus"),
    **dict.fromkeys(["gres", "ngpus", "gpus_per_node"], "gpus"),
    **dict.fromkeys(["scheduler", "provider", "type"], "backend"),
    **dict.fromkeys(["modules", "worker_init", "prologue"], "setup"),
    "time_min": "min_walltime",
    "queue": "partition",
    "memory": "mem",
    "project": "account",
}
