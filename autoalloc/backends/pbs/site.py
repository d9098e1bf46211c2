"""A PBS server's queues, nodes and limits, as one user sees them."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.base import BackendError
from autoalloc.backends.pbs.records import Record, amount, is_true, read_records, under

# Limits that a single job may exceed by itself: by entity, and in the older spelling.
_ENTITY_LIMITS = ("max_run_res", "max_queued_res", "queued_jobs_threshold_res")
_PLAIN_LIMITS = ("max_user_res", "max_group_res", "resources_available")
_TRUE, _FALSE = ("true", "t", "y", "1"), ("false", "f", "n", "0")

Path = tuple[str, ...]  # the queues that a job passes through, ending with the one that runs it


class Limit(NamedTuple):
    resource: str
    value: str
    source: str  # such as "resources_max of queue workq"


def questions(server: str = "") -> list[list[str]]:
    """The commands whose outputs `read_site` takes. Only the first must succeed."""
    return [
        ["qstat", "-Qf", *([f"@{server}"] if server else [])],
        ["qstat", "-Bf", *([server] if server else [])],
        ["pbsnodes", "-a", *(["-s", server] if server else [])],
        ["id", "-un"],
        ["id", "-Gn"],
    ]


def read_site(answers: Sequence[str]) -> "Site":
    queue_text, server_text, node_text, user, groups = answers
    if not (queues := read_records(queue_text, "Queue: ")):
        raise BackendError("`qstat -Qf` printed no queue that pq can read")
    server = next(iter(read_records(server_text, "Server: ").values()), {})
    names = last_line(groups).split()
    return Site(queues, server, read_records(node_text, ""), last_line(user), tuple(names))


def last_line(text: str) -> str:
    """What a command printed, without what the login files printed before it."""
    return text.strip().rpartition("\n")[2]


class Site(NamedTuple):
    queues: Mapping[str, Record]
    server: Record
    nodes: Mapping[str, Record]  # empty if the site does not show them
    user: str  # empty if unknown
    groups: tuple[str, ...]  # the first is the one that jobs run under

    def is_route(self, name: str) -> bool:
        return self.queues.get(name, {}).get("queue_type", "").lower().startswith("r")

    def paths(self, name: str, before: Path = ()) -> Iterator[Path]:
        """In the order in which PBS tries them. The last queue may be another server's."""
        if not self.is_route(name):
            yield (*before, name)
            return
        for destination in filter(None, self.queues[name].get("route_destinations", "").split(",")):
            local, _, server = destination.strip().partition("@")
            is_here = server.partition(".")[0] in ("", self._server_name())
            if local not in (*before, name) or not is_here:
                yield from self.paths(local if is_here else destination, (*before, name))

    def denial(self, path: Path) -> str | None:
        """Why this user's jobs may not take the path."""
        if is_true(self.queues[path[0]], "from_route_only"):
            return f"{path[0]} takes routed jobs only"
        for name in path:
            queue = self.queues.get(name, {})
            for kind, own in (("user", (self.user,)), ("group", self.groups)):
                entries = queue.get(f"acl_{kind}s")
                is_known = is_true(queue, f"acl_{kind}_enable") and any(own)
                if is_known and entries and not _admits(entries, own):
                    return f"the list of {kind}s of {name} leaves you out"
        return None

    def halt(self, path: Path) -> str | None:
        """Why the path starts nobody's jobs at present."""
        for name in path:
            if name in self.queues and not is_true(self.queues[name], "enabled"):
                return f"{name} is disabled"
            if name in self.queues and not is_true(self.queues[name], "started"):
                return f"{name} is stopped"
        return None

    def bounds(self, name: str, attribute: str) -> Iterator[Limit]:
        """A queue's `resources_min` or `resources_max`. The server's maximum fills the gaps."""
        own = under(self.queues.get(name, {}), attribute)
        for resource, value in own.items():
            yield Limit(resource, value, f"{attribute} of {name}")
        if name in self.queues and attribute == "resources_max":
            for resource, value in under(self.server, attribute).items():
                if resource not in own:
                    yield Limit(resource, value, f"{attribute} of the server")

    def quotas(self, name: str, project: str = "_pbs_project_default") -> Iterator[Limit]:
        """What all of this user's jobs in a queue may hold together."""
        entities = {"o": "PBS_ALL", "u": self.user, "p": project, "g": "".join(self.groups[:1])}
        for holder, record in ((name, self.queues.get(name, {})), ("the server", self.server)):
            for attribute in (*_ENTITY_LIMITS, *_PLAIN_LIMITS):
                for resource, text in under(record, attribute).items():
                    values = [text] if attribute in _PLAIN_LIMITS else _applying(text, entities)
                    for value in values:
                        yield Limit(resource, value, f"{attribute} of {holder}")

    def nodes_of(self, name: str, but_for: Container[str] = ()) -> dict[str, Record]:
        """The `resources_available` of the nodes that may serve a queue.

        Those are the ones bound to it by their `queue`, or else the ones bound to no queue. Many
        sites narrow that down by a default for each chunk, such as `Qlist`, which a job
        overrides for the resources in `but_for`.
        """
        own = {host: node for host, node in self.nodes.items() if node.get("queue") == name}
        own = own or {host: node for host, node in self.nodes.items() if "queue" not in node}
        found: dict[str, Record] = {
            host: under(node, "resources_available") for host, node in own.items()
        }
        defaults = under(self.queues.get(name, {}), "default_chunk")
        labels = {k: v for k, v in defaults.items() if amount(v) is None and k not in but_for}
        return {host: has for host, has in found.items() if self.holds(has, labels)} or found

    def holds(self, has: Record, chunk: Record) -> bool:
        """Whether a node has what a chunk asks for. What no node declares counts as present."""
        for resource, wanted in chunk.items():
            value, size = has.get(resource), amount(wanted)
            if value is None:
                key = f"resources_available.{resource}"
                is_needed = size != 0 and wanted.lower() not in _FALSE
                if is_needed and any(key in node for node in self.nodes.values()):
                    return False
            elif value in ("True", "False"):
                if (value == "True") != (wanted.lower() in _TRUE):
                    return False
            elif size is not None and (own := amount(value)) is not None:
                if own < size:
                    return False
            elif value[:1] not in "<@" and wanted.lower() not in value.lower().split(","):
                return False  # unless it is <various>, or another vnode's
        return True

    def _server_name(self) -> str:
        return self.server.get("server_host", "").partition(".")[0]


def _admits(entries: str, names: Sequence[str]) -> bool:
    """As in PBS, the first entry that matches decides, and a lone sign sets the default."""
    default = False
    for entry in map(str.strip, entries.split(",")):
        name, _, host = entry.lstrip("+-").partition("@")
        if not name:
            default = entry == "+"
        elif name in names and not (entry.startswith("-") and host not in ("", "*")):
            return not entry.startswith("-")
    return default


def _applying(text: str, entities: Mapping[str, str]) -> list[str]:
    """Of `[u:PBS_GENERIC=2],[u:ann=8]`, the values for these entities. A named one wins."""
    found = re.findall(r"\[(\w):([^=\]]+)=([^\]]+)\]", text)
    values = {(kind, name.strip("'\" ")): value.strip() for kind, name, value in found}
    picked = (
        values.get((kind, name), values.get((kind, "PBS_GENERIC")))
        for kind, name in entities.items()
        if name
    )
    return [value for value in picked if value]
