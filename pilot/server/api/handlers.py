"""Answers the calls that `pilot.protocol.views` describes. Annotations check their arguments."""

import typing
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from autoalloc.backends.base import Order
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import JobSpec, Template
from pilot.model.units import counted
from pilot.protocol.schema import Malformed, Reader, reader
from pilot.protocol.views import ServerInfo
from pilot.server.api import admin
from pilot.server.api.subscriptions import Subscriptions
from pilot.server.api.views import jobs, status, supply, why
from pilot.server.state import State

Texts = tuple[str, ...]
Ids = tuple[int, ...]

LATER = object()  # as a call's value: it is answered some other way


class FetchLogs(NamedTuple):
    """An effect: reply with the allocation's id and its logs."""

    peer: bytes
    call: int
    order: Order


class Relay(NamedTuple):
    """An effect: reply with what `pilot.output.relay.receive` makes of this, in order."""

    peer: bytes
    call: int
    value: Any


class Server(Protocol):
    """What calls need of the machine."""

    state: State
    subscriptions: Subscriptions
    info: ServerInfo
    trouble: str | None
    client_effects: list[FetchLogs | Relay]

    @property
    def is_stopping(self) -> bool: ...
    def load_queues(self, text: str, path: str | None, now: float) -> None: ...
    def stop(self, now: float) -> None: ...
    def leave(self) -> None: ...


class Method(NamedTuple):
    function: Callable[..., Any]
    readers: list[Reader]
    writes: bool


METHODS: dict[str, Method] = {}
F = TypeVar("F", bound=Callable[..., Any])


def _reads(function: F, writes: bool = False) -> F:
    hints = typing.get_type_hints(function)
    readers = [reader(hint) for name, hint in hints.items() if name != "return"]
    METHODS[function.__name__] = Method(function, readers, writes)
    return function


def _writes(function: F) -> F:
    return _reads(function, writes=True)


