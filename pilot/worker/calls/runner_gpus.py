"""What a runner does about GPUs: it tells PyTorch its share, and finds out a poisoned context.

After some errors, such as a kernel's failed assertion, all further GPU work of the process fails.
The runner loads this file from beside itself. It too imports nothing of pq's, and no framework.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from typing import Any

_DEFAULTS = "PQ_GPU_DEFAULTS"  # see `pilot.model.own_variables`
_JAX, _JAX_NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_TORCH_KEY = "per_process_memory_fraction"
_TORCH_WITH_KEY = (2, 10)
# PyTorch reads only the first of these that is set.
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

# CUDA's errors that outlast the call which reports them: each one's code, name and description.
_STICKY = {
    214: ("ECC_UNCORRECTABLE", "uncorrectable ECC error"),
    220: ("NVLINK_UNCORRECTABLE", "uncorrectable NVLink error"),
    226: ("CONTAINED", "invalid access of peer GPU memory"),
    700: ("ILLEGAL_ADDRESS", "an illegal memory access was encountered"),
    702: ("LAUNCH_TIMEOUT", "the launch timed out and was terminated"),
    710: ("ASSERT", "device-side assert triggered"),
    714: ("HARDWARE_STACK_ERROR", "hardware stack error"),
    715: ("ILLEGAL_INSTRUCTION", "an illegal instruction was encountered"),
    716: ("MISALIGNED_ADDRESS", "misaligned address"),
    717: ("INVALID_ADDRESS_SPACE", "operation not supported on global/shared address space"),
    718: ("INVALID_PC", "invalid program counter"),
    719: ("LAUNCH_FAILED", "unspecified launch failure"),
    721: ("TENSOR_MEMORY_LEAK", "tensor memory not completely freed"),
    810: ("MPS_CLIENT_TERMINATED", "the MPS client has been terminated"),
    911: ("EXTERNAL_DEVICE", "in external entity outside of CUDA"),
    999: ("UNKNOWN", "CUDA error: unknown error"),
}
# The driver, the runtime and HIP spell one name as CUDA_ERROR_INVALID_PC, cudaErrorInvalidPc and
# hipErrorInvalidPc. A few of their names differ.
_NAMES = [name for name, _ in _STICKY.values()] + ["LAUNCH_FAILURE", "ECC_NOT_CORRECTABLE"]
_WORDINGS = (
    *(description for _, description in _STICKY.values()),
    rf"(cuda|hip|rocm)_?error_?({'|'.join(_NAMES).replace('_', '_?')})\b",
    rf"\[({'|'.join(map(str, _STICKY))})\] Call to cu",  # Numba, also for a code it cannot name
    r"\bcu\w+ failed: (launch (failed|timeout)|ECC uncorrectable|unknown)",  # PyCUDA
    # A library such as cuBLAS says only this when an earlier kernel has failed.
    r"\b(cu|hip|roc)[a-z]+(_status)?_exec(ution)?_failed",
    r"HSA_STATUS_ERROR_(EXCEPTION|MEMORY_FAULT|MEMORY_APERTURE_VIOLATION|ILLEGAL_INSTRUCTION)",
    r"_ERROR_DEVICE_LOST",  # Intel
)
# Waiting for a context gives these if it is gone, or if a graph is being captured in it.
_NO_KERNEL_S_FAULT = frozenset((0, 3, 4, 201, 709, *range(900, 909)))


def tells_of_poison(texts: Iterable[str]) -> bool:
    """Whether one of these exceptions' texts is some framework's wording of a sticky error."""
    return any(re.search("|".join(_WORDINGS), text, re.IGNORECASE) for text in texts)


class Driver:
    """NVIDIA's driver library, once the process has loaded it. This never loads or starts it."""

    def __init__(self) -> None:
        self._library: Any = None

    def fault(self) -> str:
        """Waits for the process's kernels. Describes the error of one that failed, if any did."""
        try:
            import ctypes

            self._library = self._library or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            code = self._first_error()
        except (ImportError, OSError, AttributeError):  # it is not loaded, or cannot be asked
            return ""
        if code in _STICKY:
            name, description = _STICKY[code]
            return f"CUDA_ERROR_{name} ({description.rpartition(': ')[2]})"
        return f"CUDA error {code}" if code else ""

    def _first_error(self) -> int:
        from ctypes import byref, c_int, c_void_p

        cuda, count, current = self._library, c_int(), c_void_p()
        if code := cuda.cuDeviceGetCount(byref(count)) or cuda.cuCtxGetCurrent(byref(current)):
            return _if_sticky(code)
        # PyCUDA makes contexts of its own. The others use each device's primary one, though
        # perhaps only in other threads.
        code = self._wait() if current else 0
        for ordinal in range(count.value):
            code = code or self._wait_for_primary(ordinal, current)
        return int(code)

    def _wait_for_primary(self, ordinal: int, current: object) -> int:
        from ctypes import byref, c_int, c_uint, c_void_p

        cuda, device, is_active, context = self._library, c_int(), c_int(), c_void_p()
        code = cuda.cuDeviceGet(byref(device), ordinal)
        code = code or cuda.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(is_active))
        if code or not is_active:  # to retain it would create it
            return _if_sticky(code)
        # CUDA before 11 has only the older of the two.
        release = getattr(cuda, "cuDevicePrimaryCtxRelease_v2", cuda.cuDevicePrimaryCtxRelease)
        if code := cuda.cuDevicePrimaryCtxRetain(byref(context), device):
            return _if_sticky(code)
        if not (code := cuda.cuCtxSetCurrent(context)):
            found = self._wait()
            cuda.cuCtxSetCurrent(current)
        release(device)
        return _if_sticky(code) if code else found

    def _wait(self) -> int:
        code: int = self._library.cuCtxSynchronize()
        return 0 if code in _NO_KERNEL_S_FAULT else code


