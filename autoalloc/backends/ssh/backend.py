"""Allocations from a pool of machines that are reached over SSH: a worker on each.

A worker leads a session of its own, so it outlives the connection and the server. The server's
folder records an allocation's hosts before anything starts on them, for a later server.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from autoalloc.backends.base import (
    Accepted,
    BackendError,
    Home,
    Listed,
    Order,
    Rejected,
    Submission,
)
from autoalloc.backends.host import LOG_TAIL_BYTES, Place
from autoalloc.backends.local_host import LocalHost
from autoalloc.backends.script import LOG, NODE_SCRIPT, node_script
from autoalloc.backends.ssh.remote_host import RemoteHost
from autoalloc.backends.ssh.transport import Denied

_RECORD = "hosts.json"
_KILLED = "killed"

# Starts the node script. Returns once it has written its pid and let go of the connection.
_START = f"""\
_=$(setsid bash -c "$(declare -f in_login_shell)"'
    echo $$ >"$1/pid"
    exec >>"$1/{LOG}" 2>&1
    trap : TERM
    mark= in_login_shell "exec bash \\"\\$1\\"" "$1/{NODE_SCRIPT}"
    echo $? >"$1/exit-code"' pq "$1" </dev/null &)
[[ -s $1/pid ]]
"""

# Defines `alive`. Pids are reused, so the process must also have the folder among its arguments.
_ALIVE = """\
pid=$(cat -- "$1/pid" 2>/dev/null)
folder=$1
alive() { [[ $pid ]] && grep -qaF -- "${folder##*/}" "/proc/$pid/cmdline" 2>/dev/null; }
"""
_STATUS = f"""{_ALIVE}\
alive && exit
[[ -s $1/exit-code ]] || {{ echo {_KILLED} 0; exit; }}
echo "$(<"$1/exit-code")" $(($(date +%s) - $(stat -c %Y -- "$1/exit-code")))
"""
# The worker has half a minute to end its tasks, and for teardown.
_END = f"""{_ALIVE}\
alive || exit 0
kill -TERM -- "-$pid"
for _ in {{1..300}}; do alive || exit 0; sleep 0.1; done
for status in /proc/[0-9]*/stat; do
    read -r line 2>/dev/null <"$status" && fields=(${{line##*) }}) &&
        [[ ${{fields[3]}} == "$pid" ]] && kill -KILL "${{line%% *}}"
done
true
"""


@dataclass
class _HostsRecord:
    """An allocation's hosts, as stored in its folder on the server's host."""

    hosts: Sequence[str]
    started: float
    codes: dict[str, str] = field(default_factory=dict)  # exit codes, by host
    ended: float | None = None  # the latest time at which one of those ended
    ssh_command: str | None = None

    @property
    def running(self) -> list[str]:
        return [host for host in self.hosts if host not in self.codes]

    def note_end(self, host: str, code: str, moment: float) -> None:
        if host not in self.codes:
            self.codes[host] = code
            self.ended = max(self.ended or self.started, moment)


class SshBackend:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._local = LocalHost(home)
        self._remotes: dict[tuple[str, str | None], RemoteHost] = {}
        self._live: dict[str, tuple[Order, _HostsRecord]] = {}  # by token
        self._failed: dict[str, float] = {}  # when each host was last found unusable
        self._starting: set[str] = set()  # tokens
        self._choosing = asyncio.Lock()
        self._has_recalled = False

    async def submit(self, order: Order) -> Submission:
        self._starting.add(order.token)
        try:
            async with self._choosing:
                record = _HostsRecord(
                    await self._choose(order), time.time(), ssh_command=order.queue.ssh_command
                )
                self._live[order.token] = order, record
            await self._local.prepare(order)
            await self._save(order, record)
            starts = (self._start(order, host) for host in record.hosts)
            for result in await asyncio.gather(*starts, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
        except BackendError as error:
            with contextlib.suppress(BackendError):
                await self.cancel(order, "")
            return Rejected(str(error), permanent=isinstance(error, Denied))
        finally:
            self._starting.discard(order.token)
        return Accepted(record.hosts[0])

    async def check(self, order: Order) -> str | None:
        return None  # no site sets limits

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        # Load all records before asking any host, so that a submission sees which hosts are taken.
        records = [(order, await self._record(order)) for order in orders]
        known = [(o, record) for o, record in records if record and o.token not in self._starting]
        return await asyncio.gather(*(self._listed(order, record) for order, record in known))

    async def cancel(self, order: Order, batch_id: str) -> None:
        async def end(host: str, record: _HostsRecord) -> None:
            # A worker that is out of reach has lost its tunnel too, and leaves by itself.
            with contextlib.suppress(BackendError):
                remote = self._remote(order, host)
                await remote.connection.run(_END, [(await remote.locate(order)).folder])
                await self._ask(order, record, host)
            record.note_end(host, _KILLED, time.time())
            self._remote(order, host).release(order)

        if (record := await self._record(order)) and record.running:
            await asyncio.gather(*(end(host, record) for host in record.running))
            await self._save(order, record)

    async def logs(self, order: Order) -> str:
        async def log(host: str, most: int) -> str:
            try:
                return (await self._remote(order, host).read(order, LOG))[-most:]
            except BackendError as error:
                return f"pq: no log from {host}. {error}\n"

        record = await self._record(order)
        hosts = record.hosts if record else []
        return "".join(await asyncio.gather(*(log(h, LOG_TAIL_BYTES // len(hosts)) for h in hosts)))

    async def discard(self, order: Order) -> None:
        record = await self._record(order)
        removals = (
            self._remote(order, host).remove(order) for host in (record.hosts if record else ())
        )
        await asyncio.gather(*removals, return_exceptions=True)
        self._live.pop(order.token, None)
        await self._local.remove(order)

    async def close(self) -> None:
        for remote in self._remotes.values():
            await remote.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        host = order.queue.hosts[0]
        remote = self._remote(order, host)
        place = remote.place(order)
        command = [*remote.connection.describe(), "bash", f"{place.folder}/{NODE_SCRIPT}"]
        return command, _script(order, place)

    def _remote(self, order: Order, host: str) -> RemoteHost:
        key = host, order.queue.ssh_command
        if key not in self._remotes:
            self._remotes[key] = RemoteHost(
                host, self._home, for_other_nodes=False, ssh_command=key[1]
            )
        return self._remotes[key]

    async def _choose(self, order: Order) -> Sequence[str]:
        """The first free hosts that answer. Any that failed before are slow, so are tried last."""
        await self._recall(order)
        if len(self._free(order)) < order.nodes:
            # The server may have heard of an end before a listing showed it.
            await self.list([other for other, _ in self._live.values()])
        candidates = sorted(self._free(order), key=lambda host: self._failed.get(host, 0))
        chosen: list[str] = []
        faults: list[BackendError] = []
        while candidates and (missing := order.nodes - len(chosen)):
            batch, candidates = candidates[:missing], candidates[missing:]
            results = await asyncio.gather(*(self._try(order, host) for host in batch))
            chosen += [host for host, fault in zip(batch, results, strict=True) if not fault]
            faults += filter(None, results)
        if len(chosen) == order.nodes:
            return chosen
        for host in chosen:
            self._remote(order, host).release(order)
        usable = len(order.queue.hosts) - sum(isinstance(fault, Denied) for fault in faults)
        message = "\n".join(map(str, faults)) or "Too few of its hosts are free."
        raise Denied(message) if usable < order.nodes else BackendError(message)

    async def _recall(self, order: Order) -> None:
        """Loads all stored records once: after a restart, an order may precede any listing."""
        if not self._has_recalled:
            paths = self._local.folder(order).parent.glob(f"*/{_RECORD}")
            for path in await asyncio.to_thread(sorted, paths):
                await self._record(replace(order, token=path.parent.name))
            self._has_recalled = True

    def _free(self, order: Order) -> Sequence[str]:
        taken = {host for _, record in self._live.values() for host in record.running}
        return [host for host in order.queue.hosts if host not in taken]

    async def _try(self, order: Order, host: str) -> BackendError | None:
        remote = self._remote(order, host)
        remote.connection.forget_refusal()
        try:
            if host not in order.excluded:
                await remote.introduce()
            if host in order.excluded or remote.node_name in order.excluded:
                raise BackendError(f"{host} is set aside, as tasks kept failing there.")
            await remote.prepare(order)
        except BackendError as error:
            remote.release(order)
            self._failed[host] = time.monotonic()
            return error
        self._failed.pop(host, None)
        return None

    async def _start(self, order: Order, host: str) -> None:
        remote = self._remote(order, host)
        place = remote.place(order)
        await remote.write(order, NODE_SCRIPT, _script(order, place))
        await remote.connection.output(await remote.login_shell.function() + _START, [place.folder])

    async def _listed(self, order: Order, record: _HostsRecord) -> Listed:
        async def ask(host: str) -> str | None:
            fault = None
            try:
                await self._ask(order, record, host)
            except BackendError as error:  # proves nothing; the other hosts are still asked
                fault = str(error)
            if host in record.running:
                await self._remote(order, host).serve([order])
            return fault

        running = record.running
        faults = await asyncio.gather(*map(ask, running))
        if record.running != running:
            await self._save(order, record)
        token, batch_id, started = order.token, record.hosts[0], record.started
        if record.running:
            reason = next(filter(None, faults), None)
            return Listed(token, batch_id, "running", reason, started=started)
        killed = _KILLED in record.codes.values()
        failures = (f"exit code {c} on {host}" for host, c in record.codes.items() if c != "0")
        reason = _KILLED if killed else next(failures, None)
        return Listed(
            token,
            batch_id,
            "ended",
            reason,
            interrupted=killed,
            started=started,
            ended=record.ended,
        )

    async def _ask(self, order: Order, record: _HostsRecord, host: str) -> None:
        remote = self._remote(order, host)
        place = await remote.locate(order)
        if answer := (await remote.connection.output(_STATUS, [place.folder])).split():
            await remote.retire(order)
            record.note_end(host, answer[0], time.time() - float(answer[1]))

    async def _record(self, order: Order) -> _HostsRecord | None:
        if order.token not in self._live:
            try:
                record = _HostsRecord(**json.loads(await self._local.read(order, _RECORD)))
            except (ValueError, TypeError):  # never written, or emptied by a power cut
                return None
            # A recalled order is a copy of another, perhaps of another queue.
            order = replace(order, queue=replace(order.queue, ssh_command=record.ssh_command))
            self._live.setdefault(order.token, (order, record))
        return self._live[order.token][1]

    async def _save(self, order: Order, record: _HostsRecord) -> None:
        await self._local.write(order, _RECORD, json.dumps(asdict(record)))


def _script(order: Order, place: Place) -> str:
    return node_script(order, place, keeps_walltime=True)
