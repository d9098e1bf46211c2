"""From the text of a queue file to a `Config`, or to one message with the line and the key."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.queue import BACKENDS, BATCH_BACKENDS, Queue
from pilot.model import limits
from pilot.model.config import Config, ServerSettings
from pilot.model.errors import Refused, did_you_mean
from pilot.model.units import counted, format_duration, format_size
from pilot.model.values import shown
from pilot.queuefile import keys
from pilot.queuefile.document import Fault, Node, Scalar, Table, is_null, read_document
from pilot.queuefile.extra_args import check_extra_args

_SECTIONS = ("queues", "defaults", "server")
_BATCH_KEYS = (
    *("partition", "constraint", "account", "qos", "extra_args", "omit", "min_walltime"),
    "submit_host",
)
_ONLY_FOR = {**dict.fromkeys(_BATCH_KEYS, BATCH_BACKENDS), "hosts": ("ssh",)}


class _Given(NamedTuple):
    """A key's value, and the line that gives it."""

    line: int
    value: Any  # None for a key left empty, which undoes a default


def parse_config(text: str, source: str) -> Config:
    """Reads a queue file's text, or raises `Refused`. `source` is its name in messages."""
    if len(text) > limits.QUEUE_FILE_BYTES:
        limit = format_size(limits.QUEUE_FILE_BYTES)
        raise Refused(f"{source} is over {limit}, the limit of a queue file. Is it the right file?")
    try:
        return _config(read_document(text))
    except Fault as fault:
        raise Refused(f"{source}, line {fault.line}: {fault}") from None


def _config(root: Node) -> Config:
    sections = {name: node for name, (_, node) in _known(root, _SECTIONS, "the file").items()}
    if not sections.keys() & {"queues", "server"}:
        raise Fault(
            root.line,
            "the file has no `queues:`. Add some, as `pq init` does, "
            "or write `queues: {}` to use only workers that you start by hand.",
        )
    nothing = Table(root.line, ())
    defaults = _settings(sections.get("defaults", nothing), keys.QUEUE_KEYS, "defaults")
    server = _settings(sections.get("server", nothing), keys.SERVER_KEYS, "server")
    listed = _table(sections.get("queues", nothing), "queues", "NAME: {backend: slurm, ...}")
    queues = [_queue(key, node, defaults) for key, node in listed.entries(str.strip).values()]
    _check_counters(sections.get("server", nothing), queues)
    return Config({queue.name: queue for queue in queues}, ServerSettings(**_values(server)))


def _check_counters(server: Node, queues: Sequence[Queue]) -> None:
    """A resource is counted either on each node or over all nodes, never both."""
    _, counters = _table(server, "server").entries(_fold).get("resources", (None, None))
    if not isinstance(counters, Table):
        return
    for name, (key, _) in counters.entries(str.strip).items():
        if queue := next((each for each in queues if name in each.resources), None):
            raise Fault(
                key.line,
                f"resources of server: {shown(name)} is counted over all nodes here, but queue "
                f"{shown(queue.name)} offers it on each node. Remove or rename one of the two.",
            )


def _table(node: Node, place: str, example: str = "key: value") -> Table:
    if is_null(node):
        return Table(node.line, ())
    if not isinstance(node, Table):
        found = shown(node.text) if isinstance(node, Scalar) else "a list"
        raise Fault(node.line, f"{place} holds {found}. Write lines like `{example}` instead.")
    return node


