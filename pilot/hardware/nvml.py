"""What NVIDIA's driver says of its GPUs' use, through nvidia-ml-py. Any call may hang."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# The driver keeps the last sample of a process that has fallen idle. Its clock is in microseconds.
_STALE = 3_000_000


class Card(NamedTuple):
    """One GPU at one moment. None is what the driver did not tell."""

    total: int | None = None  # bytes
    used: int | None = None
    busy: float | None = None  # the part of the time in which a kernel ran
    computing: dict[int, int | None] | None = None  # each process's bytes, by its id
    drawing: dict[int, int | None] | None = None  # likewise, as for EGL and Vulkan
    activity: dict[int, int] | None = None  # each process's recent use, in percent


class NoDriver(Exception):
    """The text says why."""


class Driver:
    def __init__(self, is_in_bus_order: bool) -> None:
        """Imports the library, or raises `NoDriver`. The flag is about CUDA's numbers for GPUs."""
        try:
            import pynvml
        except ImportError as error:
            raise NoDriver(str(error)) from None
        self._nvml = pynvml
        self._is_in_bus_order = is_in_bus_order
        self._handles: dict[str, Any] = {}

    def open(self) -> None:
        try:
            self._nvml.nvmlInit()
        except Exception as error:
            raise NoDriver(str(error)) from None

    def read(self, gpu: str) -> Card:
        """`gpu` is as in CUDA_VISIBLE_DEVICES."""
        nvml = self._nvml
        if self._handles.get(gpu) is None:
            self._handles[gpu] = _ask(self._find, gpu)
        if (handle := self._handles[gpu]) is None:
            return Card()
        memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        busy = None if rates is None else rates.gpu / 100
        samples = _ask(nvml.nvmlDeviceGetProcessUtilization, handle, 0) if busy else None
        return Card(
            total=None if memory is None else memory.total,
            used=None if memory is None else memory.used,
            busy=busy,
            computing=_ask(lambda: _sizes(nvml.nvmlDeviceGetComputeRunningProcesses(handle))),
            drawing=_ask(lambda: _sizes(nvml.nvmlDeviceGetGraphicsRunningProcesses(handle))),
            activity=_recent(samples) if samples else None,
        )

    def _find(self, gpu: str) -> Any:
        nvml = self._nvml
        if gpu.startswith("MIG-"):
            return nvml.nvmlDeviceGetHandleByUUID(gpu)
        numbers = range(nvml.nvmlDeviceGetCount())
        # As in CUDA, the GPUs that a control group denies have no number.
        found = (_ask(nvml.nvmlDeviceGetHandleByIndex, number) for number in numbers)
        handles = [handle for handle in found if handle is not None]
        if not gpu.isdecimal():  # CUDA takes a UUID's beginning too
            return next((h for h in handles if nvml.nvmlDeviceGetUUID(h).startswith(gpu)), None)
        # By default CUDA puts the fastest model first, and nothing here says which that is.
        if len(handles) > 1 and not self._is_in_bus_order:
            models = set(map(nvml.nvmlDeviceGetName, handles))
            handles = handles if len(models) == 1 else []
        return handles[int(gpu)] if int(gpu) < len(handles) else None


def _ask(question: Callable[..., T], *arguments: object) -> T | None:
    # Beside NVMLError, the library raises other kinds for a function that an older driver lacks,
    # and for text that is not UTF-8.
    with contextlib.suppress(Exception):
        return question(*arguments)
    return None


def _sizes(processes: list[Any]) -> dict[int, int | None]:
    return {process.pid: process.usedGpuMemory for process in processes}


def _recent(samples: list[Any]) -> dict[int, int]:
    samples = sorted(samples, key=lambda sample: sample.timeStamp)
    return {
        sample.pid: sample.smUtil
        for sample in samples
        if samples[-1].timeStamp - sample.timeStamp < _STALE and sample.smUtil <= 100
    }
