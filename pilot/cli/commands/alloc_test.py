"""`pq alloc test`."""

import contextlib
import math
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from pilot.cli.arguments import DURATION
from pilot.cli.base import EXIT_FAILED, EXIT_TIMEOUT, command
from pilot.cli.connection import connect, outlasting
from pilot.cli.interrupts import interrupts_held
from pilot.cli.render.rows import allocation_note
from pilot.cli.render.terminal import note, say
from pilot.client.explanation import laid_out
from pilot.model.errors import PilotError
from pilot.model.job import ENDED_STATES, FINISHED
from pilot.model.units import counted, format_size
from pilot.output.reader import read_output
from pilot.protocol.views import AllocationView

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_PROBE = ("sh", "-c", 'echo "node $PQ_NODE_RANK"')
_LOOK_INTERVAL = 0.25
_LOG_LINES = 20


@command("pq alloc test gpu", "pq alloc test gpu --timeout 30m")
@click.argument("name")
@click.option("--timeout", metavar="D", type=DURATION, help="Give up after D, with exit 124.")
def test(name: str, timeout: float | None) -> None:
    """Buy one short allocation, and check it end to end.

    A task runs on each of its nodes, and its output must come back. Whatever happens, the
    allocation is released.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trial = _Trial(connect(), name)
    try:
        trial.begin()
        code = trial.see_through(time.monotonic() + (math.inf if timeout is None else timeout))
    finally:
        trial.clean_up()
    sys.exit(code)


class _Trial:
    def __init__(self, channel: "Channel", queue: str) -> None:
        self._channel, self._server, self._queue = channel, outlasting(channel), queue
        self._output = f"{channel.folder.path}/probe-{os.urandom(4).hex()}.out"
        self._id = ""
        self._job = ""
        self._nodes = 0

    def begin(self) -> None:
        from pilot.client.submission import Submission

        with interrupts_held():
            allocation = self._channel.api.test_queue(self._queue)
            self._id, self._nodes = allocation["id"], allocation["nodes"]
            options: dict[str, Any] = {"alloc": self._id, "nodes": self._nodes, "each_node": True}
            options |= {"name": f"test of {self._id}", "no_check": True, "max_restarts": 0}
            # A worker that lacks a task's folder sends the output through the server.
            options["cwd"] = os.path.dirname(self._output)
            options |= {"stdout": self._output, "stderr": self._output}
            probe = Submission(self._channel)
            probe.add(_PROBE, options)
            self._job = str(probe.send()["jobs"][0])

    def see_through(self, deadline: float) -> int:
        shown = None
        while True:
            allocation = self._allocation()
            (job,) = self._server.jobs((self._job,), (), 0)["rows"]
            if job["state"] == FINISHED:
                return self._check_output(allocation)
            if allocation["state"] in ("ended", "failed"):
                return self._fail(allocation["reason"] or "It ended before the task had run.")
            if allocation["hopeless"]:
                return self._fail(f"{_described(allocation)} Waiting will not cure that.")
            if job["state"] in ENDED_STATES:
                return self._fail(laid_out(self._server.why(self._job, None)))
            stage = (allocation["state"], allocation["reason"], allocation["workers"])
            if time.monotonic() >= deadline:
                self._fail(f"Timed out. {_described(allocation)}")
                return EXIT_TIMEOUT
            if stage != shown:
                shown = stage
                note(_described(allocation))
            time.sleep(_LOOK_INTERVAL)

    def _allocation(self) -> AllocationView:
        queues = self._server.queues(True)
        return next(a for queue in queues for a in queue["allocations"] if a["id"] == self._id)

    def _check_output(self, allocation: AllocationView) -> int:
        output = b"".join(read_output(self._server, self._server.output(self._job)))
        lines = output.decode(errors="replace").splitlines()
        if missing := [rank for rank in range(self._nodes) if f"node {rank}" not in lines]:
            return self._fail(
                f"The task ran, but the output of {counted(len(missing), 'node')} did not reach "
                f"{self._output}."
            )
        say(f"Queue {self._queue} works: {self._id} ran a task on {counted(self._nodes, 'node')}.")
        for worker in self._server.workers(True):
            if worker["allocation"] == allocation["id"]:
                amounts = (counted(worker["cpus"], "CPU"), counted(worker["gpus"], "GPU"))
                say(f"  {worker['host']}: {', '.join(amounts)}, {format_size(worker['mem'])}")
        return 0

    def _fail(self, fault: str) -> int:
        note(f"Queue {self._queue} failed the test. {fault}")
        with contextlib.suppress(PilotError):
            lines = self._channel.api.allocation_logs(self._id)[1].splitlines()[-_LOG_LINES:]
            if any(line.strip() not in fault for line in lines):
                note("\n  ".join([f"The end of `pq alloc logs {self._id}`:", *lines]))
        note("`pq alloc check` shows the batch command and the script.")
        return EXIT_FAILED

    def clean_up(self) -> None:
        self._channel.close()  # it may have been interrupted in the middle of an RPC
        with interrupts_held():
            if self._id:
                self._channel.api.cancel_allocations(self._id)
            if self._job:
                self._channel.api.cancel([(self._job, None)])
                with contextlib.suppress(PilotError):  # a probe that is still being ended stays
                    self._channel.api.forget([self._job])
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._output)


def _described(allocation: AllocationView) -> str:
    batch_id = f" (batch id {allocation['batch_id']})" if allocation["batch_id"] else ""
    detail = allocation_note(allocation)
    if allocation["state"] == "running":
        detail = f"{allocation['workers']} of {counted(allocation['nodes'], 'worker')} connected"
    state = f"{allocation['state']}: {detail}" if detail else allocation["state"]
    return f"{allocation['id']}{batch_id} is {state.rstrip('.')}."
