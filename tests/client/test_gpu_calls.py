"""Function calls on GPUs: poisoned contexts, and frameworks' shares. `cuda.c` is the driver."""

import ctypes
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from pilot import CallFailed
from pilot.client import pickling
from pilot.client.environment import capture
from pilot.worker.calls import runner
from pilot.worker.calls.runner_gpus import tells_of_poison

ASSERT = "CUDA error: device-side assert triggered"
TORCH_ADVICE = (
    "\nCUDA kernel errors might be asynchronously reported at some other API call."
    "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
)
OWN_CONTEXT = 2


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    """The variables under which a call can load the driver."""
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("cuda.c")
    build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([*build, source], check=True)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


def cuda():
    return ctypes.CDLL("libcuda.so.1")


def ask(name, *arguments):
    return getattr(cuda(), name)(*arguments)


def launch(error=0, context=0, in_thread=False, then_raise=None):
    if in_thread:
        (thread := threading.Thread(target=cuda().launch, args=(context, error))).start()
        thread.join()
    else:
        cuda().launch(context, error)
    if then_raise:
        raise then_raise
    return os.getpid()


def fail(text, how="plainly"):
    error = RuntimeError(text)
    if how == "plainly":
        raise error
    if how == "in a group":
        raise ExceptionGroup("all", [*map(KeyError, range(20)), ExceptionGroup("some", [error])])  # noqa: F821
    try:
        raise error
    except RuntimeError:
        raise ValueError("x" * 3000) from (error if how == "as a cause" else None)


