"""`pq alloc test`."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from autoalloc.queue import BATCH_BACKENDS
from pilot.cli.arguments import DURATION
from pilot.cli.base import command
from pilot.cli.commands.alloc_test_checks import CHECKS, Verdict
from pilot.cli.commands.alloc_test_probes import LOOK_INTERVAL, Probes
from pilot.cli.commands.alloc_test_scripts import NODE
from pilot.cli.connection import connect, outlasting
from pilot.cli.exit_codes import EXIT_FAILED, EXIT_TIMEOUT
from pilot.cli.interrupts import interrupts_held
from pilot.cli.render.rows import allocation_note
from pilot.cli.render.terminal import note, say
from pilot.client.explanation import laid_out
from pilot.model.errors import PilotError, Refused
from pilot.model.job import ENDED_STATES, FINISHED
from pilot.model.units import counted, format_duration, format_size
from pilot.protocol.views import AllocationView, QueueCheck

if TYPE_CHECKING:
    from pilot.client.channel import Channel

_REQUEST = "walltime and sizes"
_LEAST_TIME_TO_ASK = 5.0
_LOG_LINES = 20


@command("pq alloc test gpu", "pq alloc test gpu --timeout 30m")
@click.argument("name")
@click.option("--timeout", metavar="D", type=DURATION, help="Give up after D, with exit 124.")
def test(name: str, timeout: float | None) -> None:
    """Buy one short allocation, and check it end to end.

    The site is first asked about the real walltime and every size. Then tasks try each node, GPUs,
    binding, scratch, srun and MPI. Whatever happens, the allocation is released. Starts a server
    if there is none.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    trial = _Trial(connect(), name, math.inf if timeout is None else timeout)
    try:
        trial.see_through()
    except _Failure as failure:
        trial.tell_of(str(failure))
        sys.exit(failure.code)
    finally:
        trial.clean_up()


class _Failure(Exception):
    def __init__(self, fault: str, code: int = EXIT_FAILED) -> None:
        super().__init__(fault)
        self.code = code


