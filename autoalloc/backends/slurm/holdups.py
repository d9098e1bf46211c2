"""Which of pq's running allocations are in the way of a pending one."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.base import Order
from autoalloc.backends.partition import number
from autoalloc.backends.slurm.listing import Row
from autoalloc.backends.slurm.nodes import gpus_in
from autoalloc.backends.slurm.policy import Policy, Terms
from autoalloc.backends.slurm.reasons import cap_kind, is_about_busy_nodes
from autoalloc.backends.slurm.records import names
from autoalloc.backends.slurm.sbatch import option_value, request_options
from autoalloc.backends.system import host_list

SINFO = ("sinfo", "--all", "--noheader", "--Node", "--format=%N|%R|%T|%C|%m|%G|%f")
WAITING = ("squeue", "--all", "--noheader", "--states=PENDING", "--format=%i|%P|%Q|%r")

_WAITING_ROW = re.compile(r"^(.+?)\|(.*?)\|(\d+)\|(.*)", re.MULTILINE)
_IN_SERVICE = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#%]?")


class Job(NamedTuple):
    order: Order
    row: Row


class Node(NamedTuple):
    partitions: set[str]
    state: str
    busy: int  # CPUs, as Slurm counts them
    cpus: int
    megabytes: int
    gpus: list[tuple[str, int]]
    features: list[str]


def read_nodes(text: str) -> dict[str, Node]:
    found: dict[str, Node] = {}
    pattern = r"^(\S+?)\|(.+?)\|(.+?)\|(\d+)/\d+/\d+/(\d+)\|(\d+)\|(.*?)\|(.*)$"
    for name, partition, state, busy, cpus, mem, gres, features in re.findall(pattern, text, re.M):
        node = Node(set(), state, int(busy), int(cpus), int(mem), gpus_in(gres), names(features))
        found.setdefault(name, node).partitions.add(partition)
    return found


def holding_its_nodes(
    job: Job, running: Sequence[Job], nodes: Mapping[str, Node], waiting: str, own: Collection[str]
) -> list[Job]:
    """None unless the job could start once they ended, and no stranger's job is first in line.

    `waiting` is the output of `WAITING`, and `own` has the ids of pq's jobs.
    """
    held = {each.row.name: host_list(each.row.nodes) for each in running}
    freed: Counter[str] = Counter()
    for each in running:
        for name in held[each.row.name]:
            freed[name] += -(-(number(each.row.cpus) or 0) // len(held[each.row.name]))
    options = request_options(job.order)
    required, excluded = (
        set(host_list(option_value(options, *option) or ""))
        for option in (("-w", "--nodelist"), ("-x", "--exclude"))
    )
    needed = (number(job.row.cpus) or 0) // job.order.nodes
    usable = {
        name
        for name, node in nodes.items()
        if name not in excluded
        and (name in required or len(required) < job.order.nodes)
        and _suits(node, job, options)
        and node.cpus - max(node.busy - freed[name], 0)
        >= (node.cpus if "--exclusive" in options else needed)
    }
    if len(usable) < job.order.nodes:
        return []
    reached = {partition for name in usable if freed[name] for partition in nodes[name].partitions}
    for batch_id, partitions, priority, why in _WAITING_ROW.findall(waiting):
        is_rival = (
            batch_id not in own and is_about_busy_nodes(why) and reached & set(names(partitions))
        )
        # Under the other reasons, Slurm has already set the nodes aside for an earlier job.
        is_first = job.row.reason == "Resources" and _rank(
            job.row.priority, job.row.batch_id
        ) < _rank(priority, batch_id)
        if is_rival and not is_first:
            return []
    return [each for each in running if usable & set(held[each.row.name])]


def _rank(priority: str, batch_id: str) -> tuple[int, int]:
    """Lower goes first."""
    return -(number(priority) or 0), number(re.split(r"\D", batch_id)[0]) or 0


def _suits(node: Node, job: Job, options: Sequence[str]) -> bool:
    queue, is_reserved = job.order.queue, node.state.startswith(("reserved", "maint"))
    gpus = sum(count for kind, count in node.gpus if queue.gpu_type in (None, kind))
    constraint = option_value(options, "-C", "--constraint") or ""
    return (
        bool(node.partitions & set(names(job.row.partition)))
        and bool(_IN_SERVICE.fullmatch(node.state) or (is_reserved and _has_reservation(options)))
        and (gpus >= queue.gpus or "gres" in queue.omit)
        and (node.megabytes << 20 >= (queue.mem or 0) or "mem" in queue.omit)
        and _has_features(node, constraint)
    )


def _has_reservation(options: Sequence[str]) -> bool:
    return option_value(options, "--reservation") is not None


def _has_features(node: Node, constraint: str) -> bool:
    """Under a constraint with counts or brackets, any node with one of its features may serve."""
    choices = [set(re.split("[&,]", choice)) for choice in constraint.split("|")]
    if re.search(r"[\[(*]", constraint):
        return bool(set(re.findall(r"[\w.-]+", constraint)) & set(node.features))
    return not constraint or any(choice <= set(node.features) for choice in choices)


def sharing_its_cap(job: Job, running: Sequence[Job], policy: Policy) -> list[Job]:
    """Those that count against the limit which the job's reason names."""
    reason = job.row.reason
    owner = "account" if reason.startswith("Assoc") else "QOS"
    kind = cap_kind(reason)
    owners = {
        limit.owner_name
        for terms in terms_in(job.row)
        for limit in policy.limits(terms)
        if (limit.owner, limit.name) == (owner, kind) and _is_named(limit.tres, reason)
    }

    def counts(other: Row) -> bool:
        terms = terms_in(other)[0]
        if "PerAccount" in reason and other.account != job.row.account:
            return False
        if owner == "QOS" and owners:
            return bool(owners & set(policy.qoses_of(terms)))
        if owner == "QOS":  # either QOS may have the limit, so both must be shared
            return any(policy.qoses_of(terms) == policy.qoses_of(t) for t in terms_in(job.row))
        if kind.startswith("Grp"):
            return bool((owners or {job.row.account}) & set(policy.lineage(other.account)))
        return any(
            (t.account, policy.association(t)) == (other.account, policy.association(terms))
            for t in terms_in(job.row)
        )

    is_of_gpus = "GRES" in reason and job.order.queue.gpus
    return [x for x in running if counts(x.row) and (x.order.queue.gpus or not is_of_gpus)]


def terms_in(row: Row) -> list[Terms]:
    return [Terms(partition, row.account, row.qos) for partition in row.partition.split(",")]


def _is_named(tres: str, reason: str) -> bool:
    return tres.partition("/")[0] in reason.lower() or "Unknown" in reason
