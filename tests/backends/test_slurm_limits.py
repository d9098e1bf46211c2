"""What pq makes of a site's limits, from made-up answers of Slurm's commands."""

import asyncio
from dataclasses import replace

import pytest

from autoalloc.backends.base import BackendError, Order
from autoalloc.backends.host import Completed, Place, Unanswered
from autoalloc.backends.slurm import survey
from autoalloc.backends.slurm.backend import SlurmBackend
from autoalloc.queue import Queue
from pilot.queuefile.parse import parse_config
from pilot.queuefile.starter import cluster_file

CONFIG = """ClusterName = lab
AccountingStorageType = accounting_storage/slurmdbd
AccountingStorageEnforce = associations,limits,qos
PreemptType = preempt/qos
"""
NODE = "Sockets=1 CoresPerSocket=8 CPUTot=16 RealMemory=16384 Gres=gpu:4 Partitions=p"
CONTROLLER = """UserName=ann(7) DefAccount=proj
ClusterName=lab Account=proj UserName=ann(7) Partition= GrpJobs=N(0) MaxWallPJ=600 MaxTRESPJ=
QOS=part(2) GrpTRES=cpu=N(0),node=2(1) MaxWallPJ=120 Account Limits=No Accounts
"""


def table(*rows):
    """sacctmgr's form of rows such as `Name=a MaxTRES=cpu=1`."""
    found = [dict(word.split("=", 1) for word in row.split()) for row in rows]
    keys = list(dict.fromkeys(key for row in found for key in row))
    lines = [keys, *([row.get(key, "") for key in keys] for row in found)]
    return "A banner\n" + "\n".join(map("|".join, lines)).replace("_", " ")


class Cluster:
    """A `Host`, with one partition of four nodes whose QOS is `part`."""

    def __init__(self, partition="", part="", normal="", own="", parent="", high="", **answers):
        self.commands = []
        self.answers = {
            "partition": f"PartitionName=p Default=YES QoS=part {partition} MaxTime=1-00:00:00",
            "node": "\n".join(f"NodeName=n{n} {NODE}" for n in range(4)),
            "config": CONFIG,
            "sh": "user=ann\ngroups=ann lab users\nhost=login2.example.org",
            "qos": table(f"Name=part {part}", f"Name=normal {normal}", f"Name=high {high}"),
            "withassoc": table(
                f"Cluster=lab Def_Acct=proj Account=proj Partition= QOS=high,normal {own}"
            ),
            "assoc": table("Account=proj User= ParentName=uni", f"Account=uni {parent}"),
            "assoc_mgr": CONTROLLER,
            "sbatch": "",
        } | answers

    def ask(self, *argv, timeout):
        self.commands.append(argv[0])
        answer = next(self.answers[word] for word in argv if word in self.answers)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def run(self, argv, timeout=60, **_):
        answer = self.ask(*argv, timeout=timeout)
        return answer if isinstance(answer, Completed) else Completed(0, answer, "")

    def place(self, order):
        return Place("/a", "/b", ("pq",))

    def first_file(self):
        return cluster_file("slurm", survey.partitions(self.ask))

    def check(self, queue, nodes):
        return asyncio.run(SlurmBackend(self).check(Order(queue, 1, "pq-1", nodes)))


