"""What the attempts of like tasks have shown, as the ground for advice."""

from collections.abc import Hashable

from pilot.model.job import FINISHED, RUNNING
from pilot.model.matching import Request
from pilot.server.api.report.spread import Spread
from pilot.server.api.views.failure_groups import reached_limit
from pilot.server.entities.job import Job
from pilot.server.store.records import Outcome

FEWEST_TASKS = 5
_SHORTEST = 3.0  # seconds; the samples of a shorter attempt may have missed its peak


class Peaks:
    """Of one resource. An attempt that has not finished would have needed at least its peak."""

    __slots__ = ("finished", "others", "seconds")

    def __init__(self) -> None:
        self.finished, self.others = Spread(), Spread()
        self.seconds = 0.0  # of the finished ones

    def add(self, peak: float, seconds: float, is_evidence: bool) -> None:
        (self.finished if is_evidence else self.others).add(peak)
        self.seconds += seconds if is_evidence else 0.0

    @property
    def most(self) -> float:
        return max(self.finished.at_most(), self.others.at_most())


class Evidence:
    """Of jobs with one name and request. Amounts are per node, as in a request."""

    def __init__(self, job: Job) -> None:
        self.name, self.template = job.record.name, job.template.value
        self.request = self.template.request
        self.jobs: list[int] = []
        self.finished = self.running = 0
        self.seconds = 0.0  # of the finished ones
        self.cpus_held, self.gpus_held = Spread(), Spread()  # these vary, for whole nodes
        self.cpus, self.mem = Peaks(), Peaks()
        self._most_mem, self.host_of_most_mem = 0, ""
        self.gpu_load, self.gpu_mem = Peaks(), Peaks()  # as shares of what the task had
        self.gpu_bytes = 0  # the highest peak
        self.reached: set[str] = set()  # the options whose limits have ended some attempt
        self.outgrown = 0  # finished only with a later value of --mem
        self._shape = _shape(self.request)

    def add(self, outcome: Outcome, seconds: float) -> None:
        """`seconds` is all of its time so far."""
        request, measured = outcome.request, outcome.measured
        assert request
        if request.alternative:
            return
        self.running += outcome.state == RUNNING
        if outcome.reason and (limit := reached_limit(outcome)):
            self.reached.add(limit)
        # One that ran with other limits, after a retry or a modify, says little about these.
        is_alike = request == self.request or _shape(request) == self._shape
        is_evidence = outcome.state == FINISHED and is_alike
        if is_evidence:
            self.finished += 1
            self.seconds += seconds
        elif outcome.state == FINISHED and request.mem in self.request.more_mem:
            self.outgrown += 1
        is_evidence = is_evidence and seconds >= _SHORTEST
        if is_evidence:
            self.cpus_held.add((outcome.cpus or 0) / request.nodes)
            self.gpus_held.add((outcome.gpus or 0) / request.nodes)
        if outcome.peak_mem:
            self.mem.add(outcome.peak_mem, seconds, is_evidence)
            if outcome.peak_mem > self._most_mem and outcome.nodes:
                self._most_mem, self.host_of_most_mem = outcome.peak_mem, outcome.nodes[0]
        if measured is None or seconds <= 0:
            return
        if measured.peak_cpus is not None:
            mean = (outcome.cpu_time or 0.0) / seconds / request.nodes
            self.cpus.add(max(measured.peak_cpus, mean), seconds, is_evidence)
        if outcome.gpus and measured.gpu_time is not None:
            self.gpu_load.add(measured.gpu_time / seconds / outcome.gpus, seconds, is_evidence)
        if measured.gpu_mem and measured.peak_gpu_mem is not None:
            self.gpu_mem.add(measured.peak_gpu_mem / measured.gpu_mem, seconds, is_evidence)
            self.gpu_bytes = max(self.gpu_bytes, measured.peak_gpu_mem)


def pool_of(job: Job) -> Hashable:
    """Jobs of one name are pooled by this. An array speaks for its own command alone."""
    template = job.template.value
    command = job.record.command if job.count >= FEWEST_TASKS else None
    spread = template.script.spread if template.script and template.dialect else None
    ranks = template.ranks_per_node, template.nodes_given, spread
    limits = template.request.time is None, template.max_restarts == 0
    return _shape(template.request), limits, ranks, template.interpreter is None, command


def _shape(request: Request) -> Hashable:
    whole = request.all_cpus, request.all_gpus
    return request.nodes, request.cpus, request.gpus, whole, request.mem, request.more_mem
