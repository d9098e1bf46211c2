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
        ({"nodes": 3}, "has at most 2 nodes (3 needed)"),
        ({"cpus": 9}, "has 8 CPUs per node (9 needed)"),
        ({"gpus": 5 * PARTS}, "has 4 GPUs per node (5 needed)"),
        ({"mem": 17 << 30}, "has 16G of memory per node (17G needed)"),
        ({"resources": (("disk", 6 * PARTS),)}, "has disk=5 (6 needed)"),
        ({"resources": (("licence", PARTS),)}, "has no resource licence (1 needed)"),
        ({"tags": ("h100",)}, "lacks the tag h100"),
        ({"not_tags": ("a100",)}, "has the unwanted tag a100"),
        ({"time": 3601}, "has 1h of walltime for tasks (1h1s needed)"),
        ({"min_time": 3590, "signal_lead": 60}, "has 1h of walltime for tasks (1h50s needed)"),
    ],
)
def test_each_shortfall_is_named(fields, reason):
    assert mismatches(Request(**fields), OFFER) == [reason]


def test_a_checkpointing_task_needs_only_its_least_time():
    assert mismatches(Request(time=86400, min_time=600, signal_lead=60), OFFER) == []


def test_an_unknown_size_holds_anything_but_gpus():
    request = Request(cpus=512, mem=1 << 50, time=1e7, gpus=PARTS // 4)
    assert mismatches(request, Offer(cpus=None)) == ["has no GPUs (0.25 needed)"]


@pytest.mark.parametrize(("walltime", "offered"), [(600, 540), (7200, 7080), (None, None)])
def test_a_queue_keeps_a_start_up_margin(walltime, offered):
    assert Queue("any", "local", walltime=walltime).task_time == offered