WHOLE = {"walltime": 86400, "nodes": (1, 2, 4), "cpus": 8, "gpus": 4, "mem": 16 << 30, "qos": None}


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ({}, {}),
        ({"part": "MaxWall=02:00:00", "normal": "MaxWall=01:00:00"}, {"walltime": 7200}),
        (
            {"part": "MaxWall=02:00:00", "normal": "MaxWall=03:00:00 Flags=OverPartQOS"},
            {"walltime": 10800},
        ),
        ({"normal": "MaxWall=2-00:00:00"}, {}),
        ({"normal": "MaxWall=2-00:00:00 Flags=PartitionTimeLimit"}, {"walltime": 172800}),
        ({"normal": "MaxWall=03:00:00", "own": "MaxWall=01:00:00"}, {"walltime": 10800}),
        (
            {"own": "MaxWall=01:00:00 Def_QOS=high", "normal": "MaxWall=03:00:00"},
            {"walltime": 3600},
        ),
        ({"own": "MaxWall=01:00:00", "config": CONFIG.replace("limits,", "")}, {}),
        ({"normal": "MaxTRESPU=cpu=32"}, {"nodes": (1, 2)}),  # both threads of a core count
        ({"parent": "GrpTRES=node=3", "own": "GrpTRES=node=9"}, {"nodes": (1, 2)}),
        (
            {"part": "MaxTRES=gres/gpu=1,cpu=8,mem=4G"},
            {"nodes": (1,), "cpus": 4, "gpus": 1, "mem": 4 << 30},
        ),
        ({"part": "MaxTRESPerNode=gres/gpu=2"}, {"gpus": 2}),
        ({"part": "MinTRES=gres/gpu=8"}, {"nodes": (2, 4)}),
        ({"part": "MaxTRESMins=cpu=960"}, {"nodes": (1,), "walltime": 3600}),
        ({"partition": "MaxNodes=1"}, {"nodes": (1,)}),
        ({"partition": "MaxNodes=1", "normal": "Flags=PartitionMaxNodes"}, {}),
        ({"partition": "DenyQos=normal"}, {"qos": "high"}),
        ({"normal": "MaxSubmitPU=0"}, {"qos": "high"}),
        ({"partition": "AllowAccounts=uni AllowGroups=x,users"}, {}),
    ],
)
def test_the_first_file_has_the_most_that_passes_the_check(site, expected):
    cluster = Cluster(**site)
    queue = parse_config(cluster.first_file(), "first").queues["p"]
    assert {key: getattr(queue, key) for key in WHOLE} == WHOLE | expected
    assert [cluster.check(queue, size) for size in queue.nodes] == [None] * len(queue.nodes)
    assert "walltime is over" in cluster.check(
        replace(queue, walltime=queue.walltime + 1), queue.nodes[0]
    )
    for size in {1, 2, 4} - set(queue.nodes):
        assert cluster.check(queue, size)


@pytest.mark.parametrize(
    ("site", "why"),
    [
        ({"partition": "AllowGroups=staff"}, "only for the groups staff"),
        ({"partition": "DenyAccounts=uni"}, "closed to the account proj"),
        ({"partition": "MaxNodes=0"}, "MaxNodes is 0"),
        ({"partition": "MinNodes=5 TotalNodes=4"}, "fewer nodes than its MinNodes"),
        ({"partition": "AllowQos=vip"}, "only for the QOS vip"),
        ({"partition": "AllowQos=high", "high": "Preempt=normal"}, "only for the QOS high"),
        ({"own": "Partition=other"}, "not yours"),
        ({"parent": "GrpJobs=0"}, "allows no job"),
        ({"partition": "OverSubscribe=EXCLUSIVE", "part": "MaxTRES=cpu=4"}, "cpu=16 is over"),
    ],
)
def test_what_the_user_cannot_or_should_not_use_is_a_comment(site, why):
    text = Cluster(**site).first_file()
    assert why in text
    assert not parse_config(text, "first").queues


@pytest.mark.parametrize("answer", [BackendError("Access denied"), Unanswered("no answer"), ""])
def test_without_sacctmgr_the_controller_tells_the_limits(answer):
    cluster = Cluster(sacctmgr=answer)
    text = cluster.first_file()
    queue = parse_config(text, "first").queues["p"]
    assert (queue.walltime, queue.nodes) == (7200, (1, 2))
    assert "may be missing" in text
    assert cluster.commands.count("sacctmgr") == 1


def test_a_site_that_hides_all_but_its_partitions():
    hidden = dict.fromkeys(("sacctmgr", "assoc_mgr", "node"), BackendError("Access denied"))
    queue = parse_config(Cluster(**hidden).first_file(), "first").queues["p"]
    assert (queue.walltime, queue.exclusive) == (86400, True)


def test_a_partition_for_other_login_nodes_is_left_out_unless_all_are():
    def written(*lists):
        cluster = Cluster()
        lines = (f"PartitionName=p{n} AllocNodes={each}" for n, each in enumerate(lists))
        cluster.answers["partition"] = "\n".join(lines)
        return list(parse_config(cluster.first_file(), "first").queues)

    assert written("ALL", "login[1-2]", "gpulogin", "login2.example.org") == ["p0", "p1", "p3"]
    assert written("login2-ib", "login2-ib") == ["p0", "p1"]


@pytest.mark.parametrize("refuses", [False, True])
def test_the_accounts_above_are_known_under_private_data(refuses):
    hidden = {"assoc": "", **({"sacctmgr": BackendError("Access denied")} if refuses else {})}
    hidden["assoc_mgr"] = CONTROLLER.replace("Partition= ", "Partition= Lineage=/uni/proj/0-ann/ ")
    allowed = Cluster("AllowAccounts=uni", **hidden)
    assert allowed.check(parse_config(allowed.first_file(), "first").queues["p"], 1) is None
    assert "closed to the account proj" in Cluster("DenyAccounts=uni", **hidden).first_file()


