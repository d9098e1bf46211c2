"""Answers the RPCs that `pilot.protocol.rpc.Api` describes."""

import inspect
import typing
from collections.abc import Callable, Sequence
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from autoalloc.backends.base import Order
from pilot.model.changes import NO_CHANGES, Changes
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import RUNNING, WAITING, JobSpec, TaskName, Template
from pilot.model.matching import Request
from pilot.model.units import counted
from pilot.protocol import views
from pilot.protocol.as_slurm import Choice, Page
from pilot.protocol.calls import Batch, EarlierCall
from pilot.protocol.report import Answer, Question
from pilot.protocol.rpc import Api, Attempt, OlderEntries, Place
from pilot.protocol.schema import Malformed, Reader, read, reader
from pilot.server.api import admin, places, running_scripts
from pilot.server.api.attachments import Attachments
from pilot.server.api.leases import Leases
from pilot.server.api.report import answers
from pilot.server.api.subscriptions import Subscriber, Subscriptions
from pilot.server.api.views import as_slurm, details, jobs, search, status, supply, why
from pilot.server.api.views import calls as call_views
from pilot.server.api.views.output_attempts import output_attempts
from pilot.server.jobs.range_checks import checked_leases
from pilot.server.jobs.slices import REST, Steps
from pilot.server.state import State

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ITEMS_AT_ONCE = 2000
# What `Api` names without importing it.
_LATE_TYPES = {kind.__name__: kind for kind in (Answer, Question, Batch, EarlierCall, Choice, Page)}
_OLDER = "It is older than this pq: run `pq server restart`."


class Rpc(NamedTuple):
    """One request of a client's, as it arrived."""

    peer: bytes
    id: int
    method: str
    arguments: tuple[Any, ...]
    is_legacy: bool  # the client did not give its version
    is_repeat: bool = False  # an edit that begins again, after a part of it may have been stored

    @classmethod
    def read(cls, peer: bytes, fields: tuple[Any, ...]) -> "Rpc":
        """From the fields of an `RPC` frame, or `Malformed`."""
        number, method, arguments = read(tuple[int, str, tuple[Any, ...]], fields)
        return cls(peer, number, method, arguments, is_legacy=len(fields) == 3)

    @property
    def subscriber(self) -> Subscriber:
        return Subscriber(self.peer, self.is_legacy)

    @property
    def writes(self) -> bool:
        return self.method in _WRITING


class FetchLogs(NamedTuple):
    """An effect: reply with the allocation's id and its logs."""

    rpc: Rpc
    order: Order


class CheckSizes(NamedTuple):
    """An effect: reply with what the site says to the order at each of its queue's sizes."""

    rpc: Rpc
    order: Order


class Relay(NamedTuple):
    """An effect: reply with what `pilot.output.relay.receive` makes of these, in order."""

    rpc: Rpc
    operations: Any


class RelayValues(NamedTuple):
    """An effect: reply with what `pilot.values.relay.receive` makes of this."""

    rpc: Rpc
    operation: Any


# The effects whose result is the reply to an RPC, and so goes straight to the client.
ClientEffect = FetchLogs | CheckSizes | Relay | RelayValues


class AnsweredLater(Exception):
    """The RPC has been handed to an effect or a subscription, which will send the reply."""


class Server(Protocol):
    """What the handlers need of the machine."""

    state: State
    subscriptions: Subscriptions
    attachments: Attachments
    leases: Leases
    info: views.ServerInfo
    trouble: str | None
    untold_losses: Sequence[str]
    client_effects: list[ClientEffect]

    @property
    def shortage(self) -> str | None: ...
    @property
    def is_stopping(self) -> bool: ...
    def load_queues(self, text: str, path: str | None, now: float) -> None: ...
    def stop(self, now: float) -> None: ...
    def leave(self) -> None: ...


