"""What the site lets this user do: its partitions' access lists, accounts and QOSs."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import COMMAND_TIMEOUT
from autoalloc.backends.partition import clock_seconds, number
from autoalloc.backends.slurm.limits import Limit, in_force, read_limits
from autoalloc.backends.slurm.records import Record, names, records, settings, table

# Runs a command within the given seconds, and returns its output. May raise `BackendError`.
Run = Callable[[Sequence[str], float], Awaitable[str]]

_PATIENCE = 15.0  # for what pq can do without
_WHO = """printf '%s\\n' "user=$(id -un)" "groups=$(id -Gn)" "host=$(uname -n)" \
"account=$SBATCH_ACCOUNT" "qos=$SBATCH_QOS" "partition=$SBATCH_PARTITION" \
"reservation=$SBATCH_RESERVATION\""""
_GROUP_LIMITS = "GrpTRES,GrpTRESMins,GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall"
_OF_THE_USER = (
    "format=Cluster,DefaultAccount,Account,Partition,QOS,DefaultQOS,MaxWall,MaxTRES,"
    f"MaxTRESPerNode,MaxTRESMins,MaxJobs,MaxSubmit,{_GROUP_LIMITS}"
)


class Terms(NamedTuple):
    """What a job runs under. An account or QOS that is not known is empty."""

    partition: str
    account: str = ""
    qos: str = ""


@dataclass
class Policy:
    """Whatever the site does not tell is missing here, and then forbids nothing."""

    partitions: dict[str, Record]
    config: Record = field(default_factory=dict)
    user: Record = field(default_factory=dict)  # what `_WHO` prints
    associations: list[Record] = field(default_factory=list)  # the user's
    accounts: dict[str, Record] = field(default_factory=dict)
    qoses: dict[str, Record] = field(default_factory=dict)
    nodes: list[Record] = field(default_factory=list)
    gap: str | None = None  # why QOSs' flags, and which of them the user has, are not known

    def enforces(self, what: str) -> bool:
        return bool({what, "all"} & set(names(self.config.get("AccountingStorageEnforce"))))

    def terms(self, partition: str = "", account: str = "", qos: str = "") -> Terms:
        """With the defaults for what is not given."""
        default = next((n for n, r in self.partitions.items() if r.get("Default") == "YES"), "")
        partition = partition or self.user.get("partition") or default
        account = account or self.user.get("account", "")
        account = account.lower() or next((a["Def Acct"] for a in self.associations), "")
        association = self.association(Terms(partition, account)) or {}
        allowed = names(association.get("QOS"))
        usual = allowed[0] if len(allowed) == 1 else "normal" if allowed else ""
        qos = qos or self.user.get("qos") or association.get("Def QOS") or usual
        return Terms(partition, account, qos.lower())

    def association(self, terms: Terms) -> Record | None:
        own = {a["Partition"]: a for a in self.associations if a["Account"] == terms.account}
        return own.get(terms.partition.lower()) or own.get(terms.partition) or own.get("")

    def lineage(self, account: str) -> list[str]:
        """The account, and those above it."""
        found: list[str] = []
        while account and account not in found:
            found.append(account)
            account = self.accounts.get(account, {}).get("ParentName", "")
        return found

    def qoses_of(self, terms: Terms) -> list[str]:
        """The job's and its partition's, with the one first whose limits win."""
        both = [*names(self.partitions.get(terms.partition, {}).get("QoS")), *names(terms.qos)]
        return both[::-1] if self._has_flag(terms, "OverPartQOS") else both

    def limits(self, terms: Terms) -> list[Limit]:
        if not self.enforces("limits"):
            return []
        tiers = [
            read_limits(self.qoses.get(name, {}), "QOS", name) for name in self.qoses_of(terms)
        ]
        tiers.append(read_limits(self.association(terms) or {}, "account", terms.account))
        for name in self.lineage(terms.account):
            limits = read_limits(self.accounts.get(name, {}), "account", name)
            tiers.append([limit for limit in limits if limit.name.startswith("Grp")])
        return in_force(tiers)

    def partition_limits(self, terms: Terms) -> tuple[float | None, int, int | None]:
        """Its longest time, and fewest and most nodes, unless the job's QOS lifts them."""
        record = self.partitions.get(terms.partition, {})

        def value(key: str, flag: str) -> str | None:
            return None if self._has_flag(terms, flag) else record.get(key)

        return (
            clock_seconds(value("MaxTime", "PartitionTimeLimit")),
            number(value("MinNodes", "PartitionMinNodes")) or 1,
            number(value("MaxNodes", "PartitionMaxNodes")),
        )

    def refusals(self, terms: Terms, has_reservation: bool = False) -> Iterator[tuple[str, str]]:
        """What keeps the job out: the field of `Terms` that is to blame, and why."""
        record = self.partitions.get(terms.partition, {})
        groups, own = _allowed(record, "AllowGroups"), self.user.get("groups")
        is_member = not groups or not own or any(f" {name} " in f" {own} " for name in groups)
        if not is_member and self.user.get("user") != "root":
            yield "partition", f"it is only for the groups {', '.join(groups)}"
        association = self.association(terms)
        if self.enforces("associations") and not self.gap and not association:
            whose = f"the account {terms.account} is not yours" if terms.account else None
            yield "account", f"{whose or 'you have no account'} in this partition"
        # Since 23.02, an account in an access list stands for those below it too.
        is_flat = "0" < self.config.get("SLURM_VERSION", "") < "23"
        accounts = names(terms.account) if is_flat else self.lineage(terms.account)
        if why := _barred(record, "Accounts", accounts):
            yield "account", why
        if why := _barred(record, "Qos", names(terms.qos)):
            yield "qos", why
        allowed = names((association or {}).get("QOS"))
        if self.enforces("qos") and allowed and terms.qos not in allowed:
            yield "qos", f"the account {terms.account} lacks the QOS {terms.qos}"
        has_reservation = has_reservation or bool(self.user.get("reservation"))
        if self._has_flag(terms, "RequiresReservation") and not has_reservation:
            yield "qos", f"the QOS {terms.qos} needs a reservation"

    def _has_flag(self, terms: Terms, flag: str) -> bool:
        return flag in names(self.qoses.get(terms.qos, {}).get("Flags"))


