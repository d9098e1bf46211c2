"""The file of `pq worker start --config`: the options as YAML, and the pools."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pilot.model import limits, values
from pilot.model.errors import Refused, did_you_mean
from pilot.model.text import decode_text
from pilot.model.units import format_size
from pilot.queuefile.document import Fault, Items, Node, Scalar, Table, is_null, read_document
from pilot.queuefile.keys import QUEUE_KEYS, Reader, one_line
from pilot.worker.node.ids import read_cpu_ids, read_gpu_count, read_gpu_ids
from pilot.worker.node.options import PoolOptions, WorkerOptions, key_of_pool

# The repeatable options may be written as on the command line, or in the plural.
_PLURALS = {"tag": "tags", "resource": "resources", "alloc": "allocs"}
_RIVALS = {"cpus": "cpu_ids", "cpu_ids": "cpus", "gpus": "gpu_ids", "gpu_ids": "gpus"}
_POOL_EXAMPLE = "alice: {gpu_ids: [0, 1]}"


class _Given(NamedTuple):
    line: int
    value: Any


def with_config_file(path: str, typed: Mapping[str, Any]) -> WorkerOptions:
    """The file's options, with those `typed` on the command line in their place."""
    try:
        given, pools, lines = _read(read_document(_text_of(path)))
    except Fault as fault:
        raise Refused(f"{path}, line {fault.line}: {fault}") from None
    kept = {k: each for k, each in given.items() if k not in typed and _RIVALS.get(k) not in typed}
    options = {key: each.value for key, each in kept.items()}
    if options.get("access", "-") != "-":
        access = os.path.expanduser(options["access"])
        options["access"] = os.path.join(os.path.dirname(path), access)
    lines |= {key: each.line for key, each in kept.items()}
    origins = tuple((key, f"{path}, line {line}") for key, line in lines.items())
    return WorkerOptions(**options, **typed, pools=pools, origins=origins)


def _text_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(limits.QUEUE_FILE_BYTES + 1)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}. Name a readable file.") from None
    if len(data) > limits.QUEUE_FILE_BYTES:
        limit = format_size(limits.QUEUE_FILE_BYTES)
        raise Refused(f"{path} is over {limit}. Is it the right file?")
    return decode_text(data)


def _read(root: Node) -> tuple[dict[str, _Given], tuple[PoolOptions, ...], dict[str, int]]:
    """The options, the pools, and the lines of the pools' keys."""
    if is_null(root):
        raise Fault(root.line, "the file is empty. Add options, or leave out --config.")
    given, pools = {}, []
    lines: dict[str, int] = {}
    for name, key, node in _entries(root, [*_READERS, "pools"], "the file", "mem: 64G"):
        if name == "pools":
            for pool, settings in _pools(key, node):
                pools.append(PoolOptions(pool, **{k: each.value for k, each in settings.items()}))
                lines |= {key_of_pool(k, pool): each.line for k, each in settings.items()}
        elif not is_null(node):
            given[name] = _value(name, key, node, key.text)
    for name, each in given.items():
        if (rival := given.get(_RIVALS.get(name, ""))) and rival.line <= each.line:
            raise Fault(
                each.line, f"{name} and {_RIVALS[name]} both say what to offer. Give only one."
            )
    return given, tuple(pools), lines


def _pools(key: Scalar, node: Node) -> Iterator[tuple[str, dict[str, _Given]]]:
    if is_null(node):
        raise Fault(key.line, f"pools is empty. Indent lines like `{_POOL_EXAMPLE}` below it.")
    for named, body in _table(node, "pools", _POOL_EXAMPLE).entries(str.strip).values():
        pool, settings = _pool_name(named), {}
        place = f"pool {values.shown(pool)}"
        if is_null(body):  # its ids may have been lost, and it would then have everyone's cards
            raise Fault(
                named.line,
                f"{place} is empty. Indent its gpu_ids or cpu_ids below it, "
                f"or write `{pool}: {{}}` for all of the machine.",
            )
        for name, inner, value in _entries(body, ("gpu_ids", "cpu_ids"), place, "gpu_ids: [0, 1]"):
            if is_null(value):  # which could mean none as well as all
                raise Fault(
                    inner.line, f"{name} of {place} is empty. Give ids, or remove the key for all."
                )
            settings[name] = _value(name, inner, value, key_of_pool(name, pool))
        yield pool, settings


