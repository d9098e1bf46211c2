"""Runs the tasks of `pq alloc test` in its allocation, and removes every trace of them."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pilot.cli.commands.alloc_test_checks import Ran
from pilot.cli.commands.alloc_test_scripts import HELD
from pilot.cli.connection import outlasting
from pilot.cli.interrupts import interrupts_held
from pilot.model.errors import Refused
from pilot.model.job import ENDED_STATES, FINISHED
from pilot.model.units import format_duration
from pilot.output.reader import read_output
from pilot.protocol.rpc import list_tasks
from pilot.protocol.views import AllocationView, TaskView

if TYPE_CHECKING:
    from pilot.client.channel import Channel

LOOK_INTERVAL = 0.1
_PATIENCE = 120.0
_ENDING_PATIENCE = 5.0


class Probe(NamedTuple):
    job: str
    output: str  # the file's path


class Probes:
    """A `Prober`. It calls `watch` while it waits, which raises if there is no use in waiting."""

    def __init__(
        self, channel: "Channel", allocation: AllocationView, watch: Callable[[], object]
    ) -> None:
        self._channel, self._server = channel, outlasting(channel)
        self._allocation, self._watch = allocation, watch
        self._probes: list[Probe] = []

    def submit(self, script: str, *arguments: str, **given: Any) -> Probe:
        from pilot.client.submission import Submission

        name, folder = self._allocation["id"], self._channel.folder.path
        output = f"{folder}/probe-{os.urandom(4).hex()}.out"
        options: dict[str, Any] = {"alloc": name, "nodes": self._allocation["nodes"]}
        options |= {"name": f"test of {name}", "no_check": True, "max_restarts": 0}
        # A worker that lacks a task's folder sends the output through the server.
        options |= {"cwd": folder, "stdout": output, "stderr": output}
        submission = Submission(self._channel)
        submission.add(("sh", "-c", script, "sh", *arguments), options | given)
        with interrupts_held():
            self._probes.append(Probe(str(submission.send()["jobs"][0]), output))
        return self._probes[-1]

    def task(self, probe: Probe) -> TaskView:
        return next(list_tasks(self._server, probe.job))

    def result(self, probe: Probe) -> Ran:
        task = self.task(probe)
        output = b"".join(read_output(self._server, self._server.output(probe.job)))
        fault = None
        if task["state"] in ENDED_STATES and task["state"] != FINISHED:
            why = task["message"] or task["reason"] or task["state"]
            fault = f"exited with {task['exit_code']}" if task["exit_code"] else f"ended: {why}"
        return Ran(output.decode(errors="replace"), fault and fault.rstrip("."))

    def run(self, script: str, *arguments: str, **options: Any) -> Ran:
        probe = self.submit(script, *arguments, **{"cpus": 1} | options)
        return self._await([probe], lambda: False)[0]

    def side_by_side(self, script: str, options: Sequence[dict[str, Any]]) -> list[Ran]:
        probes = [self.submit(script + HELD, cpus=1, each_node=True, **each) for each in options]
        nodes = self._allocation["nodes"]
        return self._await(
            probes, lambda: all(len(self.result(p).reports("held")) == nodes for p in probes)
        )

    def _await(self, probes: Sequence[Probe], is_done: Callable[[], bool]) -> list[Ran]:
        """Until `is_done`, or until one has ended. The rest are then canceled."""
        end, is_late = time.monotonic() + _PATIENCE, False
        while not (is_done() or any(self.task(p)["state"] in ENDED_STATES for p in probes)):
            if is_late := time.monotonic() >= end:
                break
            self._watch()
            time.sleep(LOOK_INTERVAL)
        results = [self.result(probe) for probe in probes]
        self._server.cancel([(probe.job, None) for probe in probes])
        late = f"was not done after {format_duration(_PATIENCE)}" if is_late else None
        if fault := next(filter(None, (ran.fault for ran in results)), late):
            self._watch()  # the allocation's end is no fault of the probe's
        return [ran._replace(fault=fault) for ran in results]

    def remove(self) -> None:
        server, jobs = self._channel.api, [probe.job for probe in self._probes]
        end = time.monotonic() + _ENDING_PATIENCE
        for job in jobs:
            with contextlib.suppress(Refused):  # someone else has forgotten it
                server.cancel([(job, None)])
        for probe in self._probes:
            while not self._forget(probe) and time.monotonic() < end:
                time.sleep(LOOK_INTERVAL)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(probe.output)

    def _forget(self, probe: Probe) -> bool:
        """False while its processes are still being ended."""
        with contextlib.suppress(Refused):
            return bool(self._channel.api.forget([probe.job]))
        return False
