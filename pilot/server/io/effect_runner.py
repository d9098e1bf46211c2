"""Carries out the machine's effects in other threads, so that a hanging command stalls nothing."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autoalloc import effects
from autoalloc.backends import open_backend
from autoalloc.backends.base import Backend, BackendError, Home, Listed, Rejected, Unknown
from pilot.model.errors import PilotError, Refused
from pilot.output import relay
from pilot.protocol import wire
from pilot.server.api.handlers import FetchLogs, Relay
from pilot.server.io.clock import Clock
from pilot.server.io.log import log_exception
from pilot.server.machine import Effect
from pilot.upgraded import refuse_if_upgraded

if TYPE_CHECKING:
    import asyncio

_CLOSING_PATIENCE = 5.0


class EffectRunner:
    """`begin` starts an effect. `done` yields it with its result, which for an RPC is the reply."""

    def __init__(self, home: Home, clock: Clock) -> None:
        self.bell, self._ringer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._home = home
        self._clock = clock
        self._backends: dict[effects.Site, Backend] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._writer = ThreadPoolExecutor(1)
        self._unfinished: dict[Future[Any], Effect] = {}
        self._finished: deque[Future[Any]] = deque()

    def begin(self, effect: Effect) -> None:
        if isinstance(effect, Relay):
            future = self._writer.submit(_relay, effect)
        else:
            future = self._in_loop(self._perform(effect))
        self._unfinished[future] = effect
        future.add_done_callback(self._finish)

    def done(self) -> Iterator[tuple[Effect, Any]]:
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell, 1 << 16)
        while self._finished:
            future = self._finished.popleft()
            yield self._unfinished.pop(future), future.result()

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._ringer, b"!")

    def close(self) -> None:
        """Gives submissions and cancellations a moment to get through."""
        vital = (effects.Submit, effects.Cancel, Relay)
        wait([f for f, e in self._unfinished.items() if isinstance(e, vital)], _CLOSING_PATIENCE)
        closing = [self._in_loop(backend.close()) for backend in list(self._backends.values())]
        wait(closing, _CLOSING_PATIENCE)

    def _finish(self, future: Future[Any]) -> None:
        self._finished.append(future)
        self.ring()

    def _in_loop(self, coroutine: Any) -> Future[Any]:
        import asyncio  # a server with hand-started workers alone never needs it

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _perform(self, effect: effects.Effect | FetchLogs) -> Any:
        try:
            return await self._ask_backend(effect)
        except Exception as error:
            if not isinstance(error, BackendError):
                log_exception(error)
            return _failure(effect, str(error) or type(error).__name__)

    async def _ask_backend(self, effect: effects.Effect | FetchLogs) -> Any:
        site = effect.site if isinstance(effect, effects.List) else effect.order.queue.site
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
                return [self._on_our_clock(entry) for entry in await backend.list(effect.orders)]
            case effects.Cancel():
                await backend.cancel(effect.order, effect.batch_id)
                return True
            case effects.ReadLogs():
                return await backend.logs(effect.order)
            case effects.Discard():
                return await backend.discard(effect.order)
            case FetchLogs():
                logs = await backend.logs(effect.order)
                return wire.encode(wire.REPLY, effect.rpc.id, (effect.order.id, logs))

    def _on_our_clock(self, entry: Listed) -> Listed:
        jump = round(self._clock.now() - time.time())
        started, ended = entry.started, entry.ended
        return replace(entry, started=started and started + jump, ended=ended and ended + jump)


def _failure(effect: effects.Effect | FetchLogs, message: str) -> Any:
    match effect:
        case effects.Submit():
            return Unknown(message)
        case effects.List():
            return BackendError(message)
        case effects.Cancel():
            return False
        case FetchLogs():
            text = f"The logs of {effect.order.id} cannot be read: {message}"
            return wire.encode(wire.ERROR, effect.rpc.id, "refused", text)
    return ""


def _relay(effect: Relay) -> bytes:
    try:
        return wire.encode(wire.REPLY, effect.rpc.id, relay.receive(effect.operations))
    except Exception as error:
        if not isinstance(error, Refused):
            log_exception(error)
        return wire.encode(wire.ERROR, effect.rpc.id, "refused", str(error))
