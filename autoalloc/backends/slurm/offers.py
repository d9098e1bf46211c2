"""What this user can get in a partition: under which account and QOS, how much and how long."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autoalloc.backends.partition import NodeSize, Partition, Setting, number
from autoalloc.backends.slurm import nodes
from autoalloc.backends.slurm.limits import Amounts, Limit, most_per_node, size_fault, time_limits
from autoalloc.backends.slurm.policy import Policy, Terms
from autoalloc.backends.slurm.records import Record, names
from autoalloc.backends.system import host_list


def offer(name: str, policy: Policy) -> Partition:
    """Under the user's default terms if those work, else under the first that do."""
    record = policy.partitions[name]
    sizes = tuple(nodes.sizes_in(record, policy.nodes, policy.config))
    usual, *others = [(terms, _under(terms, policy, sizes)) for terms in _choices(name, policy)]
    working = [each for each in (usual, *others) if not each[1].closed]
    terms, partition = working[0] if working else usual
    closed = (
        _closed(record) or _for_other_hosts(record, policy) or _preempted_partitions(record, policy)
    )
    settings = []
    if terms.account != usual[0].account:
        rest = sorted({each.account for each, _ in working} - {terms.account})
        remark = "your default account cannot be used here"
        settings.append(Setting("account", terms.account, remark + _besides(rest)))
    if terms.qos != policy.terms(name, terms.account).qos:
        rest = sorted({t.qos for t, _ in working if t.account == terms.account} - {terms.qos})
        remark = "your default QOS cannot be used here"
        settings.append(Setting("qos", terms.qos, remark + _besides(rest)))
    return replace(
        partition,
        closed=closed or partition.closed,
        restricted=_unchecked_access(record, policy, terms),
        settings=tuple(settings),
        hardware=sizes,
        doubt=policy.gap and f"Some limits of your QOS may be missing: {policy.gap}",
    )


def _besides(others: Sequence[str]) -> str:
    return f"; you may also use {', '.join(others)}" if others else ""


def _choices(name: str, policy: Policy) -> list[Terms]:
    """The defaults first. Who pays matters most, so another QOS comes before another account."""
    usual = policy.terms(name)
    found = []
    for account in (usual.account, *(each["Account"] for each in policy.associations)):
        terms = policy.terms(name, account)
        allowed = names((policy.association(terms) or {}).get("QOS"))
        # A higher priority often costs more.
        allowed.sort(key=lambda qos: number(policy.qoses.get(qos, {}).get("Priority")) or 0)
        allowed.sort(key=lambda qos: _is_preemptible(qos, policy))
        found += [terms, *(terms._replace(qos=qos) for qos in allowed)]
    return list(dict.fromkeys(found))


