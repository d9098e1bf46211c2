"""What comes before and after the process of a `Packed` call.

Before, the results of its parents and all its values are brought to this node. After, the files of
its result are made values of its lease. Neither counts against its `--time`. In between, its entry
and its result are in the forms of `runner_values.py`. Calls without a lease pass through.
"""

import contextlib
import itertools
import os
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from pilot.model.errors import NO_SPACE, Refused
from pilot.model.job import FINISHED, Template
from pilot.protocol import messages as m
from pilot.protocol.calls import Packed, StoredValue
from pilot.protocol.folder import Folder, sync_folder
from pilot.protocol.schema import Malformed, trusted_rows
from pilot.protocol.views import CallResult
from pilot.values import files, relay
from pilot.worker.calls.runner_socket import FILE_TROUBLE
from pilot.worker.calls.runner_values import FILE_COUNT
from pilot.worker.calls.transfers import Transfers
from pilot.worker.calls.value_cache import Hold, ValueCache
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.server_rpcs import ServerRpcs
from pilot.worker.io.waits import touch
from pilot.worker.task.first_node import EndCause
from pilot.worker.task.services import Services

Begin = Callable[[m.Run, Template], object]

_PARENTS_PER_RPC = 2000
_SYNC_PATIENCE = 900.0  # for gigabytes to reach a busy file server, with no sign of progress


@dataclass(slots=True, eq=False)
class _Call:
    run: m.Run
    template: Template
    lease: str
    begin: Begin | None  # until it has been handed to its process
    drafts: str = ""  # see `runner_values.Staged`
    hold: Hold | None = None
    answer: m.Ended | None = None  # while its result is being stored
    parents: list[Packed] = field(default_factory=list)


