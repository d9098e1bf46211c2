"""PBS's queues, from `qstat -Qf`, `qstat -Bf` and `pbsnodes -a`."""

import json
from collections.abc import Mapping
from typing import Any

from autoalloc.backends.base import BackendError
from autoalloc.backends.partition import Ask, NodeSize, Partition, clock_seconds, number

Records = Mapping[str, Mapping[str, Any]]


def partitions(ask: Ask) -> list[Partition]:
    queues = ask("qstat", "-Qf", "-F", "json")
    server, nodes = _if_allowed(ask, "qstat", "-Bf"), _if_allowed(ask, "pbsnodes", "-a")
    return read_partitions(queues, server, nodes)


def _if_allowed(ask: Ask, *argv: str) -> str:
    try:
        return ask(*argv, "-F", "json")
    except BackendError:
        return ""


def read_partitions(queue_text: str, server_text: str, node_text: str) -> list[Partition]:
    queues, nodes = _records(queue_text, "Queue"), _records(node_text, "nodes")
    if not queues:
        raise BackendError("`qstat -Qf -F json` printed no queue that pq can read")
    server: Mapping[str, Any] = next(iter(_records(server_text, "Server").values()), {})
    found = []
    for name, queue in queues.items():
        most = {**server.get("resources_max", {}), **queue.get("resources_max", {})}
        found.append(
            Partition(
                name,
                _nodes(name, queues, nodes, most),
                is_default=name == server.get("default_queue"),
                max_time=clock_seconds(most.get("walltime")),
                min_nodes=number(queue.get("resources_min", {}).get("nodect")) or 1,
                max_nodes=number(most.get("nodect")),
                closed=_closed(queue),
                restricted=_restricted(queue),
            )
        )
    return found


def _records(text: str, key: str) -> Records:
    try:
        records: Records = json.loads(text, strict=False)[key]
    except (ValueError, KeyError, TypeError):
        return {}
    return records


def _is_true(value: object) -> bool:
    return str(value).lower() == "true"


def _closed(queue: Mapping[str, Any]) -> str | None:
    if not _is_true(queue.get("enabled")):
        return "it is disabled"
    if not _is_true(queue.get("started")):
        return "it is stopped"
    return "it takes routed jobs only" if _is_true(queue.get("from_route_only")) else None


def _restricted(queue: Mapping[str, Any]) -> str | None:
    kinds = [kind for kind in ("user", "group") if _is_true(queue.get(f"acl_{kind}_enable"))]
    return f"certain {kinds[0]}s" if kinds else None


def _nodes(
    name: str, queues: Records, nodes: Records, most: Mapping[str, Any]
) -> tuple[NodeSize, ...]:
    """The nodes that serve a queue.

    Those are the ones bound to it by their `queue` or, as many sites do, by a `Qlist` resource.
    If there are none, they are the ones bound to no queue.
    """
    listed = queues[name].get("default_chunk", {}).get("Qlist")
    own = [
        node
        for node in nodes.values()
        if node.get("queue") == name
        or listed in str(node.get("resources_available", {}).get("Qlist", "")).split(",")
    ]
    shared = [node for node in nodes.values() if "queue" not in node]
    found = [_node(node.get("resources_available", {}), most) for node in own or shared]
    found = [node for node in found if node.cpus]
    if not own and any("gpu" in other.lower() for other in queues):
        # Only the names tell which queue is meant for the GPUs.
        found = [node for node in found if bool(node.gpus) == ("gpu" in name.lower())] or found
    return tuple(found)


def _node(available: Mapping[str, Any], most: Mapping[str, Any]) -> NodeSize:
    def amount(resource: str) -> int:
        has, limit = number(available.get(resource)) or 0, number(most.get(resource))
        return has if limit is None else min(has, limit)

    return NodeSize(amount("ncpus"), amount("ngpus"))