def answer(server: Server, rpc: Rpc, now: float) -> object:
    """Checks the arguments, and carries the RPC out. A `Refused` comes before any change.

    A bulk RPC returns its `Steps` instead, and has done nothing yet.
    """
    if rpc.method not in METHODS:
        raise Refused(f"The server does not know the request '{rpc.method}'. {_OLDER}")
    if rpc.writes and server.trouble:
        raise ServerUnavailable(server.trouble)
    readers, fewest = METHODS[rpc.method]
    if len(rpc.arguments) > len(readers):  # ignoring one would drop what the user asked for
        raise Refused(f"The server does not know all the options of '{rpc.method}'. {_OLDER}")
    if len(rpc.arguments) < fewest:
        raise _malformed(rpc, "an argument is missing")
    if rpc.writes and any(map(_is_long, rpc.arguments)):
        return _answer_long(server, rpc, readers)
    values = [_read(rpc, *each) for each in zip(readers, rpc.arguments, strict=False)]
    return _handle(server, rpc, values, now)


def _answer_long(server: Server, rpc: Rpc, readers: Sequence[Reader]) -> Steps[object]:
    """Checks long lists in slices."""
    values = []
    for read_argument, argument in zip(readers, rpc.arguments, strict=False):
        if not _is_long(argument):
            values.append(_read(rpc, read_argument, argument))
            continue
        items: list[Any] = []
        for start in range(0, len(argument), _ITEMS_AT_ONCE):
            items += _read(rpc, read_argument, argument[start : start + _ITEMS_AT_ONCE])
            yield _ITEMS_AT_ONCE // 3
        values.append(items)
    value = _handle(server, rpc, values, server.state.slicer.now)
    return (yield from value) if isinstance(value, GeneratorType) else value


def _is_long(argument: object) -> bool:
    return type(argument) is tuple and len(argument) > _ITEMS_AT_ONCE


def _read(rpc: Rpc, read_argument: Reader, argument: object) -> Any:
    try:
        return read_argument(argument)
    except Malformed as error:
        raise _malformed(rpc, error) from None


def _malformed(rpc: Rpc, why: object) -> Refused:
    return Refused(f"The request '{rpc.method}' is malformed: {why}.")


def _handle(server: Server, rpc: Rpc, values: Sequence[Any], now: float) -> object:
    handlers: Api = Handlers(server, rpc, now)  # mypy checks here that the two agree
    return getattr(handlers, rpc.method)(*values)


def _signature(method: Callable[..., Any]) -> tuple[list[Reader], int]:
    """A reader for each argument, and how many arguments must be given."""
    hints = typing.get_type_hints(method, localns=_LATE_TYPES)
    readers = [reader(hint) for name, hint in hints.items() if name != "return"]
    return readers, len(readers) - len(method.__defaults__ or ())


METHODS = {
    name: _signature(method)
    for name, method in inspect.getmembers(Api, inspect.isfunction)
    if not name.startswith("_")
}
_WRITING: set[str] = set()


def _writes(method: F) -> F:
    """Marks a method that changes the store, and so is refused while that cannot be written."""
    _WRITING.add(method.__name__)
    return method


def _sliced(steps: Steps[T]) -> T:
    """Passes for its result, so that the handler's type is still checked against `Api`."""
    return cast(T, steps)


def _tasks_of(steps: Steps[views.Edited]) -> Steps[int]:
    return (yield from steps)["tasks"]


