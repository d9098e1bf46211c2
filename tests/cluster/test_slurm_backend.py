"""The slurm backend against the real Slurm, without a server."""

import time
from dataclasses import replace

import pytest

from autoalloc.backends.base import Rejected
from autoalloc.backends.local_host import LocalHost
from autoalloc.backends.slurm.backend import SlurmBackend
from tests.backends.probe import Site, option
from tests.cluster.lab import ACCOUNTING, NARROW
from tests.support import until


@pytest.fixture
def site(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.home))  # where hostile text that ran would leave its trace

    class OnLogin(LocalHost):
        async def run(self, argv, *, env=None, **options):
            lab.hand_over(tmp_path)
            argv = [*lab.prefix("login"), *argv]
            return await super().run(argv, env=lab.for_user({}) | (env or {}), **options)

    return Site(tmp_path, lambda home: SlurmBackend(OnLogin(home)))


def slurm(site, size=1, **keys):
    return site.order("slurm", size, **{"walltime": 600, "cpus": 2} | keys)


@pytest.mark.core
@pytest.mark.eight_cpus
def test_each_node_gets_one_worker_with_what_was_asked_and_values_stay_text(site, lab):
    text = site.hostile
    order = slurm(
        site,
        2,
        partition="gpu",
        gpus=3,
        mem=1 << 30,
        account=text,
        tags=(text,),
        extra_args=(f"--comment={text}",),
        setup="export PROBE_STAYS=1; echo set up on $HOSTNAME",
        teardown="sleep 2; echo torn down",
    )
    batch_id = site.submit(order).batch_id
    probes = site.probes(2)
    assert sorted(probe["host"] for probe in probes) == ["gn1", "gn2"]
    (listed,) = site.list([order])
    assert (listed.batch_id, listed.state) == (batch_id, "running")
    for probe in probes:
        assert (option(probe, "--batch-id"), option(probe, "--tag")) == (batch_id, text)
        assert abs(int(option(probe, "--ends-at")) - listed.started - 600) <= 3
        granted = [probe["env"][f"SLURM_{name}"] for name in ("CPUS_ON_NODE", "MEM_PER_NODE")]
        assert (*granted, probe["env"]["CUDA_VISIBLE_DEVICES"]) == ("2", "1024", "0,1,2")
    assert lab("run", "squeue", "-h", "-o", "%k") == f"{text}\n"

    site.cancel(replace(order, token="pq-other"), batch_id)
    assert lab.squeue("%T") == [["RUNNING"]]
    site.cancel(order, batch_id)
    ended = site.ended(order)
    assert ended.interrupted
    assert ended.started <= ended.ended <= time.time()
    site.cancel(order, batch_id)
    log = site.logs(order)
    assert "set up on gn2" in log
    assert log.count("torn down") == 2
    assert not site.ran_hostile_text()


def test_exclusive_nodes_give_all_their_cpus_and_one_failure_spares_the_other_node(site):
    setup = "[[ $HOSTNAME == gn2 ]] || ls /no/such/module"
    order = slurm(site, 2, partition="gpu", cpus=None, gpus=4, setup=setup)
    site.submit(order)
    assert site.ended(order).reason == "FAILED (NonZeroExitCode)"
    (probe,) = site.probes(1)
    assert (probe["env"]["SLURM_CPUS_ON_NODE"], probe["env"]["SLURM_GPUS_ON_NODE"]) == ("2", "4")
    assert "setup failed on gn1" in site.logs(order)


@pytest.mark.core
@pytest.mark.lab(conf=NARROW)
def test_bad_requests_are_told_from_those_that_only_wait(site, lab):
    for keys, words in [
        ({"partition": site.hostile}, "Invalid partition name"),
        ({"constraint": "nope"}, "Invalid feature"),
        ({"gpus": 1}, "node configuration is not available"),
        ({"extra_args": ("--bogus",)}, "unrecognized option"),
    ]:
        outcome = site.submit(slurm(site, **keys))
        assert outcome == Rejected(outcome.message, permanent=True)
        assert words in outcome.message
    assert not site.ran_hostile_text()

    orders = [slurm(site, 2, partition=name) for name in ("short", "narrow", "stuck")]
    ids = [site.submit(order).batch_id for order in orders]
    expected = {
        ("PartitionTimeLimit", True),
        ("PartitionNodeLimit", True),
        ("PartitionDown", False),
    }
    until(lambda: {(each.reason, each.hopeless) for each in site.list(orders)} == expected)
    for order, batch_id in zip(orders, ids, strict=True):
        site.cancel(order, batch_id)
    assert {(each.state, each.started) for each in site.list(orders)} == {("ended", None)}


