"""Allocations that are processes on this machine: a worker per "node".

Each process leads a session of its own, so it outlives the server. The allocation's folder records
them, which is all that a later server needs. A queue with `hosts` stands for the batch job that
the server runs in: its one process starts a worker on each of those nodes.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autoalloc.backends.base import (
    Accepted,
    BackendError,
    EnclosingJobEnded,
    Home,
    Listed,
    Order,
    Rejected,
    Submission,
)
from autoalloc.backends.environment import GPU_VARIABLES, for_launcher, outside_any_job
from autoalloc.backends.local_host import LocalHost
from autoalloc.backends.logs import read_node_logs
from autoalloc.backends.registry import current_job
from autoalloc.backends.script import LOG, NODE_SCRIPT, node_script

_PROCESSES = "processes.json"
_EXIT_CODES = "exit-codes"
_CANCELED = "canceled"
_GRACE = 30.0  # for a worker to end its tasks, and for teardown

# The server may be gone when the process ends, so the process writes down its own exit code.
_NOTE_EXIT = 'trap : TERM; "$@"; echo $? >>"$0"'


class _ProcessRecord(NamedTuple):
    """An allocation's processes, as stored in its folder."""

    host: str
    boot: str
    started: float
    leaders: Sequence[tuple[int, int]]  # each pid with its start tick, as pids are reused

    @property
    def is_here(self) -> bool:
        return self.host == os.uname().nodename

    def alive(self) -> Sequence[int]:
        if not self.is_here or self.boot != _boot_id():
            return []
        return [pid for pid, tick in self.leaders if _start_tick(pid) == tick]


class LocalBackend:
    def __init__(self, home: Home) -> None:
        self._host = LocalHost(home)
        self._children: set[subprocess.Popen[bytes]] = set()

    async def submit(self, order: Order) -> Submission:
        leaders: list[int] = []
        try:
            await self._host.prepare(order)
            command, script = self.describe(order)
            await self._host.write(order, NODE_SCRIPT, script)
            if order.queue.hosts:
                commands = [await self._launch_command(order, command)]
            else:
                commands = [command] * order.nodes
            for each in commands:
                leaders.append(self._spawn(order, each))
            ticks = [(pid, _start_tick(pid) or 0) for pid in leaders]
            record = _ProcessRecord(os.uname().nodename, _boot_id(), time.time(), ticks)
            await self._host.write(order, _PROCESSES, json.dumps(record))
        except (BackendError, OSError) as error:
            _kill_sessions(leaders)
            return Rejected(str(error), permanent=isinstance(error, EnclosingJobEnded))
        return Accepted(_batch_id(order, record))

    async def check(self, order: Order) -> str | None:
        return None  # no site sets limits

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        self._children = {child for child in self._children if child.poll() is None}
        records = [(order, await self._record(order)) for order in orders]
        return [await self._listed(order, record) for order, record in records if record]

    async def cancel(self, order: Order, batch_id: str) -> None:
        record = await self._record(order)
        if record is None:
            return
        if not record.is_here:
            # They run on another host, and cannot be signalled. They leave once turned away.
            await self._host.write(order, _CANCELED, "canceled")
        if not record.alive():
            return
        if not (order.queue.hosts and await self._signal_through_system(order)):
            for pid in record.alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE + (order.queue.grace or 0)
        while record.alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        _kill_sessions(record.alive())

    async def logs(self, order: Order) -> str:
        if order.queue.hosts:
            return await read_node_logs(self._host, order)
        return await self._host.read(order, LOG)

    async def discard(self, order: Order) -> None:
        await self._host.remove(order)

    async def close(self) -> None:
        await self._host.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        queue, place = order.queue, self._host.place(order)
        options = [] if queue.hosts else ["--declared"]
        if queue.hosts:  # the job's nodes may differ, so each worker counts its own CPUs
            order = replace(order, queue=replace(queue, cpus=None))
        script = node_script(order, place, options, keeps_walltime=True)
        return ["bash", f"{place.folder}/{NODE_SCRIPT}"], script

    async def _launch_command(self, order: Order, command: Sequence[str]) -> Sequence[str]:
        """The command that runs `command` once on each node of the enclosing batch job."""
        if not (enclosing := current_job(os.environ)):
            raise EnclosingJobEnded
        system, job = enclosing
        return await system.launch_command(self._host, order, job, command)

    async def _signal_through_system(self, order: Order) -> bool:
        """Has the enclosing job's batch system send the workers SIGTERM. False if it did not."""
        if not (enclosing := current_job(os.environ)):
            return False
        system, job = enclosing
        return await system.signal_workers(self._host, order, job)

    def _spawn(self, order: Order, command: Sequence[str]) -> int:
        folder = self._host.folder(order)
        if order.queue.hosts:
            environment = for_launcher(os.environ)
        else:
            devices = {name: os.environ[name] for name in GPU_VARIABLES if name in os.environ}
            environment = outside_any_job(os.environ) | devices
        with open(folder / LOG, "ab") as log:
            child = subprocess.Popen(
                ["bash", "-c", _NOTE_EXIT, folder / _EXIT_CODES, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=environment,
                start_new_session=True,
            )
        self._children.add(child)
        return child.pid

    async def _record(self, order: Order) -> _ProcessRecord | None:
        try:
            return _ProcessRecord(*json.loads(await self._host.read(order, _PROCESSES)))
        except (ValueError, TypeError):  # never written, or emptied by a power cut
            return None

    async def _listed(self, order: Order, record: _ProcessRecord) -> Listed:
        token, batch_id = order.token, _batch_id(order, record)
        running = Listed(token, batch_id, "running", started=record.started)
        if record.alive():
            return running
        codes = (await self._host.read(order, _EXIT_CODES)).split()
        if len(codes) < len(record.leaders):
            if not record.is_here and not await self._host.read(order, _CANCELED):
                return running
            return Listed(
                token, batch_id, "ended", "killed", interrupted=True, started=record.started
            )
        failure = next((f"exit code {code}" for code in codes if code != "0"), None)
        ended = None
        with contextlib.suppress(OSError):
            ended = max(record.started, (self._host.folder(order) / _EXIT_CODES).stat().st_mtime)
        return Listed(token, batch_id, "ended", failure, started=record.started, ended=ended)


def _batch_id(order: Order, record: _ProcessRecord) -> str:
    enclosing = current_job(os.environ) if order.queue.hosts else None
    return enclosing[1] if enclosing else str(record.leaders[0][0])


def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return ""


def _status(pid: int) -> Sequence[bytes] | None:
    """The fields of /proc/PID/stat from the third on, or None if the process has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return fields if fields and fields[0] != b"Z" else None


def _start_tick(pid: int) -> int | None:
    status = _status(pid)
    return int(status[19]) if status else None


def _kill_sessions(leaders: Sequence[int]) -> None:
    if not leaders:
        return
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        status = _status(pid)
        if status and int(status[3]) in leaders:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
