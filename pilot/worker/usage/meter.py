"""One run's samples on this node, as present values and as totals."""

from pilot.protocol.messages import Measured, Present, Sample

_MOST_UNKNOWN = 0.1  # of the time, for a total to count as known


class _Mean:
    """The mean over time of a value that is sometimes unknown."""

    def __init__(self) -> None:
        self._sum = self._known = self._unknown = 0.0
        self._is_first = True

    def add(self, value: float | None, seconds: float) -> None:
        if value is not None:
            self._sum += value * seconds
            self._known += seconds
        elif not self._is_first:  # at first the driver may still tell of the task before
            self._unknown += seconds
        self._is_first = False

    @property
    def value(self) -> float | None:
        is_known = self._known and self._unknown <= _MOST_UNKNOWN * (self._known + self._unknown)
        return self._sum / self._known if is_known else None


class Meter:
    def __init__(self, run: int, since: float) -> None:
        self.run, self.since = run, since
        self.cpu_time = 0.0
        self.peak_mem = 0
        self.peak_gpu_mem = 0
        self.is_over_share = False
        self._present = Present()
        self._peak_cpus: float | None = None
        self._sampled = self._gpus_sampled = since
        self._busy, self._held = _Mean(), _Mean()
        self._gpu_mem: int | None = None
        self._sample: Sample | None = None  # until the next values

    @property
    def sampled(self) -> float:
        return self._sampled

    def add(self, cpu_time: float, mem: int, peak_mem: int, now: float) -> None:
        cpu_time = max(cpu_time, self.cpu_time)  # a scan misses a process that is being reaped
        cpus = round((cpu_time - self.cpu_time) / (now - self._sampled), 2)
        self.cpu_time, self.peak_mem, self._sampled = cpu_time, peak_mem, now
        self._peak_cpus = max(self._peak_cpus or 0.0, cpus)
        self._present, self._sample = Present(cpus, mem, *self._present[2:]), None

    def add_gpus(self, busy: float | None, mem: int | None, share: int | None, now: float) -> None:
        """The values are sums over its GPUs."""
        seconds, self._gpus_sampled = now - self._gpus_sampled, now
        self._busy.add(busy, seconds)
        self._held.add(mem, seconds)
        self.peak_gpu_mem = max(self.peak_gpu_mem, mem or 0)
        self._gpu_mem = share or self._gpu_mem
        self._present = self._present._replace(gpu=busy and round(busy, 2), gpu_mem=mem)
        self._sample = None

    def cpu_time_at(self, now: float) -> float:
        """An estimate, if it has gone on as at its last sample."""
        return self.cpu_time + (self._present.cpus or 0.0) * (now - self._sampled)

    def measured(self, now: float) -> Measured:
        busy = self._busy.value
        is_known = self._held.value is not None or self.is_over_share
        return Measured(
            peak_cpus=self._peak_cpus,
            gpu_time=busy and round(busy * (now - self.since), 2),
            peak_gpu_mem=self.peak_gpu_mem if is_known else None,
            gpu_mem=self._gpu_mem,
            is_over_share=self.is_over_share,
        )

    def sample(self) -> Sample:
        if self._sample is None:
            measured = self.measured(self._gpus_sampled)
            self._sample = Sample(self.run, self.cpu_time, self.peak_mem, self._present, measured)
        return self._sample
