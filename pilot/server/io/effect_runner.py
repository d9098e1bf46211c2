"""Carries out the machine's effects in other threads, so that a hanging command stalls nothing."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from autoalloc import effects
from autoalloc.backends import open_backend
from autoalloc.backends.base import Backend, BackendError, Home, Order, Rejected, Unknown
from autoalloc.queue import Site
from pilot.model.errors import PilotError, Refused
from pilot.output import relay
from pilot.protocol import views, wire
from pilot.protocol.folder import Folder
from pilot.protocol.process_limit import NO_PROCESSES, has_room_for, start_thread
from pilot.server.api.handlers import CheckSizes, FetchLogs, Relay, RelayValues, Rpc
from pilot.server.api.leases import RemoveValues
from pilot.server.api.notifier import MOST_AT_ONCE, LineEnd, Notify
from pilot.server.io.clock import Clock
from pilot.server.io.log import log, log_exception
from pilot.server.io.notify_line import run_line
from pilot.server.io.relay_queue import RelayQueue
from pilot.server.io.threads import Threads
from pilot.server.machine import Effect
from pilot.upgraded import refuse_if_upgraded
from pilot.values import folders
from pilot.values import relay as value_relay

if TYPE_CHECKING:
    import asyncio

_CLOSING_PATIENCE = 5.0
_LINES_PATIENCE = 2.0
_MOST_WRITERS, _MOST_HELPERS, _MOST_FOR_VALUES = 256, 32, 8
_COMMAND_PROCESSES = 4  # a batch command, a site's wrapper, and a thread that waits for them
_WORKER_PROCESSES = 12  # a local worker, with its shells, its threads and a first task
_LOOK_AGAIN = 1.0
_HUNG = 10.0

_BackendEffect = effects.Effect | FetchLogs | CheckSizes


class EffectRunner:
    """`begin` starts an effect. `done` yields it with its result, which for an RPC is the reply."""

    def __init__(self, home: Home, clock: Clock) -> None:
        self.bell, self._ringer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._home = home
        self._clock = clock
        self._backends: dict[Site, Backend] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_runs = False
        self._unbegun: list[Effect] = []  # for want of that loop
        self._held = 0  # effects that wait for room for their processes
        self._helpers = Threads(_MOST_HELPERS)
        self._writers = Threads(_MOST_WRITERS)
        self._values = Folder(home.folder).values
        self._value_threads = Threads(_MOST_FOR_VALUES)
        self._notifiers = Threads(MOST_AT_ONCE)
        self._ends_lines = threading.Event()
        self._relays = RelayQueue()
        self._unfinished: dict[Future[Any], Effect] = {}
        self._finished: deque[Future[Any]] = deque()

    def begin(self, effect: Effect) -> None:
        if not isinstance(effect, Relay) or self._relays.add(effect, self._clock.now()):
            self._start(effect)

    def try_again(self) -> None:
        """Starts the threads that were refused."""
        unbegun, self._unbegun = self._unbegun, []
        for effect in unbegun:
            self._start(effect)
        self._helpers.start_missing()
        self._writers.start_missing()
        self._value_threads.start_missing()
        self._notifiers.start_missing()

    def warnings(self) -> Iterator[str]:
        is_starved = self._helpers.is_starved or self._writers.is_starved
        if is_starved or self._held or (self._loop and self._unbegun):
            yield (
                f"Allocations and relayed output wait, since {NO_PROCESSES} on the server's "
                "host. They go on once some processes end."
            )
        elif path := self._relays.overdue(self._clock.now() - _HUNG):
            yield f"The server's write to {path} hangs, so that output waits. Check its folder."

    def _start(self, effect: Effect) -> None:
        if isinstance(effect, Relay):
            future = self._writers.submit(_reply, effect.rpc, relay.receive, effect.operations)
        elif isinstance(effect, RelayValues):
            receive = partial(value_relay.receive, self._values)
            future = self._value_threads.submit(_reply, effect.rpc, receive, effect.operation)
        elif isinstance(effect, RemoveValues):
            future = self._writers.submit(folders.remove, self._values, effect.leases)
        elif isinstance(effect, Notify):
            future = self._notifiers.submit(self._notify, effect)
        elif self._has_loop():
            future = self._in_loop(self._perform(effect))
        else:
            self._unbegun.append(effect)
            return
        self._unfinished[future] = effect
        future.add_done_callback(self._finish)

    def done(self) -> Iterator[tuple[Effect, Any]]:
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell, 1 << 16)
        while self._finished:
            future = self._finished.popleft()
            if (effect := self._unfinished.pop(future, None)) is None:
                continue
            for following in self._relays.finish(effect) if isinstance(effect, Relay) else ():
                self._start(following)
            yield effect, future.result()

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._ringer, b"!")

    def end_lines(self) -> bool:
        """Gives running `notify` lines a moment, then kills them. False if there were none."""
        lines = [future for future, e in self._unfinished.items() if isinstance(e, Notify)]
        wait(lines, _LINES_PATIENCE)
        self._ends_lines.set()
        wait(lines, _LINES_PATIENCE)
        # A future is done just before its callback runs, and `done` must not miss it.
        self._finished.extend(future for future in lines if future.done())
        return bool(lines)

    def close(self) -> None:
        """Gives submissions and cancellations a moment to get through."""
        vital = (effects.Submit, effects.Cancel, Relay, RemoveValues)
        wait([f for f, e in self._unfinished.items() if isinstance(e, vital)], _CLOSING_PATIENCE)
        closing = [self._in_loop(backend.close()) for backend in list(self._backends.values())]
        wait(closing, _CLOSING_PATIENCE)

    def _finish(self, future: Future[Any]) -> None:
        self._finished.append(future)
        self.ring()

    def _notify(self, effect: Notify) -> LineEnd:
        try:
            end = run_line(effect, str(self._home.folder), self._ends_lines)
        except Exception as error:
            log_exception(error)
            end = LineEnd("met a fault in pq; see server.log")
        if end.failure:
            again = " It will run again." if end.is_put_off else ""
            log(f"The notify line {end.failure.rstrip('.')}.{again} Its event: {effect.text[:-1]}")
        return end

    def _has_loop(self) -> bool:
        if self._loop is None:
            try:
                import asyncio  # a server with hand-started workers alone never needs it

                self._loop = asyncio.new_event_loop()
            except OSError:  # no descriptors
                return False
            self._loop.set_default_executor(self._helpers)
        self._loop_runs = self._loop_runs or start_thread(self._loop.run_forever) is not None
        return self._loop_runs

    def _in_loop(self, coroutine: Any) -> Future[Any]:
        import asyncio

        assert self._loop
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _perform(self, effect: _BackendEffect) -> Any:
        try:
            return await self._ask_backend(effect)
        except Exception as error:
            if isinstance(error, RuntimeError) and "new thread" in str(error):
                return _failure(effect, NO_PROCESSES)
            if not isinstance(error, BackendError):
                log_exception(error)
            return _failure(effect, str(error) or type(error).__name__)

    async def _ask_backend(self, effect: _BackendEffect) -> Any:
        site = effect.site if isinstance(effect, effects.List) else effect.order.queue.site
        if site.backend != "local":
            await self._room_for(_COMMAND_PROCESSES)
        elif isinstance(effect, effects.Submit):
            await self._room_for(_WORKER_PROCESSES)
        if site not in self._backends:
            try:
                refuse_if_upgraded("Run `pq server restart`.")  # opening it imports its code
            except PilotError as error:
                if isinstance(effect, effects.Submit):
                    return Rejected(str(error), permanent=False)
                raise BackendError(str(error)) from None
            self._backends[site] = open_backend(site, self._home)
        backend = self._backends[site]
        match effect:
            case effects.Submit():
                return await backend.submit(effect.order)
            case effects.List():
                return await backend.list(effect.orders)
            case effects.Cancel():
                await backend.cancel(effect.order, effect.batch_id)
                return True
            case effects.ReadLogs():
                return await backend.logs(effect.order)
            case effects.Discard():
                return await backend.discard(effect.order)
            case CheckSizes():
                return _check_reply(effect, *await _check_sizes(backend, effect.order))
            case FetchLogs():
                logs = await backend.logs(effect.order)
                return wire.encode(wire.REPLY, effect.rpc.id, (effect.order.id, logs))

    async def _room_for(self, processes: int) -> None:
        """A command that failed for want of processes would count against its queue."""
        import asyncio

        if not has_room_for(processes):
            self._held += 1
            while not has_room_for(processes):
                await asyncio.sleep(_LOOK_AGAIN)
            self._held -= 1


async def _check_sizes(backend: Backend, order: Order) -> tuple[list[tuple[int, str]], str | None]:
    """The faults by size, and the error that cut the asking short, if one did."""
    faults = []
    try:
        for size in order.queue.nodes:
            if fault := await backend.check(replace(order, nodes=size)):
                faults.append((size, fault))
    except BackendError as error:
        return faults, str(error) or type(error).__name__
    return faults, None


def _check_reply(
    effect: CheckSizes, faults: Sequence[tuple[int, str]], unasked: str | None
) -> bytes:
    queue = effect.order.queue
    found: views.QueueCheck = {
        "backend": queue.backend,
        "walltime": queue.walltime,
        "sizes": queue.nodes,
        "faults": faults,
        "unasked": unasked,
        "last_number": effect.order.number - 1,
    }
    return wire.encode(wire.REPLY, effect.rpc.id, found)


def _failure(effect: _BackendEffect, message: str) -> Any:
    match effect:
        case effects.Submit():
            return Unknown(message)
        case effects.List():
            return BackendError(message)
        case effects.Cancel():
            return False
        case CheckSizes():
            return _check_reply(effect, (), message)
        case FetchLogs():
            text = f"The logs of {effect.order.id} cannot be read: {message}"
            return wire.encode(wire.ERROR, effect.rpc.id, "refused", text)
    return ""


def _reply(rpc: Rpc, receive: Callable[[Any], Any], relayed: Any) -> bytes:
    try:
        return wire.encode(wire.REPLY, rpc.id, receive(relayed))
    except Exception as error:
        if not isinstance(error, Refused):
            log_exception(error)
        return wire.encode(wire.ERROR, rpc.id, "refused", str(error))