class Handlers:
    """One call. A `Refused` comes before any change."""

    def __init__(self, server: Server, peer: bytes, call: int, now: float) -> None:
        self._server, self._state = server, server.state
        self._peer, self._id, self._now = peer, call, now

    def answer(self, name: str, arguments: tuple[Any, ...]) -> object:
        method = METHODS.get(name)
        if method is None:
            raise Refused(
                f"This server has no call '{name}'. After an upgrade, `pq server restart`."
            )
        if method.writes and self._server.trouble:
            raise ServerUnavailable(self._server.trouble)
        try:
            values = [read(each) for read, each in zip(method.readers, arguments, strict=True)]
        except (Malformed, ValueError) as error:
            raise Refused(f"The call '{name}' is malformed: {error}.") from None
        return method.function(self, *values)

    @_reads
    def ping(self) -> ServerInfo:
        return {**self._server.info, "dropped": self._peer in self._server.subscriptions.dropped}

    @_writes
    def submit(
        self, nonce: str, templates: tuple[Template, ...], specs: tuple[JobSpec, ...]
    ) -> object:
        self._refuse_if_stopping()
        return self._state.submissions.submit(nonce, templates, specs, self._now)

    @_writes
    def extend(self, job: int, first: int, calls: tuple[bytes, ...]) -> None:
        self._state.submissions.extend(job, first, calls)

    @_reads
    def watch(self, selectors: Texts) -> object:
        found = list(self._state.lookup.select(selectors))
        self._server.subscriptions.watch(self._peer, found)
        return [jobs.progress(self._state, job, self._now) for job in found]

    @_reads
    def watch_calls(self, job: int, tasks: Ids) -> object:
        found = self._state.lookup.one(str(job))
        self._server.subscriptions.watch_calls(self._peer, job)
        return jobs.call_results(self._state, found, tasks)

    @_reads
    def unwatch_calls(self, job: int) -> None:
        self._server.subscriptions.unwatch_calls(self._peer, job)

    @_reads
    def jobs(self, selectors: Texts, states: Texts, cursor: int) -> object:
        return jobs.jobs_page(self._state, selectors, states, cursor, self._now)

    @_reads
    def tasks(self, selector: str, task: int | None, states: Texts, cursor: int) -> object:
        return jobs.tasks_page(self._state, self._state.lookup.one(selector), task, states, cursor)

    @_reads
    def output(self, selector: str) -> object:
        return jobs.output_view(self._state, self._state.lookup.one(selector))

    @_reads
    def why(self, selector: str, task: int | None) -> object:
        return why.why(self._state, self._state.lookup.one(selector), task, self._now)

    @_writes
    def cancel(self, targets: tuple[tuple[str, int | None], ...]) -> int:
        return self._state.job_edits.cancel(targets, self._now)

    @_writes
    def withdraw(self, job: int, tasks: Ids) -> object:
        return self._state.job_edits.withdraw(job, tasks, self._now)

    @_writes
    def retry(self, selector: str) -> int:
        return self._state.job_edits.retry(selector, self._now)

    @_writes
    def modify(
        self, selector: str, allocs: Texts | None, priority: int | None, time: float | None
    ) -> int:
        return self._state.job_edits.modify(selector, allocs, priority, time, self._now)

    @_writes
    def forget(self, selectors: Texts) -> int:
        return self._state.job_edits.forget(selectors, self._now)

    @_reads
    def status(self) -> object:
        view = status.status(self._state, self._server.info, self._server.trouble, self._now)
        shown = {key: self._server.info.get(key) for key in ("host", "pid", "version", "port")}
        return {**view, "server": shown | {"started": self._server.info["started"]}}

    @_reads
    def report(self) -> object:
        return supply.report(self._state, self._now)

    @_reads
    def events(self, cursor: int, wait: bool) -> object:
        events = self._state.events
        cursor = events.last if cursor < 0 else min(cursor, events.last)
        if wait and cursor == events.last:
            self._server.subscriptions.poll_events(self._peer, self._id, cursor, self._now)
            return LATER
        rows, cursor = events.after(cursor)
        return {"rows": rows, "cursor": cursor}

    @_reads
    def workers(self, everything: bool) -> object:
        return supply.worker_views(self._state, everything, self._now)

    @_writes
    def stop_workers(self, ids: Ids | None) -> int:
        return admin.stop_workers(self._state, ids)

    @_reads
    def queues(self, everything: bool) -> object:
        chosen = supply.every_allocation if everything else supply.recent_allocations
        return supply.queue_views(self._state, chosen(self._state), self._now)

    @_reads
    def recipes(self) -> object:
        return supply.recipes(self._state)

    @_writes
    def load_queues(self, text: str, path: str | None) -> object:
        self._server.load_queues(text, path, self._now)
        return list(self._state.supply.queues)

    @_writes
    def pause_queue(self, name: str) -> None:
        self._state.allocator.pause(admin.queue_named(self._state, name).name)

    @_writes
    def resume_queue(self, name: str) -> None:
        admin.resume_queue(self._state, name)

    @_writes
    def test_queue(self, name: str) -> object:
        self._refuse_if_stopping()
        return supply.allocation_view(admin.test_queue(self._state, name, self._now))

    @_writes
    def cancel_allocations(self, target: str) -> object:
        return admin.cancel_allocations(self._state, target, self._now)

    @_reads
    def allocation_logs(self, target: str) -> object:
        found = admin.allocations_named(self._state, target)
        if not found:
            raise Refused(f"Queue {target} has bought no allocation yet. See `pq alloc list`.")
        started = [each for each in found if each.started is not None or not each.is_live]
        self._server.client_effects.append(
            FetchLogs(self._peer, self._id, (started or found)[-1].order)
        )
        return LATER

    @_reads
    def relay_output(self, value: Any) -> object:
        self._server.client_effects.append(Relay(self._peer, self._id, value))
        return LATER

    @_reads
    def stop(self, force: bool) -> None:
        running = self._state.lifecycle.running_tasks
        if running and not force and not self._server.is_stopping:
            raise Refused(
                f"{counted(running, 'task')} would be cut short, to run again at the next start. "
                "Use --force for that, or `pq server restart`, which disturbs no task."
            )
        self._server.stop(self._now)

    @_reads
    def leave(self) -> None:
        self._refuse_if_stopping()
        self._server.leave()

    def _refuse_if_stopping(self) -> None:
        if self._server.is_stopping:
            raise ServerUnavailable("The server is stopping. Try again once it has.")
