"""Makes an executor's calls ready to be sent, in one process."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from pilot.client import call_keys, pickling
from pilot.client.background import log
from pilot.client.call_options import Options, Settings
from pilot.client.call_sender import CallSet, Unsent
from pilot.client.dispatcher import Dispatcher
from pilot.client.future import Future
from pilot.client.own_modules import OwnModules
from pilot.client.packing import NotInACall, PackedCall, Packer
from pilot.client.session import Session
from pilot.model.errors import Refused
from pilot.protocol import features
from pilot.protocol.calls import Packed

_EDITS_INTERVAL = 2.0
_OLDER = (
    "This executor began on a server that is older than this pq, and so has no {}. Run "
    "`pq server restart`, and make a new executor."
)


class Function:
    """A function, with what need not be worked out for each call of a `map`."""

    __slots__ = ("fingerprint", "packed", "set", "value")

    def __init__(self, value: Callable[..., Any]) -> None:
        self.value = value
        self.set: CallSet | None = None  # for which it is packed
        self.packed: Any = None
        self.fingerprint = b""


class CallSets:
    def __init__(self, session: Session, options: Options) -> None:
        self.dispatcher = Dispatcher(session, options.shows_output)
        self._session, self._options = session, options
        self._id = os.urandom(8).hex()
        self._keys = None if options.key is None else call_keys.CallKeys(options.key)
        self._modules = OwnModules()
        self._next_look = 0.0
        self._lock = threading.RLock()
        self._sets: dict[Settings, CallSet] = {}
        self._generation = 0
        self._has_leases: bool | None = None  # the server does; an older one does not

    def restart(self) -> None:
        with self._lock:
            self._sets = {}
            self._generation += 1

    def look_at_modules(self) -> None:
        """Warm processes must not run other code than fresh ones."""
        if self._modules.was_reloaded():
            self.restart()
        if (now := time.monotonic()) >= self._next_look:
            for path in self._modules.edited():
                log.warning(
                    "pq: %s has changed since this program imported it, so calls may run either "
                    "version. Reload the module, or start the program again.",
                    path,
                )
            self._next_look = now + max(_EDITS_INTERVAL, 100 * (time.monotonic() - now))

    def add(
        self,
        settings: Settings,
        function: Function,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Future[Any]:
        """What cannot be pickled fails its future, as with the standard executors."""
        future: Future[Any] = Future(self.dispatcher)
        calls = self._sets.get(settings) or self._new_set(settings, function)
        try:
            unsent = Unsent(future, calls, _pack(calls, function, arguments, keywords))
            for parent in unsent.parents:
                self._take_as_parent(parent)
            if self._keys:
                function.fingerprint = function.fingerprint or call_keys.digest(function.value)
                shared = function.value if unsent.call.is_one else None
                given = call_keys.digest((shared, arguments, dict(sorted(keywords.items()))))
                future._identity = self._keys.next_identity(
                    calls.identity, function.fingerprint, given
                )
        except Exception as error:
            if isinstance(error, NotInACall) and not calls.packer:
                error = Refused(_OLDER.format("futures or `put` values as arguments"))
            future._why_unsent = error
            future.set_exception(error)
            return future
        self.dispatcher.add(unsent)
        return future

    def _take_as_parent(self, parent: Future[Any]) -> None:
        parent._is_argument = True
        if parent._dispatcher is self.dispatcher:
            return
        if parent._dispatcher.origin != self.dispatcher.origin:
            raise Refused(
                "A future of another or an earlier server is an argument. Pass its result."
            )
        if parent.task is None and not parent.done():
            raise Refused("A future was not yet sent when this process forked. Pass its result.")

    def _new_set(self, settings: Settings, function: Function) -> CallSet:
        with self._lock:
            if settings not in self._sets:
                spec = settings.spec
                spec = spec._replace(name=spec.name or pickling.name_of(function.value))
                calls = CallSet(settings.template, spec, None)
                if self._server_has_leases(settings):
                    self._give_lease(calls, settings.shares_limits)
                self._sets[settings] = calls
            return self._sets[settings]

    def _server_has_leases(self, settings: Settings) -> bool:
        if self._has_leases is None:
            offered = self._session.starting_api.ping().get("features", ())
            self._has_leases = features.LEASES in offered
        if self._has_leases:
            return True
        assert settings.template.interpreter
        if self._keys or self._options.initializer or settings.template.interpreter.each_rank:
            raise Refused(_OLDER.format("key, initializer or each_rank"))
        if settings.shares_limits and any(each.shares_limits for each in self._sets):
            raise Refused(_OLDER.format("limits that count over several sets of options"))
        return False

    def _give_lease(self, calls: CallSet, shares_limits: bool) -> None:
        lease, initializer = self.dispatcher.take_lease(), None
        calls.packer = Packer(self._session, lease)
        if self._options.initializer:
            function, arguments = self._options.initializer
            body, values, parents, _ = _pack(calls, Function(function), arguments, {})
            if parents:
                raise Refused("An initializer cannot take a future. Pass its result.")
            initializer = Packed(body, values).to_bytes()
        assert calls.template.interpreter
        interpreter = calls.template.interpreter._replace(
            lease=lease,
            executor=self._id,
            generation=self._generation,
            initializer=initializer,
            shares_limits=shares_limits,
        )
        calls.template = calls.template._replace(interpreter=interpreter)
        if self._keys:
            calls.identity = self._keys.of_options(calls.template, self._options.initializer)


def _pack(
    calls: CallSet, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> PackedCall:
    packer = calls.packer
    if function.set is not calls:
        function.packed = (packer.function if packer else pickling.pickle_function)(function.value)
        function.set, function.fingerprint = calls, b""
    if packer:
        return packer.call(function.packed, arguments, keywords)
    return PackedCall(pickling.pickle_call(function.packed, arguments, keywords), (), ())