class Staging:
    def __init__(
        self,
        services: Services,
        rpcs: ServerRpcs,
        folder: Folder | None,
        report: Callable[[m.Ended], object],
    ) -> None:
        """`folder` is the server's, if this host is known to share it."""
        self._services, self._rpcs, self._report = services, rpcs, report
        self._scratch = services.environments.node.scratch
        self._transfers = Transfers(services.supervisor.waits, rpcs)
        self._cache = ValueCache(
            services.loop, self._transfers, self._scratch, services.cache_bytes
        )
        self._cache.root = self._root = folder.values if folder else None
        self._knows_route, self._is_probing = folder is not None, False
        self._calls: dict[int, _Call] = {}  # by run

    def start(self, run: m.Run, template: Template, begin: Begin) -> None:
        """Calls `begin` once all is here, unless it reports the run's end instead."""
        assert template.interpreter
        if not (lease := template.interpreter.lease):
            begin(run, template)
            return
        call = self._calls[run.id] = _Call(run, template, lease, begin)
        if self._knows_route:
            self._read(call)
        elif not self._is_probing:
            self._is_probing = True
            self._transfers.start(run.id, relay.shared_root(lease, touch), self._route_found)

    def end(self, run: int) -> bool:
        """False if it is for the run's process to end it."""
        call = self._calls.get(run)
        if call is None or not (call.begin or call.answer):
            return False
        ended = call.answer or m.Ended(run)
        self._finish(call, ended._replace(reason=m.KILLED, exit_code=None, value=None))
        return True

    def ended(self, ended: m.Ended) -> None:
        """Takes the report of a call's process."""
        call, value = self._calls.get(ended.run), ended.value or b""
        if call is None:
            self._report(ended)
        elif len(value) < FILE_COUNT.size:
            self._services.loop.in_thread(partial(_remove_drafts, call.drafts), lambda _: None)
            self._finish(call, self._explained(call, ended._replace(value=None)))
        elif count := FILE_COUNT.unpack_from(value)[0]:
            call.answer = ended
            stored = partial(self._stored, call, self._services.loop.now())
            is_wanted = partial(self._is_open, call)
            storing = self._storing(call, count)
            self._transfers.start(ended.run, storing, stored, is_wanted, _SYNC_PATIENCE)
        else:
            self._finish(call, ended._replace(value=Packed(value[FILE_COUNT.size :]).to_bytes()))

    def tick(self, now: float) -> None:
        self._cache.tick(now)
        if self._rpcs.silence(now) > self._services.worker_timeout:
            # Otherwise the worker would never count as idle, and so never leave without a server.
            for call in [call for call in self._calls.values() if call.begin]:
                self._finish(call, m.Ended(call.run.id, m.RETURNED))

    def _route_found(self, root: str | LaunchError | None) -> None:
        self._cache.root = self._root = root if isinstance(root, str) else None
        self._knows_route = True
        for call in list(self._calls.values()):
            self._read(call)

    def _read(self, call: _Call) -> None:
        assert isinstance(call.run.entry, bytes)
        folder = f"{self._root}/{call.lease}" if self._root else self._scratch
        call.drafts = f"{folder}/.draft-{call.run.id}"
        try:
            packed = Packed.read(call.run.entry)
        except Malformed as error:
            self._fail(call, LaunchError("read the call", str(error)))
        else:
            self._gather(call, packed)

    def _gather(self, call: _Call, packed: Packed) -> None:
        if names := packed.parents[len(call.parents) :][:_PARENTS_PER_RPC]:
            self._rpcs.ask("call_results", (names,), partial(self._got_parents, call, packed))
            return
        assert call.template.interpreter
        first = _values_of(call.template.interpreter.initializer)
        if not (packed.values or first or call.parents):
            self._begin(call, (packed.body, (), (), (), call.drafts))
            return
        hold = call.hold = Hold(partial(self._got_values, call, packed, first))
        values = itertools.chain(first, packed.values, *(each.values for each in call.parents))
        self._cache.fill(hold, call.run.id, values)

    def _got_parents(self, call: _Call, packed: Packed, answer: Any) -> None:
        if not self._is_open(call):
            return
        try:
            if isinstance(answer, Refused):
                raise answer
            for row in trusted_rows(CallResult, answer):
                if row.state != FINISHED or not row.value:
                    job, task = packed.parents[len(call.parents)]
                    raise Refused(f"call {job}.{task} is {row.state}, and has no result")
                call.parents.append(Packed.read(row.value))
        except (Refused, Malformed) as error:
            self._fail(call, LaunchError("get its futures' results", str(error).rstrip(".")))
        else:
            self._gather(call, packed)

    def _got_values(
        self, call: _Call, packed: Packed, first: Sequence[StoredValue], error: LaunchError | None
    ) -> None:
        if error:
            self._fail(call, error)
            return
        assert call.hold
        paths = call.hold.paths
        parents = [(parent.body, paths(parent.values)) for parent in call.parents]
        call.parents = []
        staged = packed.body, paths(packed.values), parents, paths(first), call.drafts
        self._begin(call, (*staged, call.hold.stamps()))

    def _begin(self, call: _Call, staged: tuple[object, ...]) -> None:
        begin, call.begin = call.begin, None
        assert begin
        begin(call.run._replace(entry=pickle.dumps(staged, 4)), call.template)

    def _storing(self, call: _Call, count: int) -> relay.Transfer[list[StoredValue]]:
        """It runs in threads."""
        values = []
        try:
            for place in range(count):
                draft = f"{call.drafts}.{place}"
                if self._root:
                    values.append(files.keep(draft, self._root, call.lease, touch))
                else:
                    values.append((yield from relay.upload(call.lease, draft, touch)))
            if self._root:
                sync_folder(os.path.dirname(call.drafts))
        except OSError as error:
            raise self._not_stored(error) from None
        finally:
            for place in range(min(count, len(values) + 1)):
                files.remove(f"{call.drafts}.{place}")
            _remove_drafts(call.drafts, len(values) + 1)
        return values

    def _stored(self, call: _Call, since: float, values: list[StoredValue] | LaunchError) -> None:
        if not self._is_open(call):
            return
        assert call.answer and call.answer.value
        ended = call.answer._replace(age=call.answer.age + self._services.loop.now() - since)
        if isinstance(values, LaunchError):
            self._finish(call, _failed(ended, values))
        else:
            packed = Packed(call.answer.value[FILE_COUNT.size :], tuple(values))
            self._finish(call, ended._replace(value=packed.to_bytes()))

    def _explained(self, call: _Call, ended: m.Ended) -> m.Ended:
        if ended.reason != FILE_TROUBLE:
            return ended
        text, _, path = (ended.message or "").partition(" ")
        number = int(text[:4]) if text.isdecimal() else 0
        error = OSError(number, os.strerror(number))
        if path.startswith(call.drafts) or not call.hold:
            return _failed(ended, self._not_stored(error))
        self._cache.distrust(call.hold)
        return _failed(ended, LaunchError(f"read the value {path}", error, m.SHORT_ON_NODE))

    def _not_stored(self, error: OSError) -> LaunchError:
        if not isinstance(error, relay.ServerFileError):
            where = self._root or self._scratch
            return LaunchError(f"store its result in {where}", error, folder=self._root)
        shortage = m.SHORT_OF_FILES if error.errno in NO_SPACE else None
        return LaunchError("send its result", f"{error.strerror}, in the server's folder", shortage)

    def _is_open(self, call: _Call) -> bool:
        return self._calls.get(call.run.id) is call

    def _fail(self, call: _Call, error: LaunchError) -> None:
        self._finish(call, EndCause(m.LAUNCH).with_error(error).ended(call.run.id, 0.0, 0))

    def _finish(self, call: _Call, ended: m.Ended) -> None:
        del self._calls[call.run.id]
        if call.hold:
            self._cache.release(call.hold)
        self._report(ended)


@lru_cache(maxsize=16)
def _values_of(initializer: bytes | None) -> tuple[StoredValue, ...]:
    return Packed.read(initializer).values if initializer else ()


def _failed(ended: m.Ended, error: LaunchError) -> m.Ended:
    return ended._replace(
        reason=m.EXIT,
        exit_code=1,
        value=None,
        message=str(error),
        shortage=error.shortage,
        full_folder=error.full_folder,
    )


def _remove_drafts(drafts: str, first: int = 0) -> None:
    with contextlib.suppress(OSError):
        for place in itertools.count(first):
            os.unlink(f"{drafts}.{place}")