def _pool_name(key: Scalar) -> str:
    if _fold(key.text) in ("gpu_ids", "cpu_ids"):
        raise Fault(key.line, f"{key.text} stands where a pool's name should. Indent it more.")
    try:
        name = one_line(key.text)
    except Refused as error:
        raise Fault(key.line, f"the name of a pool: {error}") from None
    if re.search(r"^-|[,:]", name):
        raise Fault(
            key.line,
            f"a pool's name, here {values.shown(name)}, may not start with a hyphen, or hold a "
            f"comma or colon. Write it like `{_POOL_EXAMPLE}`.",
        )
    return name


def _table(node: Node, place: str, example: str) -> Table:
    if isinstance(node, Table):
        return node
    found = "a list" if isinstance(node, Items) else values.shown(node.text)
    raise Fault(node.line, f"{place} holds {found}. Write it like `{example}` instead.")


def _fold(key: str) -> str:
    name = key.strip().removeprefix("--").lower().replace("-", "_")
    return _PLURALS.get(name, name)


def _entries(
    node: Node, known: Collection[str], place: str, example: str
) -> Iterator[tuple[str, Scalar, Node]]:
    for name, (key, value) in _table(node, place, example).entries(_fold).items():
        if name not in known:
            hint = _hint(name, value, known)
            raise Fault(key.line, f"{values.shown(key.text)} is not a key of {place}.{hint}")
        yield name, key, value


def _hint(name: str, value: Node, known: Collection[str]) -> str:
    if ":" in name:
        return " Put a space after the colon."
    if name in _RIVALS:
        return f" A pool names its devices, with {_RIVALS[name]}."
    if name in _READERS or name == "pools":
        return " It is for the whole worker, so it belongs at the top level."
    if name in ("queues", "server", "defaults"):
        return " It belongs in the queue file."
    if near := did_you_mean(name[:100], known):
        return near
    if is_null(value) and name[:1].isdecimal():
        return " If it is one of several ids, put them in brackets, as in [0, 1]."
    if isinstance(value, Table):
        return " If it is a pool, indent it one step from `pools:`."
    return f" The keys are {', '.join(known)}."


def _value(name: str, key: Scalar, node: Node, subject: str) -> _Given:
    try:
        return _Given(key.line, _READERS[name](node))
    except Refused as error:
        raise Fault(key.line, f"{subject}: {error}") from None


_word: Reader = QUEUE_KEYS["partition"]  # one line of text
_words: Reader = QUEUE_KEYS["tags"]  # a list, or text with commas


def _gpu_ids(node: Node) -> tuple[str, ...]:
    words = _words(node)
    return read_gpu_ids(",".join(words)) if words else ()


def _cpu_ids(node: Node) -> tuple[int, ...]:
    if not (words := _words(node)):
        raise Refused("every task needs a CPU. Give ids, such as 0-7, or remove the key for all.")
    return read_cpu_ids(",".join(words))


def _resources(node: Node) -> tuple[tuple[str, int], ...]:
    """A mapping, or `NAME=N` as on the command line."""
    is_mapping = isinstance(node, Table)
    return values.resources(QUEUE_KEYS["resources"](node) if is_mapping else _words(node))


_READERS: dict[str, Reader] = {
    "cpu_ids": _cpu_ids,
    "gpus": lambda node: read_gpu_count(_word(node)),
    "gpu_ids": _gpu_ids,
    "mem": lambda node: values.size(_word(node)),
    "tags": lambda node: values.tags(_words(node)),
    "resources": _resources,
    "allocs": _words,
    "group": _word,
    "access": _word,
    **{k: QUEUE_KEYS[k] for k in ("cpus", "hyperthreads", "backfill", "walltime", "idle_timeout")},
}