def _if_sticky(code: int) -> int:
    return code if code in _STICKY else 0


class ShareSetter:
    """An import hook that finds no module. It settles a framework's variables just before it loads.

    By then the call has made its own settings, and it is known which PyTorch it is going to get.
    """

    @classmethod
    def install(cls) -> None:
        if "PQ_GPU_MEMORY_FRACTION" in os.environ:
            sys.meta_path.insert(0, cls())

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name == "torch" and _torch_takes_key():
            _limit_torch()
        elif name == "jax" or name.startswith("jax_plugins."):  # these load at a device's first use
            _yield_to_own_jax_fraction()


def _yield_to_own_jax_fraction() -> None:
    """JAX refuses the two names together, so pq's goes if the call has set the other."""
    is_pq_s = f"{_JAX}={os.environ.get(_JAX)}" in os.environ.get(_DEFAULTS, "").split()
    if is_pq_s and os.environ.get(_JAX_NEW):
        del os.environ[_JAX]


def _torch_takes_key() -> bool:
    """Whether the PyTorch on the path is a build for CUDA or ROCm that is new enough."""
    spec = PathFinder.find_spec("torch")
    if not (spec and spec.origin):
        return False
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "version.py"), "rb") as file:
            text = file.read()
    except OSError:
        return False
    found = re.search(rb"(?m)^__version__ = ['\"](\d+)\.(\d+)\.\d+(a|b|\.dev)?", text)
    if not found or not re.search(rb"(?m)^(cuda|hip)\b.*= ['\"]", text):
        return False
    release = int(found[1]), int(found[2])
    return release > _TORCH_WITH_KEY if found[3] else release >= _TORCH_WITH_KEY


def _limit_torch() -> None:
    # Where there is a choice, the last name is best: a setting that the call makes later wins over
    # it, and a PyTorch before 2.9 in a child process ignores it.
    name = next(filter(os.environ.__contains__, _TORCH_VARIABLES), _TORCH_VARIABLES[-1])
    own, fraction = os.environ.get(name), os.environ.get("PQ_GPU_MEMORY_FRACTION")
    if fraction and own != "" and _TORCH_KEY not in (own or ""):
        setting = f"{_TORCH_KEY}:{fraction}"
        os.environ[name] = f"{own.rstrip(', ')},{setting}" if own else setting
        os.environ[_DEFAULTS] = f"{os.environ.get(_DEFAULTS, '')} {name}={setting}"