def _fold(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _known(node: Node, known: Collection[str], place: str) -> dict[str, tuple[Scalar, Node]]:
    entries = _table(node, place).entries(_fold)
    for name, (key, value) in entries.items():
        if name not in known:
            hint = _hint(name, value, known)
            raise Fault(key.line, f"{shown(key.text)} is not a key of {place}.{hint}")
    return entries


def _hint(name: str, value: Node, known: Collection[str]) -> str:
    if ":" in name:
        return " Put a space after the colon."
    if isinstance(value, Table) and any(_fold(key.text) == "backend" for key, _ in value.pairs):
        return " If it is a queue, indent it one step from `queues:`."
    if name in _SECTIONS:
        return " It belongs at the top level, not indented."
    if name in keys.QUEUE_KEYS:
        return " It belongs in a queue, or under `defaults:`."
    if name in keys.SERVER_KEYS and not did_you_mean(name, known):
        return " It belongs under `server:`."
    if keys.OTHER_NAMES.get(name) in known:
        return f" Did you mean '{keys.OTHER_NAMES[name]}'?"
    if near := did_you_mean(name[:100], known):
        return near
    if is_null(value):
        return " If it is part of the value before it, put that value in brackets or quotes."
    return f" The keys are {', '.join(known)}."


def _settings(node: Node, readers: Mapping[str, keys.Reader], place: str) -> dict[str, _Given]:
    found = {}
    for name, (key, value) in _known(node, readers, place).items():
        try:
            if name in ("setup", "teardown", "notify") and keys.is_folded_script(key, value):
                raise Refused(f"YAML would join these lines into one. Write `{name}: |`.")
            found[name] = _Given(key.line, None if is_null(value) else readers[name](value))
        except Refused as error:
            raise Fault(key.line, f"{name} of {place}: {error}") from None
    return found


def _values(settings: Mapping[str, _Given]) -> dict[str, Any]:
    return {name: each.value for name, each in settings.items() if each.value is not None}


def _queue_name(key: Scalar) -> str:
    try:
        name = keys.one_line(key.text)
    except Refused as error:
        raise Fault(key.line, f"the name of a queue: {error}") from None
    # `--alloc A,B` lists queues, and `NAME.N` is an allocation.
    if re.search(r"^-|,|\.\d+$", name):
        raise Fault(
            key.line,
            f"a queue's name, here {shown(name)}, may not start with a hyphen, hold a comma, "
            "or end in a dot and a number. Rename it.",
        )
    return name


def _queue(key: Scalar, node: Node, defaults: Mapping[str, _Given]) -> Queue:
    name = _queue_name(key)
    place = f"queue {shown(name)}"
    is_keyword = _fold(name) in (*keys.QUEUE_KEYS, *_SECTIONS)
    if is_keyword and isinstance(node, Scalar) and not node.is_null:
        raise Fault(key.line, f"{shown(name)} stands where a queue's name should. Indent it more.")
    own = _settings(node, keys.QUEUE_KEYS, place)
    settings = {**defaults, **own}
    given = _values(settings)
    if "backend" not in given:
        choices = ", ".join(BACKENDS)
        raise Fault(key.line, f"{place} has no backend. Add `backend:` with one of {choices}.")
    for idle, reason in _without_effect(given).items():
        # Defaults are for every queue, so they may hold keys that this one has no use for.
        if given.pop(idle) and idle in own:
            raise Fault(own[idle].line, f"{idle} of {place}: {reason}")
    if conflict := _conflict(Queue(name, **given), given):
        culprit, reason = conflict
        line = settings[culprit].line if culprit in settings else key.line
        raise Fault(line, f"{culprit} of {place}: {reason}")
    if given["backend"] in BATCH_BACKENDS and "cpus" not in given:
        given["exclusive"] = True
    return Queue(name, **given)


def _without_effect(given: Mapping[str, Any]) -> dict[str, str]:
    """The given keys that this queue has no use for, each with the reason."""
    found = {
        key: f"it is for {' and '.join(backends)} queues. Remove it, or change the backend."
        for key, backends in _ONLY_FOR.items()
        if key in given and given["backend"] not in backends
    }
    if "gpu_type" in given and not given.get("gpus"):
        found["gpu_type"] = "the queue has no GPUs. Add `gpus`, the number per node."
    if "ssh_command" in given and given["backend"] != "ssh":
        is_remote = "submit_host" in given and "submit_host" not in found
        if not is_remote:
            found["ssh_command"] = "the queue uses no SSH. Remove it, or add `submit_host`."
    return found


def _conflict(queue: Queue, given: Collection[str]) -> tuple[str, str] | None:
    """If the queue's keys do not go together: the key to change, and why."""
    if queue.backend == "ssh" and not queue.hosts:
        return "hosts", "an ssh queue needs machines. Add them, as in `hosts: [cn1, cn2]`."
    if queue.backend == "ssh" and queue.nodes[-1] > len(queue.hosts):
        hosts = counted(len(queue.hosts), "host")
        return "nodes", f"{queue.nodes[-1]} is more than its {hosts}. Lower it, or add hosts."
    system = BATCH_SYSTEMS.get(queue.backend)
    if system is None:
        return None
    if queue.walltime is None:
        return "walltime", f"a {queue.backend} queue needs one. Add it, as in `walltime: 2h`."
    if (queue.min_walltime or 0.0) > queue.walltime:
        walltime = format_duration(queue.walltime)
        return "min_walltime", f"it is longer than the walltime of {walltime}. Lower it."
    if queue.cpus is None and not queue.exclusive and (queue.gpus or "exclusive" in given):
        return (
            "exclusive" if "exclusive" in given else "gpus",
            "without `cpus`, pq would buy whole nodes. "
            "Add `cpus`, or write `exclusive: true` if you mean to pay for those.",
        )
    if fault := system.queue_fault(queue, shown):
        return fault
    try:
        check_extra_args(system, queue.extra_args)
    except Refused as error:
        return "extra_args", str(error)
    return None
