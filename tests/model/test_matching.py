import pytest

from autoalloc.queue import Queue
from pilot.model.matching import Offer, Request, mismatches
from pilot.model.units import PARTS

OFFER = Offer(8, 4, 16 << 30, (("disk", 5 * PARTS),), ("a100",), nodes=2, time=3600)


def test_a_request_for_all_of_an_offer_fits():
    request = Request(
        nodes=2,
        cpus=8,
        gpus=4 * PARTS,
        mem=16 << 30,
        resources=OFFER.resources,
        tags=("a100",),
        not_tags=("old",),
        time=3600,
    )
    assert mismatches(request, OFFER) == []


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"nodes": 3}, "needs 3 nodes, has at most 2"),
        ({"cpus": 9}, "needs 9 CPUs per node, has 8"),
        ({"gpus": 5 * PARTS}, "needs 5 GPUs per node, has 4"),
        ({"mem": 17 << 30}, "needs 17G of memory per node, has 16G"),
        ({"resources": (("disk", 6 * PARTS),)}, "needs disk=6, has 5"),
        ({"resources": (("licence", PARTS),)}, "needs licence=1, has none"),
        ({"tags": ("h100",)}, "lacks the tag h100"),
        ({"not_tags": ("a100",)}, "has the unwanted tag a100"),
        ({"time": 3601}, "needs 1h1s of walltime, has 1h for tasks"),
        ({"min_time": 3590, "signal_lead": 60}, "needs 1h50s of walltime, has 1h for tasks"),
    ],
)
def test_each_shortfall_is_named(fields, reason):
    assert mismatches(Request(**fields), OFFER) == [reason]


def test_a_checkpointing_task_needs_only_its_least_time():
    assert mismatches(Request(time=86400, min_time=600, signal_lead=60), OFFER) == []


def test_an_unknown_size_holds_anything_but_gpus():
    request = Request(cpus=512, mem=1 << 50, time=1e7, gpus=PARTS // 4)
    assert mismatches(request, Offer(cpus=None)) == ["needs 0.25 GPUs per node, has none"]


@pytest.mark.parametrize(("walltime", "offered"), [(600, 540), (7200, 7080), (None, None)])
def test_a_queue_keeps_a_start_up_margin(walltime, offered):
    assert Queue("any", "local", walltime=walltime).task_time == offered