@pytest.mark.parametrize(
    "text",
    [
        f"AcceleratorError: {ASSERT}{TORCH_ADVICE}",
        "RuntimeError: CUDA error: misaligned address",
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(...)`",
        "RuntimeError: cuda runtime error (719) : unspecified launch failure at THCGeneral.cpp:50",
        "RuntimeError: HIP error: an illegal memory access was encountered",
        "XlaRuntimeError: INTERNAL: Failed to synchronize: CUDA_ERROR_ILLEGAL_ADDRESS",
        "XlaRuntimeError: INTERNAL: could not synchronize on ROCM device: HIP_ERROR_LaunchFailure",
        "InternalError: GpuLaunchKernel status: an illegal instruction was encountered",
        "CUDARuntimeError: cudaErrorInvalidPc",
        "CUDARuntimeError: hipErrorECCNotCorrectable",
        "CUDARuntimeError: hipErrorLaunchTimeOut",
        "CudaAPIError: [700] Call to cuMemcpyDtoH results in UNKNOWN_CUDA_ERROR",
        "LaunchError: cuCtxSynchronize failed: launch failed",
        "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
    ],
)
def test_each_framework_s_wording_of_a_sticky_error(text):
    assert tells_of_poison(["KeyError: 3", text])


@pytest.mark.parametrize(
    "text",
    [
        "OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB.",
        f"AcceleratorError: CUDA error: out of memory{TORCH_ADVICE}",
        f"AcceleratorError: CUDA error: invalid configuration argument{TORCH_ADVICE}",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
        "CudaAPIError: [701] Call to cuLaunchKernel results in CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
        "MemoryError: cuMemAlloc failed: out of memory",
        "AssertionError: the launch failed with an unknown error",
    ],
)
def test_errors_that_leave_a_context_sound(text):
    assert not tells_of_poison([text])


@pytest.mark.parametrize("how", ["plainly", "as a cause", "hidden", "in a group"])
def test_a_sticky_error_in_an_exception_replaces_the_process(client, how):
    if how == "in a group" and sys.version_info < (3, 11):
        pytest.skip("this Python has no groups of exceptions")
    with client.executor(gpus=2) as pool:
        first = pool.submit(os.getpid).result()
        ordinary = pool.submit(fail, "CUDA out of memory", how).exception()
        assert pool.submit(os.getpid).result() == first
        assert type(pool.submit(fail, ASSERT, how).exception()) is type(ordinary)
        assert pool.submit(os.getpid).result() != first


def test_calls_in_line_behind_a_poisoning_one_all_succeed(client, with_driver):
    def sound_launch():
        return launch(), ask("cuCtxSynchronize")

    with client.executor(gpus=2, env=with_driver) as pool:
        before = [pool.submit(sound_launch) for _ in range(20)]  # so that the rest are prefetched
        bad = pool.submit(launch, 710, then_raise=RuntimeError(ASSERT))
        after = [pool.submit(sound_launch) for _ in range(20)]
    assert (type(bad.exception()), str(bad.exception())) == (RuntimeError, ASSERT)
    (old,), (new,) = ({call.result() for call in calls} for calls in (before, after))
    assert old[0] != new[0]
    assert old[1] == new[1] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"error": 700}, "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ({"error": 710, "context": 1, "in_thread": True}, "device-side assert"),
        ({"error": 716, "context": OWN_CONTEXT}, "misaligned address"),
        ({"error": 799}, "CUDA error 799"),
    ],
)
def test_a_kernel_that_fails_unseen_fails_its_call(client, with_driver, options, words):
    with client.executor(gpus=2, env=with_driver) as pool:
        first = pool.submit(launch).result()
        with pytest.raises(CallFailed, match=f"a GPU kernel failed with .*{words}"):
            pool.submit(launch, **options).result()
        assert pool.submit(launch).result() != first


def test_an_exception_that_does_not_tell_of_the_kernel_stays(client, with_driver):
    with client.executor(gpus=2, env=with_driver) as pool:
        first = pool.submit(launch).result()
        assert type(pool.submit(launch, 700, then_raise=KeyError(1)).exception()) is KeyError
        assert pool.submit(launch).result() != first
    assert "a GPU kernel also failed, with CUDA_ERROR_ILLEGAL" in client.jobs()[-1].why(1)


def test_a_call_in_a_process_of_its_own_is_checked_too(client, with_driver):
    with client.executor(gpus=1, tmpdir=True, env=with_driver) as pool:
        assert "CUDA_ERROR_ASSERT" in str(pool.submit(launch, 710).exception())


def test_the_poisoned_process_is_gone_before_the_next_starts(client, with_driver):
    def poison_and_linger():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        threading.Thread(target=time.sleep, args=(60,)).start()
        launch(710)

    with client.executor(gpus=2, env=with_driver, grace="1s") as pool:
        first = pool.submit(launch).result()
        bad, is_left = pool.submit(poison_and_linger), pool.submit(os.path.exists, f"/proc/{first}")
    assert "CUDA_ERROR_ASSERT" in str(bad.exception())
    assert not is_left.result()


def test_asking_the_driver_changes_nothing(client, with_driver):
    with client.executor(gpus=2, env=with_driver) as pool:

        def call(*arguments, **keywords):
            return pool.submit(*arguments, **keywords).result()

        first = call(os.getpid)
        assert "libcuda" not in call(Path("/proc/self/maps").read_text)
        call(ask, "count_created")  # loaded, but not initialized
        assert call(ask, "cuCtxSynchronize") == 3
        call(ask, "cuInit", 0)
        assert call(ask, "count_created") == 0
        call(launch, context=1, in_thread=True)
        assert call(ask, "current_context") == -1
        assert call(launch, context=OWN_CONTEXT) == first
        assert call(ask, "current_context") == OWN_CONTEXT
        assert [call(ask, "count_users", context) for context in range(3)] == [0, 1, 1]
        assert call(ask, "count_created") == 2


def test_calls_without_gpus_never_ask_the_driver(client, with_driver):
    with client.executor(cpus=4, env=with_driver) as pool:
        first = pool.submit(launch).result()
        assert pool.submit(lambda: (os.getpid(), ask("count_questions"))).result() == (first, 0)


def answer_of_a_runner(more_greeting, *arguments):
    """The status, message and tail with which a runner answers a call of `fail`."""
    ours, theirs = socket.socketpair()
    command = ["sh", "-c", 'exec "$@" 3<&0', "sh", sys.executable, runner.__file__]
    with ours, theirs, subprocess.Popen(command, stdin=theirs):
        python = pickling.this_interpreter()
        call = pickle.dumps((pickle.dumps(fail), False, arguments, {}))
        greeting = json.dumps([python.version, python.path, 1 << 20, *more_greeting]).encode()
        ours.sendall(greeting + b"\n" + runner.CALL.pack(1, 0, 1, len(call)) + call)
        ours.shutdown(socket.SHUT_WR)
        theirs.close()
        with ours.makefile("rb") as answer:
            status, _, _, *sizes = runner.ANSWER.unpack(answer.read(runner.ANSWER.size))
            return status, *[answer.read(size) for size in sizes][:2]


def test_a_worker_of_an_earlier_release_gets_no_status_that_it_does_not_know():
    assert answer_of_a_runner([], ASSERT)[0] == runner.FAILED
    assert answer_of_a_runner([True], ASSERT)[0] == runner.POISONED


def test_a_long_traceback_s_tail_keeps_the_first_cause():
    _, message, tail = answer_of_a_runner([True], "CUDA out of memory. More", "as a cause")
    assert message.startswith(b"ValueError: xxx")
    assert tail.startswith(b"RuntimeError: CUDA out of memory. More\n")
    assert len(tail) == 2000


def import_with(folder, name, own):
    """The allocators' variables after the import, and those that a job submitted then gets."""
    sys.path.insert(0, folder)
    os.environ.update(own)
    importlib.import_module(name)
    passed_on = dict(item.partition("=")[::2] for item in capture(os.environ).decode().split("\0"))
    return [
        {name: value for name, value in each.items() if name.startswith(("PYTORCH_", "XLA_"))}
        for each in (os.environ, passed_on)
    ]


JAX = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.22"}
LIMIT, OLD_NAME = "per_process_memory_fraction:0.22", "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("version", "for_cuda", "own", "added"),
    [
        ("2.10.0+cu128", "12.8", {}, {"PYTORCH_ALLOC_CONF": LIMIT}),
        ("3.0.0a0+git1", "14.0", {OLD_NAME: "a:1"}, {OLD_NAME: f"a:1,{LIMIT}"}),
        ("2.11.0", "13.0", {OLD_NAME: "per_process_memory_fraction:0.1"}, {}),
        ("2.9.1+cu128", "12.8", {}, {}),
        ("2.10.0a0+b558c98", "13.0", {}, {}),
        ("2.13.0+cpu", None, {}, {}),
    ],
)
def test_only_a_pytorch_that_takes_the_key_gets_it(client, tmp_path, version, for_cuda, own, added):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    text = f"__version__ = {version!r}\ncuda: str = {for_cuda!r}\nhip: str = None\n"
    (tmp_path / "torch/version.py").write_text(text)
    with client.executor(gpus=0.25) as pool:
        seen, passed_on = pool.submit(import_with, str(tmp_path), "torch", own).result()
    assert (seen, passed_on) == (JAX | own | added, own)


@pytest.mark.parametrize("module", ["jax", "jax_plugins.xla_cuda12"])
def test_a_call_that_gives_jax_a_fraction_by_its_other_name_gets_only_that(
    client, tmp_path, module
):
    (tmp_path / module.replace(".", "/")).mkdir(parents=True)
    (tmp_path / module.replace(".", "/") / "__init__.py").touch()
    own = {"XLA_CLIENT_MEM_FRACTION": "0.1"}
    with client.executor(gpus=0.25) as pool:
        assert pool.submit(import_with, str(tmp_path), module, own).result() == [own, own]