class Handlers:
    """The methods of `Api`, for one RPC."""

    def __init__(self, server: Server, rpc: Rpc, now: float) -> None:
        self._server, self._state = server, server.state
        self._rpc, self._now = rpc, now

    def ping(self) -> views.ServerInfo:
        return {
            **self._server.info,
            "dropped": self._rpc.peer in self._server.subscriptions.dropped,
        }

    @_writes
    def submit(
        self,
        nonce: str,
        templates: Sequence[Template],
        specs: Sequence[JobSpec],
        older_entries: OlderEntries = (),
    ) -> views.Submitted:
        self._refuse_if_stopping()
        steps = self._state.submissions.submit(nonce, templates, specs, dict(older_entries))
        return _sliced(self._telling_losses(steps))

    @_writes
    def submit_sharing(
        self,
        nonce: str,
        templates: Sequence[Template],
        specs: Sequence[JobSpec],
        environments: Sequence[bytes],
        chosen: Sequence[int],
        older_entries: OlderEntries = (),
    ) -> views.Submitted:
        if len(chosen) != len(templates) or not set(chosen) <= set(range(len(environments))):
            raise Refused("A template names an environment that the submission does not have.")
        self._refuse_if_stopping()
        whole = (
            template._replace(environment=environments[index])
            for template, index in zip(templates, chosen, strict=True)
        )
        steps = self._state.submissions.submit(nonce, whole, specs, dict(older_entries))
        return _sliced(self._telling_losses(steps))

    def _telling_losses(self, steps: Steps[views.Submitted]) -> Steps[views.Submitted]:
        """This submit may have started the server, and then no other command would tell."""
        done = yield from steps
        losses, self._server.untold_losses = self._server.untold_losses, ()
        return {**done, "notes": [*losses, *done["notes"]]}

    @_writes
    def extend(self, job: int, first: int, calls: Sequence[bytes]) -> None:
        self._state.calls.extend(job, first, calls)

    @_writes
    def add_calls(self, batches: Sequence[Batch]) -> list[int]:
        return self._state.calls.add(batches)

    def find_calls(
        self, identities: Sequence[bytes], requests: Sequence[Request]
    ) -> list[EarlierCall | None]:
        return _sliced(self._state.calls.find(identities, requests))

    def take_leases(self, leases: Sequence[str]) -> None:
        self._server.leases.take(self._rpc.peer, checked_leases(leases), self._now)

    @_writes
    def end_leases(self, leases: Sequence[str], is_complete: bool) -> None:
        self._server.leases.end(self._state, checked_leases(leases), is_complete, self._now)

    def select(self, pattern: str) -> list[tuple[int, str]]:
        return _sliced(self._state.lookup.matching(pattern))

    def watch(self, selectors: Sequence[str]) -> list[views.Progress]:
        subscribe = partial(self._server.subscriptions.watch, self._rpc.subscriber)
        return _sliced(jobs.watched(self._state, selectors, subscribe))

    def watch_calls(self, job: int, tasks: Sequence[int]) -> list[views.CallResult]:
        found = self._state.lookup.one(str(job))
        self._server.subscriptions.watch_calls(self._rpc.subscriber, found)
        return _sliced(call_views.ended_among(self._state, found, tasks))

    def call_results(self, calls: Sequence[TaskName]) -> list[views.CallResult]:
        return _sliced(call_views.results_by_name(self._state, calls))

    def jobs(self, selectors: Sequence[str], states: Sequence[str], cursor: int) -> views.JobPage:
        return jobs.jobs_page(self._state, selectors, states, cursor, self._now)

    def tasks(
        self, selector: str, task: int | None, states: Sequence[str], cursor: int
    ) -> views.TaskPage:
        return jobs.tasks_page(self._state, self._state.lookup.one(selector), task, states, cursor)

    def find_jobs(self, text: str, start: int, most: int, backward: bool) -> views.JobPage:
        return search.find_jobs(self._state, text, start, most, backward, self._now)

    def find_tasks(
        self,
        job: int | None,
        worker: int | None,
        text: str,
        start: tuple[int, int],
        most: int,
        backward: bool,
    ) -> views.FoundTasks:
        if job is None:
            return search.find_running(self._state, worker, text, start, most, backward)
        found = self._state.lookup.one(str(job))
        return search.find_tasks(self._state, found, text, start[1], most, backward)

    def reserved(self, jobs: Sequence[int]) -> Sequence[views.UseView | None]:
        return search.reserved(self._state, jobs)

    def output(self, selector: str) -> views.OutputView:
        return jobs.output_view(self._state, self._state.lookup.one(selector))

    def output_attempts(self, selector: str, task: int) -> Sequence[views.AttemptOutput]:
        return output_attempts(self._state, self._state.lookup.one(selector), task)

    def why(self, selector: str, task: int | None) -> views.Explanation:
        found = why.why(self._state, self._state.lookup.one(selector), task, self._now)
        if found["state"] in (WAITING, RUNNING):
            found["details"][:0] = self._hindrances()
        return found

    def show(self, selector: str, task: int | None) -> views.Details:
        return details.details(self._state, self._state.lookup.one(selector), task)

    def locate(self, selector: str, task: int | None, node: int) -> Place:
        return places.locate(self._state, self._state.lookup.one(selector), task, node)

    def attend(self, job: int) -> Place | None:
        found = self._state.lookup.unended.get(job)
        if not (found and found.template.value.pty):
            return None
        self._server.attachments.attend(job, self._rpc.peer, self._now)
        return places.place_of_terminal(self._state, found)

    @_writes
    def cancel(self, targets: Sequence[tuple[str, int | None]]) -> int:
        return _sliced(self._state.canceling.cancel(targets))

    def slurm_jobs(self, choice: Choice, cursor: tuple[int, int]) -> Page:
        return as_slurm.page(self._state, choice, cursor, self._now)

    def signal(self, attempts: Sequence[Attempt], number: int, to: str) -> int:
        return running_scripts.signal(self._state, attempts, number, to)

    def requeue(self, attempts: Sequence[Attempt]) -> int:
        return running_scripts.requeue(self._state, attempts)

    @_writes
    def withdraw(self, job: int, tasks: Sequence[int]) -> list[int]:
        return _sliced(self._state.canceling.withdraw(job, tasks))

    def stored_scripts(
        self, selector: str, brief: bool = False
    ) -> list[tuple[int, str, bytes | None, int]]:
        return _sliced(self._state.reruns.stored_scripts(selector, brief))

    @_writes
    def retry(self, selector: str, bodies: Sequence[tuple[int, bytes | None]] = ()) -> int:
        steps = self._state.reruns.retry([(selector, None)], NO_CHANGES, None, bodies)
        return _sliced(_tasks_of(steps))

    @_writes
    def rerun(
        self,
        targets: Sequence[tuple[str, int | None]],
        changes: Changes,
        downstream: bool | None,
        bodies: Sequence[tuple[int, bytes | None]],
    ) -> views.Edited:
        return _sliced(self._state.reruns.retry(targets, changes, downstream, bodies))

    @_writes
    def modify(
        self, selector: str, allocs: Sequence[str] | None, priority: int | None, time: float | None
    ) -> int:
        changes = Changes(
            allocs=None if allocs is None else tuple(allocs),
            time=None if time is None else (time,),
            priority=priority,
        )
        return _sliced(_tasks_of(self._state.modifying.modify([selector], changes)))

    @_writes
    def change(self, selectors: Sequence[str], changes: Changes) -> views.Edited:
        return _sliced(self._state.modifying.modify(selectors, changes))

    @_writes
    def hold(self, selectors: Sequence[str], is_on: bool) -> views.Edited:
        return _sliced(self._state.modifying.hold(selectors, is_on))

    @_writes
    def forget(self, selectors: Sequence[str], is_repeat: bool = False) -> int:
        forgetting = self._state.forgetting
        # A client of 0.1.0 that gets no answer would send `last` again, for another job.
        if self._rpc.is_legacy:
            return _sliced(forgetting.forget_at_once(selectors, is_repeat or self._rpc.is_repeat))
        steps = forgetting.forget(selectors, is_repeat or self._rpc.is_repeat)
        return _sliced(self._freeing_values(steps))

    def _freeing_values(self, steps: Steps[int]) -> Steps[int]:
        count = yield from steps
        while self._server.leases.is_freeing(self._state):
            yield REST
        return count

    def status(self) -> views.Status:
        found = status.status(self._state, self._server.info, self._now)
        losses = self._server.info.get("losses", ())
        found["warnings"] = [*self._hindrances(), *losses, *found["warnings"]]
        return found

    def report(self) -> views.Report:
        return _sliced(answers.of_allocations(self._state))

    def full_report(self, question: Question) -> Answer:
        return _sliced(answers.to(self._state, question))

    def events(self, cursor: int, wait: bool) -> views.EventPage:
        events = self._state.events
        cursor = events.last if cursor < 0 else min(cursor, events.last)
        if wait and cursor == events.last:
            self._server.subscriptions.poll_events(self._rpc.peer, self._rpc.id, cursor, self._now)
            raise AnsweredLater
        rows, cursor = events.after(cursor)
        return {"rows": rows, "cursor": cursor}

    def workers(self, everything: bool) -> list[views.WorkerView]:
        return supply.worker_views(self._state, everything, self._now)

    @_writes
    def stop_workers(self, ids: Sequence[int] | None) -> int:
        return admin.stop_workers(self._state, ids)

    def queues(self, everything: bool) -> list[views.QueueView]:
        chosen = supply.every_allocation if everything else supply.recent_allocations
        return supply.queue_views(self._state, chosen(self._state), self._now)

    def recipes(self) -> list[views.Recipe]:
        return supply.recipes(self._state)

    def settings(self) -> views.Settings:
        server = self._state.router.config.server
        return {
            "resources": server.resources,
            "notifies": server.notify is not None,
            "default_queue": supply.default_queue(self._state, Request()),
        }

    @_writes
    def load_queues(self, text: str, path: str | None) -> list[str]:
        self._server.load_queues(text, path, self._now)
        return list(self._state.supply.queues)

    @_writes
    def pause_queue(self, name: str) -> None:
        self._state.allocator.pause(admin.queue_named(self._state, name).name)

    @_writes
    def resume_queue(self, name: str) -> None:
        admin.resume_queue(self._state, name)

    def check_queue(self, name: str) -> views.QueueCheck:
        order = admin.order_to_check(self._state, name)
        self._server.client_effects.append(CheckSizes(self._rpc, order))
        raise AnsweredLater

    @_writes
    def test_queue(
        self, name: str, nodes: int | None = None, repeat_after: int | None = None
    ) -> views.AllocationView:
        self._refuse_if_stopping()
        allocation = admin.test_queue(self._state, name, nodes, repeat_after, self._now)
        return supply.allocation_view(allocation)

    def tested_allocation(self, target: str) -> views.TestedAllocation:
        return admin.tested_allocation(self._state, target)

    @_writes
    def cancel_allocations(self, target: str) -> list[str]:
        return admin.cancel_allocations(self._state, target, self._now)

    def allocation_logs(self, target: str) -> tuple[str, str]:
        found = admin.allocations_named(self._state, target)
        if not found:
            raise Refused(f"Queue {target} has bought no allocation yet. See `pq alloc list`.")
        started = [each for each in found if each.started is not None or not each.is_live]
        self._server.client_effects.append(FetchLogs(self._rpc, (started or found)[-1].order))
        raise AnsweredLater

    def relay_output(self, operations: Any) -> Any:
        self._server.client_effects.append(Relay(self._rpc, operations))
        raise AnsweredLater

    def relay_values(self, operation: Any) -> Any:
        self._server.client_effects.append(RelayValues(self._rpc, operation))
        raise AnsweredLater

    def stop(self, force: bool) -> None:
        running = self._state.lifecycle.totals.running_tasks
        if running and not force and not self._server.is_stopping:
            raise Refused(
                f"{counted(running, 'task')} would be cut short, to run again at the next start. "
                "Use --force for that, or `pq server restart`, which disturbs no task."
            )
        self._server.stop(self._now)

    def leave(self) -> None:
        self._refuse_if_stopping()
        self._server.leave()

    def _hindrances(self) -> list[str]:
        """What the server's host denies it."""
        server = self._server
        found = (server.trouble or server.shortage, *server.info.get("warnings", ()))
        return list(filter(None, found))

    def _refuse_if_stopping(self) -> None:
        if self._server.is_stopping:
            raise ServerUnavailable("The server is stopping. Try again once it has.")