def _under(terms: Terms, policy: Policy, sizes: Sequence[NodeSize]) -> Partition:
    record, limits = policy.partitions[terms.partition], policy.limits(terms)
    longest, fewest, most = policy.partition_limits(terms)
    for limit in limits:
        if (limit.name, limit.tres) == ("MinTRES", "node"):
            fewest = max(fewest, int(limit.value))
    fitted = {size: _fitted(size, fewest, limits, record, policy) for size in set(sizes)}

    def fault(size: NodeSize | None, count: int) -> str | None:
        return size_fault(limits, count, _each(size, record))

    # A lower limit on CPUs or GPUs may take more than one node to meet.
    kinds: list[NodeSize | None] = [*dict.fromkeys(fitted[size] for size in sizes)] or [None]
    counts = range(fewest, max(fewest, min(most or len(sizes), len(sizes))) + 1)
    least = next((n for n in counts if not all(fault(kind, n) for kind in kinds)), fewest)
    usable = [kind for kind in kinds if not fault(kind, least)]
    times = [
        (minutes * 60.0, str(limit))
        for kind in usable
        for minutes, limit in time_limits(limits, least, _each(kind, record))
    ]
    times += [(longest, "the partition's limit")] if longest else []
    max_time, source = min(times, default=(None, None))

    def largest(kind: NodeSize | None) -> int | None:
        """The most nodes that such a job may have for `max_time`."""
        each = _each(kind, record)
        bounds = [most or 0]
        for limit in limits:
            if (amount := each.get(limit.tres)) and limit.name not in ("MinTRES", "MaxTRESPerNode"):
                minutes = (max_time or 60) / 60 if "Mins" in limit.name else 1
                bounds.append(int(limit.value // (amount * max(minutes, 1))))
        return min(filter(None, bounds), default=None)

    refusal = next((why for _, why in policy.refusals(terms)), None)
    no_size = None if usable else fault(kinds[0], least)
    no_time = f"{source} allows no job" if max_time == 0 else None
    bounded = {kind: replace(kind, max_nodes=largest(kind)) for kind in usable if kind}
    return Partition(
        terms.partition,
        tuple(bounded[fitted[size]] for size in sizes if fitted[size] in bounded) or tuple(sizes),
        is_default=record.get("Default") == "YES",
        max_time=max_time,
        time_source=source,
        min_nodes=least,
        max_nodes=largest(None),
        closed=refusal or no_size or no_time or _preempted_qoses(terms, policy),
    )


def _each(size: NodeSize | None, partition: Record) -> Amounts:
    return nodes.amounts(size, partition) if size else {"node": 1}


def _fitted(
    size: NodeSize, count: int, limits: Sequence[Limit], partition: Record, policy: Policy
) -> NodeSize:
    """As much of the node as a job on `count` of them may have."""

    def allowed(wanted: int, *kinds: str) -> int:
        bounds = [most for tres in kinds for most, _ in most_per_node(limits, count, tres)]
        return int(min([wanted, *bounds]))

    if not nodes.gives_whole_nodes(partition, policy.config):
        counted = ["cpu", *(["billing"] if "billing" in nodes.amounts(size, partition) else [])]
        gpus = allowed(size.gpus, "gres/gpu", f"gres/gpu:{size.gpu_type}")
        cpus = max(allowed(size.cpus * size.threads, *counted) // size.threads, 1)
        size = replace(size, cpus=cpus, gpus=gpus, gpu_type=size.gpu_type if gpus else None)
    if not size.mem:
        return size
    megabytes = min(size.mem >> 20, nodes.most_megabytes(partition, policy.config, size.cpus))
    return replace(size, mem=max(allowed(megabytes, "mem"), 1) << 20)


def _closed(record: Record) -> str | None:
    if (state := record.get("State", "UP")) != "UP":
        return f"its state is {state}"
    if record.get("TotalNodes") == "0":
        return "it has no nodes"
    if record.get("MaxNodes") == "0":
        return "its MaxNodes is 0"
    if (number(record.get("MinNodes")) or 0) > (number(record.get("TotalNodes")) or math.inf):
        return "it has fewer nodes than its MinNodes"
    if record.get("RootOnly") == "YES":
        return "it is for root only"
    return "it needs a reservation" if record.get("ReqResv") == "YES" else None


def _for_other_hosts(record: Record, policy: Policy) -> str | None:
    """If no partition admits this host, Slurm must know it by another name."""
    host = policy.user.get("host", "")

    def admits(partition: Record) -> bool:
        listed = set(host_list(partition.get("AllocNodes", "ALL")))
        return bool(listed & {"ALL", host, host.partition(".")[0]})

    if not host or admits(record) or not any(map(admits, policy.partitions.values())):
        return None
    return f"it takes jobs only from {record['AllocNodes']}"


def _unchecked_access(record: Record, policy: Policy, terms: Terms) -> str | None:
    """An access list, if the site does not tell whether the user is on it."""
    for key, noun, own in (
        ("AllowAccounts", "accounts", terms.account),
        ("AllowQos", "QOS", terms.qos),
        ("AllowGroups", "groups", policy.user.get("groups")),
    ):
        if not own and record.get(key, "ALL") != "ALL":
            return f"the {noun} {record[key]}"
    return None


# Some sites let every ordinary job preempt a class of cheap ones. So only the victims count that a
# job with the default QOS, or in the default partition, would not have.


def _qos_victims(qos: str, policy: Policy) -> set[str]:
    is_on = policy.config.get("PreemptType") == "preempt/qos"
    return set(names(policy.qoses.get(qos, {}).get("Preempt")) if is_on else ())


def _is_preemptible(qos: str, policy: Policy) -> bool:
    return any(qos in _qos_victims(other, policy) for other in policy.qoses)


def _preempted_qoses(terms: Terms, policy: Policy) -> str | None:
    victims = _qos_victims(terms.qos, policy) - _qos_victims(policy.terms().qos, policy)
    return f"its QOS {terms.qos} preempts jobs of {', '.join(sorted(victims))}" if victims else None


def _preempted_partitions(record: Record, policy: Policy) -> str | None:
    default = policy.partitions.get(policy.terms().partition)
    victims = set(_partition_victims(record, policy))
    victims -= set(_partition_victims(default, policy) if default else ())
    return f"its jobs preempt those in {', '.join(sorted(victims))}" if victims else None


def _partition_victims(record: Record, policy: Policy) -> Iterator[str]:
    if policy.config.get("PreemptType") != "preempt/partition_prio":
        return
    own = set(host_list(record.get("Nodes", "")))
    for name, other in policy.partitions.items():
        is_lower = int(other.get("PriorityTier", 1)) < int(record.get("PriorityTier", 1))
        is_exposed = other.get("PreemptMode", "OFF") not in ("OFF", "GANG")
        if is_lower and is_exposed and own & set(host_list(other.get("Nodes", ""))):
            yield name
