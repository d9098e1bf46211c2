"""The CPUs and GPUs that real tasks get."""

import os

import pytest

from tests.cli.helpers import gated
from tests.support import until

SHOW_GPUS = "echo ${CUDA_VISIBLE_DEVICES-unset}/${ROCR_VISIBLE_DEVICES-unset}/$HIP_VISIBLE_DEVICES"


def side_by_side(pq, script, *requests):
    """What each task prints while they all run."""
    seen = []
    for request in requests:
        job = pq.submit(*request, "sh", "-c", f"{script}; {gated('go')[2]}")
        seen.append(until(lambda job=job: pq("logs", job).stdout.strip()))
    return seen


def test_fractions_fill_one_gpu_before_the_next(pq):
    pq.start()
    pq.worker("--cpus", 8, env={"CUDA_VISIBLE_DEVICES": "GPU-aa,MIG-b0,MIG-b1"})
    requests = [("--gpus", amount) for amount in (0.5, 0.25, 2, 0.25, 0)]
    assert side_by_side(pq, SHOW_GPUS, *requests) == [
        f"{ids}/unset/" for ids in ("GPU-aa", "GPU-aa", "MIG-b0,MIG-b1", "GPU-aa", "")
    ]
    assert pq.task(pq.submit("--gpus", 0.25, "true"))["state"] == "waiting"


def test_only_amd_s_variable_is_set_on_amd(pq):
    pq.start()
    pq.worker("--cpus", 2, env={"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "1,2"})
    done = pq("run", "--gpus", 2, "sh", "-c", SHOW_GPUS, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert done.stdout == "unset/5,6/\n"


@pytest.mark.parametrize("pins", [True, False])
def test_tasks_are_pinned_apart_unless_the_worker_offers_more_than_it_has(pq, pins):
    usable = sorted(os.sched_getaffinity(0))
    pq.start()
    two = ("--hyperthreads", "--cpu-ids", f"{usable[0]},{usable[1]}")
    pq.worker(*(two if pins else ("--cpus", len(usable) + 1)))
    seen = side_by_side(pq, "python -c 'import os; print(*os.sched_getaffinity(0))'", (), ())
    expected = [[cpu] for cpu in usable[:2]] if pins else [usable] * 2
    assert [sorted(map(int, line.split())) for line in seen] == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--cpu-ids", "60000"), "CPU 60000 is not usable here"),
        (("--cpu-ids", "3-1"), "not a list of ids"),
        (("--gpus", 1, "--gpu-ids", 0), "Give only one"),
        (("--access", "missing.json"), "missing.json"),
    ],
)
def test_a_worker_that_cannot_start_says_why(shared, options, said):
    assert said in shared("worker", "start", *options, code=2).stderr