def test_an_old_slurm_s_access_lists_leave_out_the_accounts_below():
    old = CONFIG + "SLURM_VERSION = 22.05.8"
    assert "only for the accounts uni" in Cluster("AllowAccounts=uni", config=old).first_file()
    assert "Left out" not in Cluster("DenyAccounts=uni", config=old).first_file()


def test_a_vague_refusal_gets_its_cause_and_does_not_count_while_nodes_are_down():
    words = "allocation failure: Requested node configuration is not available"

    def check(nodes, partition="", state="IDLE+POWERED_DOWN", **keys):
        cluster = Cluster(partition, sbatch=Completed(1, "", words))
        cluster.answers["node"] += f" State={state}"
        return cluster.check(Queue("q", "slurm", walltime=60, **keys), nodes)

    assert check(4) == words
    assert check(2, "MaxNodes=1") == f"{words}\npq found that the partition p has MaxNodes 1."
    with pytest.raises(BackendError, match="while 1 of its nodes"):
        check(4, state="IDLE+DRAIN")
    assert "has that much on 4 of its nodes" in check(5, state="DOWN")
    for keys in ({"gpus": 5}, {"gpus": 1, "gpu_type": "x"}, {"cpus": 9}, {"mem": 17 << 30}):
        assert "has that much on 0 of its nodes" in check(1, state="DOWN", **keys)
    blind = Cluster(sbatch=Completed(1, "", words))
    blind.answers["partition"] = Unanswered("no answer")
    assert blind.check(Queue("q", "slurm", walltime=60), 1) == words


def held_up_by(reason, *, waiting="", other="idle|0/8/0/8", runs_in="p|normal", site=None, **keys):
    """For a job that wants both nodes of partition p, while pq-1 holds n0."""
    cluster = Cluster(
        **(site or {}),
        **{
            "--me": f"pq-1|1|RUNNING|1|2|n0|{runs_in}|8|5|proj|None\n"
            f"pq-2|2|PENDING|N/A|N/A||p|normal|16|5|proj|{reason}",
            "--states=PENDING": waiting,
            "sinfo": f"n0|p|allocated|8/0/0/8|1|(null)|a\nn0|q|allocated|8/0/0/8|1|(null)|a\n"
            f"n1|p|{other}|1|(null)|a,b",
        },
    )
    queue = Queue("q", "slurm", walltime=60, cpus=8, **keys)
    orders = [Order(queue, n, f"pq-{n}", n) for n in (1, 2)]
    return asyncio.run(SlurmBackend(cluster).list(orders))[1].held_up_by, cluster.commands


def test_an_allocation_is_in_the_way_only_if_its_end_would_start_the_job():
    assert held_up_by("Resources") == (("pq-1",), ["squeue", "sinfo", "squeue"])
    assert held_up_by("Priority") == ((), ["squeue"])
    overlap = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority"
    assert held_up_by(overlap, runs_in="q|normal")[0]
    assert held_up_by("Resources", waiting="9|q|4|Resources\n8|q|9|Dependency\n7|z|9|Resources")[0]
    assert not held_up_by(overlap, waiting="9|q|4|Resources")[0]
    assert not held_up_by("Resources", waiting="9|q|6|Resources")[0]
    assert not held_up_by("ReqNodeNotAvail, Reserved for maintenance")[0]
    assert not held_up_by("Resources", other="mixed|1/7/0/8")[0]
    assert not held_up_by("Resources", other="drained|0/0/8/8")[0]
    assert not held_up_by("Resources", constraint="b")[0]
    assert not held_up_by("Resources", extra_args=("-x", "n[0,5]"))[0]


def test_an_allocation_is_in_the_way_only_under_the_cap_that_it_counts_against():
    reason, cap = "QOSMaxNodePerUserLimit", "MaxTRESPU=node=2"
    assert held_up_by(reason, site={"normal": cap}, runs_in="q|normal")[0]
    assert held_up_by(reason, site={"part": cap}, runs_in="p|high")[0]
    assert not held_up_by(reason, site={"normal": cap}, runs_in="p|high")[0]
    assert not held_up_by(reason, site={"part": cap}, runs_in="q|normal")[0]
    assert held_up_by("AssocGrpNodeLimit", site={"parent": "GrpTRES=node=2"}, runs_in="q|high")[0]
    assert held_up_by("AssocMaxJobsLimit", runs_in="q|high")[0]