class _Trial:
    def __init__(self, channel: "Channel", queue: str, timeout: float) -> None:
        self._channel, self._server, self._queue = channel, outlasting(channel), queue
        self._deadline = time.monotonic() + timeout
        self._verdicts: dict[str, Verdict] = {}
        self._id = ""
        self._probes: Probes | None = None
        self._shown: object = None

    def see_through(self) -> None:
        asked = self._ask_site()
        self._verdicts[_REQUEST] = _judged(asked)
        self._fail_if_any_has()
        wide = next((size for size in asked["sizes"] if size > 1), None)
        with interrupts_held():
            allocation, refusal = self._buy_widest(wide, asked["last_number"])
            self._id = allocation["id"]
            probes = self._probes = Probes(self._channel, allocation, self._watch)
        self._try_each_node(probes, allocation["nodes"])
        tested = self._server.tested_allocation(self._id)
        if len(tested["nodes"]) < allocation["nodes"]:
            raise _Failure(f"A worker left. {_described(self._watch())}")
        for name, check in CHECKS.items():
            self._verdicts[name] = check(probes, tested)
        if refusal:
            self._verdicts["MPI"] = Verdict("not tried", refusal)
        self._fail_if_any_has()
        nodes = counted(allocation["nodes"], "node")
        say(f"Queue {self._queue} works: {self._id} ran a task on {nodes}.")
        for node in tested["nodes"]:
            amounts = (counted(node["cpus"], "CPU"), counted(node["gpus"], "GPU"))
            say(f"  {node['host']}: {', '.join(amounts)}, {format_size(node['mem'])}")
        self._say_verdicts()

    def _ask_site(self) -> QueueCheck:
        from pilot.client.channel import Lost

        self._channel.connect(start=True)
        deadline = max(self._deadline, time.monotonic() + _LEAST_TIME_TO_ASK)
        try:
            return self._channel.single_try_api(deadline).check_queue(self._queue)
        except Lost:
            if time.monotonic() >= deadline:
                raise _Failure("Timed out. The site has not answered.", EXIT_TIMEOUT) from None
            return self._server.check_queue(self._queue)

    def _buy_widest(self, wide: int | None, last_number: int) -> tuple[AllocationView, str | None]:
        """The size for MPI, or else the smallest, with the reason for that."""
        try:
            return self._buy(wide, last_number), None
        except Refused as refusal:
            if wide is None:
                raise
            reason = str(refusal).rpartition("cannot be tested: ")[2].rstrip(".")
            return self._buy(None, last_number), f"{wide} nodes cannot be bought, as {reason}"

    def _buy(self, nodes: int | None, last_number: int) -> AllocationView:
        from pilot.client.channel import Lost

        try:
            return self._channel.single_try_api().test_queue(self._queue, nodes)
        except Lost:
            return self._channel.api.test_queue(self._queue, nodes, last_number)

    def _try_each_node(self, probes: Probes, nodes: int) -> None:
        probe = probes.submit(NODE, each_node=True)
        while (task := probes.task(probe))["state"] != FINISHED:
            self._watch()
            if task["state"] in ENDED_STATES:
                if "scratch folder" in (message := task["message"] or ""):
                    advice = "Ask the site, or set its variable to another folder in `setup`."
                    self._verdicts["scratch"] = Verdict("failed", f"{message}\n{advice}")
                raise _Failure(laid_out(self._server.why(probe.job, None)))
            time.sleep(2 * LOOK_INTERVAL)
        heard = probes.result(probe).reports("node")
        if missing := [rank for rank in range(nodes) if [str(rank)] not in heard]:
            raise _Failure(
                f"The task ran, but the output of {counted(len(missing), 'node')} did not reach "
                f"{probe.output}."
            )

    def _watch(self) -> AllocationView:
        """Tells of the allocation's progress, and ends the test if it cannot go on."""
        queues = self._server.queues(True)
        allocation = next(a for q in queues for a in q["allocations"] if a["id"] == self._id)
        if allocation["state"] in ("ended", "failed"):
            raise _Failure(allocation["reason"] or "It ended before the task had run.")
        if allocation["hopeless"]:
            raise _Failure(f"{_described(allocation)} Waiting will not cure that.")
        if time.monotonic() >= self._deadline:
            raise _Failure(f"Timed out. {_described(allocation)}", EXIT_TIMEOUT)
        stage = (allocation["state"], allocation["reason"], allocation["workers"])
        if stage != self._shown:
            self._shown = stage
            note(_described(allocation))
        return allocation

    def _fail_if_any_has(self) -> None:
        failed = {name: v.detail for name, v in self._verdicts.items() if v.outcome == "failed"}
        if _REQUEST in failed:
            del self._verdicts[_REQUEST]
            raise _Failure(failed[_REQUEST])
        if failed:
            raise _Failure(f"It runs tasks, but see above for {', '.join(failed)}.")

    def _say_verdicts(self) -> None:
        for name, (outcome, detail) in self._verdicts.items():
            say(f"  {name}: {outcome}: {detail}".replace("\n", "\n    "))

    def tell_of(self, fault: str) -> None:
        self._say_verdicts()
        note(f"Queue {self._queue} failed the test. {fault}")
        with contextlib.suppress(PilotError):
            logs = self._channel.api.allocation_logs(self._id)[1] if self._id else ""
            lines = logs.splitlines()[-_LOG_LINES:]
            if any(line.strip() not in fault for line in lines):
                note("\n  ".join([f"The end of `pq alloc logs {self._id}`:", *lines]))
        note("`pq alloc check --full` shows the batch command and the script.")

    def clean_up(self) -> None:
        self._channel.close()  # it may have been interrupted in the middle of an RPC
        with interrupts_held():
            if self._id:
                self._channel.api.cancel_allocations(self._id)
            if self._probes:
                self._probes.remove()


def _judged(asked: QueueCheck) -> Verdict:
    sizes, walltime = asked["sizes"], asked["walltime"]
    length = f" for {format_duration(walltime)}" if walltime else ""
    if faults := asked["faults"]:
        lines = [
            f"With {_either([size for size, each in faults if each == fault])}{length}: {fault}"
            for fault in dict.fromkeys(fault for _, fault in faults)
        ]
        if len(faults) < len(sizes) and not asked["unasked"]:
            refused = ", ".join(str(size) for size, _ in faults)
            advice = f"Take {refused} out of `nodes`, or ask for less with it"
        else:
            advice = "Correct what it objects to, such as `walltime`, `nodes` or `partition`"
        lines.append(f"Nothing was bought. {advice}; then run `pq alloc load`.")
        return Verdict("failed", "\n".join(lines))
    if asked["unasked"]:
        return Verdict("not tried", f"the site could not be asked: {asked['unasked']}")
    if asked["backend"] not in BATCH_BACKENDS:
        return Verdict("not tried", "there is no batch system to ask")
    return Verdict("ok", f"no limit was found against {_either(sizes)}{length}")


def _either(sizes: Sequence[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), counted(sizes[-1], "node")]))


def _described(allocation: AllocationView) -> str:
    batch_id = f" (batch id {allocation['batch_id']})" if allocation["batch_id"] else ""
    detail = allocation_note(allocation)
    if allocation["state"] == "running":
        detail = f"{allocation['workers']} of {counted(allocation['nodes'], 'worker')} connected"
    state = f"{allocation['state']}: {detail}" if detail else allocation["state"]
    return f"{allocation['id']}{batch_id} is {state.rstrip('.')}."
