"""Samples the runs' processes, within a bound on what that costs."""

import time

from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.worker.process.process_set import ProcessSet
from pilot.worker.process.supervisor import Supervisor
from pilot.worker.usage.meter import Meter

SHORTEST_RUN = 1.0  # that gets a meter; also the least time over which CPU use is taken

# The runs that are near their --mem have a budget of their own, so the rest cannot delay them.
_LOAD = 0.0025  # of one CPU, for each of the two groups
_COUNTING_LOAD = 0.001  # within that, for exact counts of shared memory that nothing calls for
_LONGEST_PAUSE = 10.0  # between samples, however much they cost
# Seconds of unused budget that are kept, so that a few dear samples delay no others.
_SAVED = {True: 60.0, False: 5.0}  # by `is_near_limit`


class Meters:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._meters: dict[int, Meter] = {}  # by run
        self._may_be_near_limit = False  # any run
        self._due = {True: 0.0, False: 0.0}  # the next samples, by `is_near_limit`
        self._ended_cpu_time = 0.0  # of all runs so far
        self._reported = (time.monotonic(), 0.0)  # when, and the CPU time by then

    def of(self, processes: ProcessSet, now: float, at_once: bool = False) -> Meter | None:
        """None if they serve no run at present, or one that may yet prove very short."""
        run, since = processes.run.id, processes.since
        if since is None or (now - since < SHORTEST_RUN and not at_once):
            return None
        if run not in self._meters:
            self._meters[run] = Meter(run, since)
        return self._meters[run]

    def tick(self, now: float) -> None:
        for is_near_limit, due in self._due.items():
            if now >= due and (self._may_be_near_limit or not is_near_limit):
                began = time.thread_time()  # on a loaded node, the time that passes says nothing
                self._sample(is_near_limit, now)
                pause = (time.thread_time() - began) / _LOAD
                due = max(due, now - _SAVED[is_near_limit]) + pause
                self._due[is_near_limit] = min(due, now + _LONGEST_PAUSE)

    def _sample(self, is_near_limit: bool, now: float) -> None:
        everyone = self._supervisor.process_sets
        group = [each for each in everyone if each.is_near_limit == is_near_limit]
        if is_near_limit and not group:
            self._may_be_near_limit = False
        if not (due := [each for each in group if each.is_due(now)]):
            return
        with self._supervisor.sampling(now):
            for processes in due:
                processes.sample(now, _COUNTING_LOAD / len(everyone))
                self._may_be_near_limit |= processes.is_near_limit
                meter = self.of(processes, now)
                if meter and now - meter.sampled >= SHORTEST_RUN:
                    meter.add(processes.cpu_time_of_run, processes.size, processes.peak, now)

    def finish(self, ended: m.Ended, now: float) -> m.Ended:
        """The report, with what the samples add to it."""
        cpu_time, meter = ended.cpu_time or 0.0, self._meters.pop(ended.run, None)
        if meter is None:
            self._ended_cpu_time += cpu_time
            return ended
        self._ended_cpu_time += meter.cpu_time_at(now)  # the report may include other nodes'
        return ended._replace(
            cpu_time=max(cpu_time, meter.cpu_time),
            peak_mem=max(ended.peak_mem, meter.peak_mem),
            measured=meter.measured(now),
        )

    def report(self, now: float) -> m.Use | None:
        """None if there is nothing to tell since the last call."""
        meters = self._meters.values()
        cpu_time = self._ended_cpu_time + sum(meter.cpu_time_at(now) for meter in meters)
        (then, before), self._reported = self._reported, (now, cpu_time)
        if not meters and cpu_time == before:
            return None
        samples = [meter.sample() for meter in meters]
        # Runs that are too short for a sample show in the worker's CPU use all the same.
        cpus = round(max(cpu_time - before, 0.0) / (now - then), 2)
        everything = m.Present.sum_of_known(each.present for each in samples)._replace(cpus=cpus)
        return m.Use(everything, wire.pack(samples))
