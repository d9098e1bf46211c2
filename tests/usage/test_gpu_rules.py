"""How a GPU's figures are divided among runs, and who is to blame when its memory runs out."""

import pytest

from pilot.hardware.nvml import Card
from pilot.protocol import messages as m
from pilot.worker.usage.gpu_blame import GpuBlame, Holder, says_out_of_memory
from pilot.worker.usage.gpu_owners import divide
from pilot.worker.usage.meter import Meter

G = 1 << 30
OWNERS = {1: "a", 2: "b", 3: "b"}


def card(busy, computing, activity=None, used=G // 2, drawing=None):
    return Card(80 * G, used, busy, computing, drawing, activity)


@pytest.mark.parametrize(
    ("seen", "a", "b"),
    [
        (card(0.0, {}), (0, 0), (0, 0)),
        (card(0.9, {1: 5, 2: 6, 3: 7}, {1: 10, 2: 10, 3: 10}), (0.3, 5), (0.6, 13)),
        (card(0.9, {1: 5}), (0.9, 5), (0, 0)),
        (card(0.9, {1: 5, 2: 6}), (None, 5), (None, 6)),
        (card(0.0, {1: None, 2: 6}), (0, None), (0, 6)),
        (card(0.8, {1: 5, 99: 9}, {1: 20, 99: 60}), (0.2, 5), (None, None)),
        (card(0.8, {}), (None, None), (None, None)),
        (card(0.0, {}, used=40 * G), (0, None), (0, None)),
        (card(None, {1: 5}), (None, 5), (0, 0)),
        (card(0.5, {}, {1: 50}, drawing={1: 5, 99: 9}), (0.5, 5), (0, 0)),
        (card(0.5, None), (None, None), (None, None)),
        (Card(), (None, None), (None, None)),
    ],
    ids=[
        *("idle", "by activity", "alone", "no activity", "no size", "a stranger", "hidden work"),
        *("hidden memory", "MIG", "rendering beside a desktop", "no list", "nothing"),
    ],
)
def test_a_gpu_is_divided_and_what_cannot_be_known_is_not_zero(seen, a, b):
    parts = divide(seen, "ab", OWNERS.get)
    assert (parts["a"], parts["b"]) == (pytest.approx(a), pytest.approx(b))


def run(number):
    return m.Run(number, 0, 0, number, 0, 1, "", (), None, None, None, 1, ("0",))


@pytest.mark.parametrize(
    ("sizes", "since", "blamed"),
    [
        ({1: 72}, 0, 1),
        ({1: 72}, 11, None),
        ({1: 21}, 0, None),
        ({1: 19, 2: 19, 3: 24}, 0, 3),
        ({1: 22, 2: 30, 3: 10, 9: 15}, 0, 2),
        ({1: 20, 2: 20, 3: 20}, 0, None),
        ({1: 61, 9: 21}, 0, None),
    ],
    ids=[
        *("greedy", "before it started", "it could have had its share", "a little too much"),
        *("the furthest over", "all within", "over its own"),
    ],
)
def test_a_neighbour_is_blamed_only_if_it_left_less_than_the_share(sizes, since, blamed):
    blame = GpuBlame()
    blame.note("0", 80, 0, [Holder(run(n), size, 20) for n, size in sizes.items()], now=10)
    found = blame.culprit(run(9), 0.25, since)
    assert (found and found[0].run.id) == blamed


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate", True),
        ("cupy.cuda.memory.OutOfMemoryError: allocating 8 bytes", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("ResourceExhaustedError: OOM when allocating tensor", True),
        ("CUDA_ERROR_OUT_OF_MEMORY", True),
        ("KeyError: 'room'", False),
    ],
)
def test_the_frameworks_words_for_a_lack_of_memory_are_known(text, says):
    assert says_out_of_memory(m.Ended(1, stdout_tail=text)) == says


@pytest.mark.parametrize(
    ("samples", "gpu_time"),
    [([0.5] * 20, 10), ([None] + [0.0] * 19, 0), ([0.0] * 15 + [None] * 5, None), ([None], None)],
)
def test_a_total_is_unknown_if_much_of_it_is(samples, gpu_time):
    meter = Meter(1, 0.0)
    for second, busy in enumerate(samples, 1):
        meter.add_gpus(busy, None if busy is None else 0, None, second)
    measured = meter.measured(len(samples))
    assert (measured.gpu_time, measured.peak_gpu_mem) == (gpu_time, gpu_time and 0)
