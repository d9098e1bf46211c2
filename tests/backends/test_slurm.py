"""Reading Slurm's answers, and writing its options, for cases that the lab cannot produce."""

import asyncio
from pathlib import Path

import pytest

from autoalloc.backends.base import Accepted, BackendError, Home, Order, Rejected, Unknown
from autoalloc.backends.host import Completed, Place, Unanswered
from autoalloc.backends.local_host import LocalHost
from autoalloc.backends.slurm.answers import read_submission
from autoalloc.backends.slurm.listing import read_listed, read_row
from autoalloc.backends.slurm.sbatch import sbatch_command
from autoalloc.backends.slurm.survey import traits
from autoalloc.queue import Queue

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = (
    f"{FAILED}Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
)


@pytest.mark.parametrize(
    "stdout", ["17\n", "17;cluster\n", "Balance: 500\nSubmitted batch job 17\n"]
)
def test_the_id_is_found_among_a_site_s_words(stdout):
    assert read_submission(Completed(0, stdout, "a warning")) == Accepted("17")


@pytest.mark.parametrize(
    ("stderr", "permanent"),
    [
        (f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}", False),
        (f"sbatch: error: AssocMaxSubmitJobLimit\n{POLICY}", False),
        (f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", True),
        (f"{FAILED}Unable to contact slurm controller (connect failure)", False),
        (f"{FAILED}Invalid account or account/partition combination specified", True),
    ],
)
def test_a_limit_or_an_outage_passes_and_a_bad_request_does_not(stderr, permanent):
    assert read_submission(Completed(1, "", stderr)) == Rejected(
        stderr, permanent, "Submit" in stderr
    )


@pytest.mark.parametrize(
    "done",
    [
        Completed(1, "", f"{FAILED}Socket timed out on send/recv operation"),
        Completed(-9, "", ""),
        Completed(0, "", ""),
    ],
)
def test_what_may_have_been_queued_is_unknown(done):
    assert isinstance(read_submission(done), Unknown)


def listed(line):
    """From a line without the fields that only explain a wait."""
    return read_listed(read_row("|cpu|normal|1|1|proj|".join(line.rsplit("|", 1))), 1000)


def test_listings():
    assert listed("pq-1|5|PENDING|2000|N/A||Priority").started == 2000
    assert listed("pq-1|5|PENDING|9999999999|N/A||Resources").started is None
    assert listed("pq-1|5|COMPLETING|900|990|cn1|None").state == "running"
    assert listed("pq-1|5|PREEMPTED|900|990|cn1|None").interrupted
    assert not listed("pq-1|5|TIMEOUT|900|990|cn1|TimeLimit").interrupted
    assert listed("pq-1|5|CANCELLED|900|900|cn[1-2]|None").started == 900
    assert listed("pq-1|5|CANCELLED|900|900||None").started is None
    with pytest.raises(BackendError):
        listed("pq-1|5|PEND")


def test_extra_args_win_and_keep_what_pq_must_add():
    extra = ("--mem-per-cpu", "1G", "--gres=nvme:1", "-x", "cn9")
    queue = Queue("q", "slurm", walltime=61, cpus=2, gpus=2, gpu_type="v", mem=1, extra_args=extra)
    command = sbatch_command(Order(queue, 1, "pq-1", 1, ("cn1.site",)), Place("/a", "/b", ("pq",)))
    assert "--time=2" in command
    assert not any(word.startswith("--mem=") for word in command)
    assert command[-2:] == ["--gres=nvme:1,gpu:v:2", "--exclude=cn9,cn1"]


def test_a_hanging_command_is_given_up_with_its_last_words():
    host = LocalHost(Home(Path("/"), ("pq",), ("127.0.0.1", 1), lambda *_: ""))
    with pytest.raises(Unanswered, match="within 3s: retrying"):
        asyncio.run(host.run(["sh", "-c", "echo retrying >&2; sleep 600; true"], timeout=3))


@pytest.mark.parametrize(
    ("fields", "select", "whole_nodes"),
    [
        ("ExclusiveUser=NO ExclusiveTopo=NO OverSubscribe=EXCLUSIVE", "cons_tres", True),
        ("ExclusiveUser=NO ExclusiveTopo=YES OverSubscribe=NO", "cons_tres", True),
        ("ExclusiveUser=YES ExclusiveTopo=NO OverSubscribe=NO", "cons_tres", False),
        ("Exclusive=NODE OverSubscribe=NO", "cons_tres", True),  # as of Slurm 26.05
        ("Exclusive=TOPO OverSubscribe=NO", "cons_tres", True),
        ("Exclusive=USER OverSubscribe=NO", "cons_tres", False),
        ("Exclusive=NO OverSubscribe=NO", "linear", True),
    ],
)
def test_a_partition_of_whole_nodes_is_known_in_every_version(fields, select, whole_nodes):
    def ask(*argv):
        if argv[0] == "sinfo":
            return "big*|128|2|32\n"
        return (
            f"SelectType = select/{select}" if "config" in argv else f"PartitionName=big {fields}"
        )

    assert traits(ask) == dict.fromkeys(("big", ""), (whole_nodes, 64, 2))