def test_hosts_that_were_set_aside_are_avoided_if_slurm_knows_them(site):
    site.submit(replace(slurm(site), excluded=("cn1", "cn2.site", "cn3")))
    assert site.probes(1)[0]["host"] == "cn4"
    site.submit(replace(slurm(site), excluded=("unknown-to-slurm",)))
    site.probes(2)


CAPS = """cat >>accounts.sh <<'END'
sacctmgr -i add qos one MaxTRESPerUser=node=1
sacctmgr -i add qos deny MaxTRESPerUser=node=1 MaxSubmitJobsPerUser=1 Flags=DenyOnLimit
sacctmgr -i add qos shut MaxSubmitJobsPerUser=0
sacctmgr -i modify user user set qos+=one,deny,shut
END"""


@pytest.mark.core
@pytest.mark.lab(hook=CAPS, conf="PartitionName=pair Nodes=gn[1-2]", **ACCOUNTING)
def test_a_full_cap_and_busy_nodes_name_the_allocations_in_the_way(site, lab):
    def submitted(size=1, **keys):
        order = slurm(site, size, setup="export PROBE_STAYS=1", **keys)
        assert site.submit(order).batch_id
        return order

    capped, elsewhere, on_gpus = (
        submitted(qos="one"),
        submitted(qos="deny"),
        submitted(partition="gpu"),
    )
    site.probes(3)
    one_more, too_wide, pair = (
        submitted(qos="one"),
        submitted(2, qos="one"),
        submitted(2, partition="pair"),
    )
    orders = [capped, elsewhere, on_gpus, one_more, too_wide, pair]

    def pending():
        listed = [each for each in site.list(orders) if each.state == "pending"]
        return {each.token: (each.hopeless, each.held_up_by) for each in listed}

    expected = {
        one_more.token: (False, (capped.token,)),
        too_wide.token: (True, ()),
        pair.token: (False, (on_gpus.token,)),
    }
    until(lambda: pending() == expected, what="each job's reason")

    answers = [
        site.submit(slurm(site, n, qos=q)) for n, q in ((1, "deny"), (2, "deny"), (1, "shut"))
    ]
    assert [(a.permanent, a.at_cap) for a in answers] == [
        (False, True),
        (True, False),
        (True, False),
    ]

    before = lab.squeue()
    assert site.check(slurm(site, qos="one")) is None
    assert site.check(slurm(site, qos="deny")) is None
    assert "MaxTRESPerUser node=1 of the QOS one" in site.check(slurm(site, 2, qos="one"))
    assert "QOSMaxNodePerUserLimit" in site.check(slurm(site, 2, qos="deny"))
    assert "MaxTime 00:02:00" in site.check(slurm(site, partition="short"))
    assert "Invalid account" in site.check(slurm(site, account="nobody"))
    assert lab.squeue() == before


@pytest.mark.core
@pytest.mark.lab(**ACCOUNTING)
def test_a_least_time_fits_in_before_maintenance_and_workers_get_what_was_granted(site, lab):
    window = ("starttime=now+30minutes", "duration=60", "flags=maint", "nodes=ALL", "users=root")
    lab("run", "scontrol", "create", "reservation", *window)
    whole = slurm(site, walltime=4 * 3600, setup="export PROBE_STAYS=1")
    site.submit(whole)
    site.submit(replace(whole, token="pq-short", min_walltime=61))
    own = replace(whole.queue, extra_args=("--time-min=3",))
    site.submit(replace(whole, token="pq-own", queue=own, min_walltime=3600))
    probes = site.probes(2)
    listing = lab.as_user("squeue", "-ho", "%j %T %S %e", env={"SLURM_TIME_FORMAT": "%s"})
    jobs = {name: rest for name, *rest in map(str.split, listing.splitlines())}
    assert jobs[whole.token][0] == "PENDING"
    for probe in probes:
        start, end = map(int, jobs[option(probe, "--allocation")][1:])
        assert 2 * 60 <= end - start <= 30 * 60  # how much of the gap it gets varies by version
        assert abs(int(option(probe, "--ends-at")) - end) <= 30
