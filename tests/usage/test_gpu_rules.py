"""How a GPU's figures are divided among runs, and who is to blame when its memory runs out."""

import threading
from types import SimpleNamespace

import pytest

from pilot.hardware.nvml import Card
from pilot.protocol import messages as m
from pilot.worker.usage.gpu_blame import GpuBlame, Holder, Sharer, says_out_of_memory
from pilot.worker.usage.gpu_owners import divide
from pilot.worker.usage.gpu_reader import GpuReader
from pilot.worker.usage.meter import Meter
from tests.support import until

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
        ({1: 21, None: 50}, 0, None),
        ({1: 45, None: 30}, 0, 1),
    ],
    ids=[
        *("greedy", "before it started", "it could have had its share", "a little too much"),
        *("the furthest over", "all within", "over its own", "a stranger's doing"),
        "beside a stranger",
    ],
)
def test_a_neighbour_is_blamed_only_if_it_left_less_than_the_share(sizes, since, blamed):
    blame = GpuBlame()
    holders = [Holder(run(n), size * G, 20 * G, n) for n, size in sizes.items() if n]
    blame.note("0", 80 * G, sum(sizes.values()) * G, holders, now=10)
    found = blame.culprit(Sharer(run(9), 0.25, since), failed=12)
    assert (found and found.run.id) == blamed
    assert not blame.culprit(Sharer(run(9), 0.25, since), failed=100)  # the driver has hung since


def test_a_call_is_no_victim_of_the_next_call_in_its_own_process():
    blame = GpuBlame()
    blame.note("0", 80 * G, 0, [Holder(run(2), 72 * G, 20 * G, mark=7)], now=10)
    assert blame.culprit(Sharer(run(1), 0.25, 0, mark=8), failed=9)
    assert not blame.culprit(Sharer(run(1), 0.25, 0, mark=7), failed=9)


def test_an_answer_from_before_a_hang_is_dropped():
    answers = threading.Event()
    driver = SimpleNamespace(open=lambda: None, read=lambda _: answers.wait() and card(1.0, {}))
    reader, taken = GpuReader(driver), []
    reader.ask(["0"], 1.0)
    assert reader.take(20.0) == (20.0, {"0": Card()})
    answers.set()
    until(lambda: reader.ask(["0"], 21.0) or taken.append(reader.take(21.0)) or taken[-1])
    assert taken[-1].time == 21.0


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