def _allowed(partition: Record, key: str) -> list[str]:
    return [] if partition.get(key) == "ALL" else names(partition.get(key))


def _barred(partition: Record, kind: str, own: Sequence[str]) -> str | None:
    """`own` is the job's account with those above it, or its QOS."""
    allowed = _allowed(partition, f"Allow{kind}")
    noun = "QOS" if kind == "Qos" else "accounts"
    if own and allowed and not set(own) & set(map(str.lower, allowed)):
        return f"it is only for the {noun} {', '.join(allowed)}"
    if not allowed and set(own) & set(map(str.lower, names(partition.get(f"Deny{kind}")))):
        return f"it is closed to the {noun.removesuffix('s')} {own[0]}"
    return None


async def read_policy(
    run: Run, cluster: Sequence[str] = (), timeout: float = COMMAND_TIMEOUT
) -> Policy:
    """Raises `BackendError` only if not even the partitions can be listed within `timeout`."""
    scontrol = ["scontrol", *cluster, "--all", "--oneliner", "show"]
    listing = await run([*scontrol, "partition"], timeout)
    policy = Policy({each["PartitionName"]: each for each in records(listing, "PartitionName")})
    with contextlib.suppress(BackendError):  # PrivateData=nodes
        policy.nodes = records(await run([*scontrol, "node"], timeout), "NodeName")
    with contextlib.suppress(BackendError):
        policy.config = settings(await run(["scontrol", *cluster, "show", "config"], _PATIENCE))
        policy.user = settings(await run(["sh", "-c", _WHO], _PATIENCE))
    if "slurmdbd" not in policy.config.get("AccountingStorageType", ""):
        return policy
    try:
        await _read_database(policy, run)
    except BackendError as error:
        policy.gap = str(error)
    if not policy.accounts:
        with contextlib.suppress(BackendError):
            users = f"users={policy.user.get('user', '')}"
            text = await run([*scontrol, "assoc_mgr", users], _PATIENCE)
            if policy.gap:
                _read_controller(policy, text)
            _read_lineages(policy, text)
    return policy


async def _read_database(policy: Policy, run: Run) -> None:
    async def show(first: str, *words: str) -> list[Record]:
        return table(await run(["sacctmgr", "--parsable2", "show", *words], _PATIENCE), first)

    cluster, user = policy.config.get("ClusterName", "").lower(), policy.user.get("user")
    qoses = await show("Name", "qos")
    if not (qoses and user):
        raise BackendError("sacctmgr shows nothing")
    own = await show("Cluster", "user", user, "withassoc", f"cluster={cluster}", _OF_THE_USER)
    if not own:
        raise BackendError("sacctmgr shows no account of yours")
    # Without a user, these are the accounts' own rows. PrivateData hides them.
    fields = f"format=Account,User,ParentName,{_GROUP_LIMITS}"
    accounts = await show("Account", "assoc", f"cluster={cluster}", "user=", fields)
    policy.qoses = {each["Name"]: each for each in qoses}
    policy.associations = [each for each in own if each["Cluster"] == cluster]
    policy.accounts = {each["Account"]: each for each in accounts if not each["User"]}


def _read_controller(policy: Policy, text: str) -> None:
    """The controller's copy of the limits, which lacks flags and who may use which QOS."""
    text = re.sub(r"\([^)]*\)", "", text)  # ids and usage
    for line in text.splitlines():
        for qos in records(line.partition("Account Limits")[0], "QOS"):
            # It shows the limits per user with each user's usage, once there has been any.
            per_user = dict(re.findall(r"\b(Max\w+PU)=(\S*)", line))
            policy.qoses[qos["QOS"]] = {**qos, **per_user}
    default = next((each.get("DefAccount", "") for each in records(text, "UserName")), "")
    for each in records(text, "ClusterName"):
        if not each.get("UserName"):
            policy.accounts[each["Account"]] = {**each, "ParentName": each.get("ParentAccount", "")}
        elif each["UserName"] == policy.user.get("user"):
            policy.associations.append({"Partition": "", **each, "Def Acct": default})


def _read_lineages(policy: Policy, text: str) -> None:
    """Under PrivateData, only paths such as `/uni/proj/0-ann/` name the accounts above."""
    for each in records(text, "ClusterName"):
        path = re.findall(r"[^/]+", each.get("Lineage", "").partition("/0-")[0])
        for parent, account in pairwise(["root", *path]):
            policy.accounts.setdefault(account, {"ParentName": parent})
