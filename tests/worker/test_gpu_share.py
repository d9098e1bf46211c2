"""What frameworks are told of a task's fraction of a GPU."""

import threading

import pytest

from pilot.hardware.nvml import Card, NoDriver
from pilot.worker.environment.card_sizes import CardSizes
from pilot.worker.environment.gpu_share import memory_fraction

JAX, JAX_NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
CUPY, JULIA = "CUPY_GPU_MEMORY_LIMIT", "JULIA_CUDA_HARD_MEMORY_LIMIT"
TENSORFLOW = "TF_FORCE_GPU_ALLOW_GROWTH"
PREFIXES = ("XLA_", "CUPY_", "JULIA_CUDA_", "TF_FORCE_", "PYTORCH_", "PQ_GPU_S", "PQ_GPU_M")


def told(printed):
    pairs = (line.partition("=") for line in printed.splitlines())
    return {name: value for name, _, value in pairs if name.startswith(PREFIXES)}


def defaults(share="0.25", percent=22):
    fraction = str(percent / 100)
    return {
        **{"PQ_GPU_SHARE": share, "PQ_GPU_MEMORY_FRACTION": fraction, JAX: fraction},
        **{CUPY: f"{percent}%", JULIA: f"{percent}%", TENSORFLOW: "true"},
    }


def without(name, variables):
    return {other: value for other, value in variables.items() if other != name}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus 0.25", defaults()),
        ("--gpus 0.5 --ranks-per-node 2", defaults("0.5")),
        ("--gpus 1", {}),
        ("--nodes 1", {}),
    ],
)
def test_only_a_fraction_of_a_gpu_brings_limits(shared, options, expected):
    assert told(shared("run", *options.split(), "env").stdout) == expected


@pytest.mark.parametrize("gigabytes", [16, 24, 40, 80, 141])
@pytest.mark.parametrize(("share", "ranks"), [(0.1, 1), (0.25, 1), (0.5, 4), (0.9999, 1)])
def test_limits_and_contexts_together_fit_the_share(gigabytes, share, ranks):
    card, context = gigabytes << 30, 800 << 20
    limit = memory_fraction(share, ranks, card) * card
    assert share * card / 2 <= ranks * limit <= share * card - ranks * context


class Driver:
    def __init__(self, open=lambda: None):
        self.open, self.asked = open, []

    def read(self, gpu):
        self.asked.append(gpu)
        return Card(total=16 << 30 if gpu == "0" else None)


def test_a_card_s_size_is_asked_for_once():
    sizes = CardSizes(driver := Driver(), patience=60)
    assert [sizes.of(gpu) for gpu in "0101"] == [16 << 30, None] * 2
    assert driver.asked == ["0", "1"]


def test_a_driver_that_hangs_or_fails_tells_no_size():
    def fail():
        raise NoDriver("it is not loaded")

    gate = threading.Event()
    assert CardSizes(Driver(gate.wait), patience=0.01).of("0") is None
    gate.set()
    assert CardSizes(Driver(fail), patience=60).of("0") is None


def test_the_least_share_still_has_a_limit_above_zero():
    assert 0 < memory_fraction(0.0001, 8, None) < 0.0001 / 8


@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        ({JAX: "0.1", CUPY: "1024", TENSORFLOW: "false"}, None),
        ({JAX_NEW: "0.1"}, JAX),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, JAX),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, None),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, JAX),
        ({"JULIA_CUDA_SOFT_MEMORY_LIMIT": "50%"}, JULIA),
    ],
)
def test_the_user_s_own_settings_stand(shared, own, left_out):
    found = told(shared("run", "--gpus", 0.25, "env", env=own).stdout)
    assert found == without(left_out, defaults()) | own


def test_so_do_those_of_the_option_and_of_a_queue_s_setup(pq):
    pq.start(f"queues: {{q: {{backend: local, gpus: 1, setup: 'export {JAX_NEW}=0.1'}}}}")
    found = told(pq("run", "--gpus", 0.25, "--env", f"{CUPY}=5%", "env").stdout)
    assert found == without(JAX, defaults()) | {JAX_NEW: "0.1", CUPY: "5%"}


def test_a_command_or_script_that_sets_jax_s_other_name_gets_only_that(shared):
    own = without(JAX, defaults()) | {JAX_NEW: "0.1"}
    assert told(shared("run", "--gpus", 0.25, "env").stdout) == defaults()
    assert told(shared("run", "--gpus", 0.25, "env", f"{JAX_NEW}=0.1", "env").stdout) == own
    for start, expected in ("", own), ("  # ", defaults()):
        script = f"#!/bin/sh\n#SBATCH -c 2\n#PQ --gpus 0.25\n{start}export {JAX_NEW}=0.1\nenv\n"
        (shared.cwd / "job.sh").write_text(script)
        shared("wait", job := shared.submit("job.sh"))
        assert told(shared("logs", job).stdout) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pq run --gpus 0.5 env", defaults("0.5", 47)),
        ("pq run --gpus 1 env", {}),
        (f"{JAX}=0.9 pq run --gpus 1 env", {JAX: "0.9"}),
    ],
)
def test_a_job_that_a_task_submits_gets_only_the_user_s_values(shared, line, expected):
    own = {TENSORFLOW: "true"}
    done = shared("run", "--gpus", 0.25, "sh", "-c", line, env=own)
    assert told(done.stdout) == expected | own


def test_a_retry_with_other_gpus_is_told_those(shared):
    job = shared.submit("--gpus", 0.25, "sh", "-c", "env; false")
    for attempt, (gpus, expected) in enumerate([(0.5, defaults("0.5", 47)), (1, {})], 2):
        shared.until_state(job, "failed")
        shared("retry", job, "--gpus", gpus)
        shared.until_state(job, "failed")
        assert told(shared("logs", job, "--attempt", attempt).stdout) == expected
