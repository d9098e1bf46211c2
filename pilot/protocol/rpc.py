"""The requests (RPCs) that clients make of the server, and a typed way to make them.

On the wire an RPC is a method's name and its arguments in order. The names and the order are part
of the protocol, so a new argument goes last and has a default. Lists arrive as tuples.

A *selector* is `"3"`, `"3-7"`, `"last"` or `"all"`. A single id that does not exist is refused,
while a range skips its gaps. A *cursor* starts at 0, and each page gives the next one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from pilot.model.changes import Changes
from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.model.selectors import is_pattern, selectors_of
from pilot.protocol import schema, views

if TYPE_CHECKING:  # or every command would import it
    from pilot.protocol.as_slurm import Choice, Page
    from pilot.protocol.calls import Batch, EarlierCall
    from pilot.protocol.report import Answer, Question

# The topics of pushes. They stop when the connection is lost, or `ServerInfo.dropped` is true.
PROGRESS = "progress"  # `Progress` rows: at once when a job ends, else a few times a second
RESULTS = "results"  # a job's id, and `CallResult` rows
PROBE = "probe"  # nothing; it shows the server whether the holder of a lease is still there

Send = Callable[..., Any]  # takes a method's name and its arguments, and returns the answer

# Indexes of specs, with their entries as 0.1.0 read them: to match the keys that it stored.
OlderEntries = Sequence[tuple[int, tuple[str, ...]]]

Attempt = tuple[int, int, int]  # a job's id, a task's, and the number of its attempt


class Place(NamedTuple):
    """One node of a running task."""

    job: int
    task: int
    attempt: int
    run: int
    worker: int
    host: str
    name: str  # as the user would type it
    patience: float  # the seconds of silence after which either end gives the other up


class Api(Protocol):
    """The server implements this. All but a retry and a signal is safe to repeat; see `edits`."""

    def ping(self) -> views.ServerInfo:
        """Which server this is."""

    def submit(
        self,
        nonce: str,
        templates: Sequence[Template],
        specs: Sequence[JobSpec],
        older_entries: OlderEntries = (),
    ) -> views.Submitted:
        """Accepts all of the jobs or none. A nonce that is repeated gets the same ids again."""

    def submit_sharing(
        self,
        nonce: str,
        templates: Sequence[Template],
        specs: Sequence[JobSpec],
        environments: Sequence[bytes],
        chosen: Sequence[int],
        older_entries: OlderEntries = (),
    ) -> views.Submitted:
        """`submit`, with each environment sent once. `chosen` has an index for each template."""

    def extend(self, job: int, first: int, calls: Sequence[bytes]) -> None:
        """Adds calls to a job without a lease, ended or not, as the tasks from `first` on."""

    def add_calls(self, batches: Sequence[Batch]) -> Sequence[int]:
        """Takes all of them, or else none, and returns the jobs that are no longer open."""

    def find_calls(
        self, identities: Sequence[bytes], requests: Sequence[Request]
    ) -> Sequence[EarlierCall | None]:
        """For each identity, a call that can stand for a new one with these requests."""

    def take_leases(self, leases: Sequence[str]) -> None:
        """They last as long as this connection, or the next one that takes them."""

    def end_leases(self, leases: Sequence[str], is_complete: bool) -> None:
        """Closes their jobs. Without `is_complete`, calls are missing and those cannot finish."""

    def select(self, pattern: str) -> Sequence[tuple[int, str]]:
        """The id and state of each job that `@CAMPAIGN` or `name:PATTERN` names, or a refusal."""

    def watch(self, selectors: Sequence[str]) -> Sequence[views.Progress]:
        """How these jobs stand now. `PROGRESS` is then pushed for each until it ends."""

    def watch_calls(self, job: int, tasks: Sequence[int]) -> Sequence[views.CallResult]:
        """The results of those of these calls that have ended. Later `RESULTS` are pushed."""

    def call_results(self, calls: Sequence[tuple[int, int]]) -> Sequence[views.CallResult]:
        """How these calls stand, in order. It may answer only the first few, to bound its size.

        One that has not ended is `waiting`. One whose job is forgotten is refused.
        """

    def jobs(self, selectors: Sequence[str], states: Sequence[str], cursor: int) -> views.JobPage:
        """No states means any state."""

    def tasks(
        self, selector: str, task: int | None, states: Sequence[str], cursor: int
    ) -> views.TaskPage:
        """One job's tasks, or one of them."""

    def find_jobs(self, text: str, start: int, most: int, backward: bool) -> views.JobPage:
        """The jobs that match a `Search`, from the id `start` up or down."""

    def find_tasks(
        self,
        job: int | None,
        worker: int | None,
        text: str,
        start: tuple[int, int],
        most: int,
        backward: bool,
    ) -> views.FoundTasks:
        """Likewise, among a job's tasks. Without a job, among those that run, maybe on a worker."""

    def reserved(self, jobs: Sequence[int]) -> Sequence[views.UseView | None]:
        """What the running tasks of each job have reserved."""

    def output(self, selector: str) -> views.OutputView:
        """Where a job's output goes."""

    def output_attempts(self, selector: str, task: int) -> Sequence[views.AttemptOutput]:
        """Where each attempt of a task wrote its output."""

    def why(self, selector: str, task: int | None) -> views.Explanation:
        """Why a job or task waits, or how it ended."""

    def show(self, selector: str, task: int | None) -> views.Details:
        """All about a job or task. A job of one task stands for that."""

    def locate(self, selector: str, task: int | None, node: int) -> Place:
        """Where `pq exec` is to go. No task means the job's only running one."""

    def attend(self, job: int) -> Place | None:
        """Where a job with `--pty` runs, if it does. It is canceled if this RPC stops coming."""

    def cancel(self, targets: Sequence[tuple[str, int | None]]) -> int:
        """A target is a selector and maybe a task. Returns how many tasks were canceled."""

    def slurm_jobs(self, choice: Choice, cursor: tuple[int, int]) -> Page:
        """The jobs of Slurm scripts. The first cursor is (0, 0)."""

    def signal(self, attempts: Sequence[Attempt], number: int, to: str) -> int:
        """Returns how many of them still ran. A repeat sends the signal again."""

    def requeue(self, attempts: Sequence[Attempt]) -> int:
        """Has them ended and run again. Repeat it until it returns 0: none runs any more."""

    def withdraw(self, job: int, tasks: Sequence[int]) -> Sequence[int]:
        """Cancels those of these tasks that no worker holds, and returns their ids."""

    def stored_scripts(
        self, selector: str, brief: bool = False
    ) -> Sequence[tuple[int, str, bytes | None, int]]:
        """Of the jobs that `retry` would change: id, script's path, its body, and waiting tasks.

        With `brief`, a body is None if it equals the one before.
        """

    def retry(self, selector: str, bodies: Sequence[tuple[int, bytes | None]] = ()) -> int:
        """Gives these jobs' scripts new bodies. Returns how many tasks wait again.

        A server that knows `brief` also takes None, for the body before.
        """

    def modify(
        self, selector: str, allocs: Sequence[str] | None, priority: int | None, time: float | None
    ) -> int:
        """None keeps an option as it is. Returns how many tasks were changed."""

    def rerun(
        self,
        targets: Sequence[tuple[str, int | None]],
        changes: Changes,
        downstream: bool | None,
        bodies: Sequence[tuple[int, bytes | None]],
    ) -> views.Edited:
        """`retry`, with the targets of `cancel`. The changes are for the retried tasks alone.

        What is downstream is revived if `downstream` is True, and counted if it is False.
        """

    def change(self, selectors: Sequence[str], changes: Changes) -> views.Edited:
        """`modify`, with all of its options."""

    def hold(self, selectors: Sequence[str], is_on: bool) -> views.Edited:
        """Holds or releases the jobs."""

    def forget(self, selectors: Sequence[str], is_repeat: bool = False) -> int:
        """Returns how many jobs were dropped, once their room is free.

        In a repeat, an id whose job is gone counts as dropped.
        """

    def status(self) -> views.Status:
        """All that `pq status` shows."""

    def report(self) -> views.Report:
        """What each queue's allocations have cost. Older clients ask this."""

    def full_report(self, question: Question) -> Answer:
        """All that `pq report` shows."""

    def events(self, cursor: int, wait: bool) -> views.EventPage:
        """A cursor of -1 means from now on. With `wait`, the answer may take 5 s."""

    def workers(self, everything: bool) -> Sequence[views.WorkerView]:
        """The live workers; with `everything`, also those that are gone."""

    def stop_workers(self, ids: Sequence[int] | None) -> int:
        """None means all. Returns how many were told to stop."""

    def queues(self, everything: bool) -> Sequence[views.QueueView]:
        """With their live and latest allocations; with `everything`, with all of them."""

    def recipes(self) -> Sequence[views.Recipe]:
        """The queues' definitions, in the file's order."""

    def settings(self) -> views.Settings:
        """What a batch script's licences and mail can mean on this server."""

    def load_queues(self, text: str, path: str | None) -> Sequence[str]:
        """Takes a queue file's text and absolute path, and returns the queues' names."""

    def pause_queue(self, name: str) -> None:
        """Stops it from buying."""

    def resume_queue(self, name: str) -> None:
        """Lets it buy again, and uses the nodes that it had set aside."""

    def check_queue(self, name: str) -> views.QueueCheck:
        """Asks the site about the queue's real walltime at each size, and buys nothing."""

    def test_queue(
        self, name: str, nodes: int | None = None, repeat_after: int | None = None
    ) -> views.AllocationView:
        """Buys a short allocation, which takes only jobs that are pinned to its id.

        Its size is by default the smallest. A repeat gives `QueueCheck.last_number`, and gets the
        test allocation that has been bought since then, if there is one.
        """

    def tested_allocation(self, target: str) -> views.TestedAllocation:
        """What `NAME.N` should have, and what its live workers do have."""

    def cancel_allocations(self, target: str) -> Sequence[str]:
        """The target is `NAME` or `NAME.N`. Returns the ids of those that were canceled."""

    def allocation_logs(self, target: str) -> tuple[str, str]:
        """The id and the logs of `NAME.N`, or of the latest allocation of `NAME`."""

    def relay_output(self, operations: Any) -> Any:
        """From a worker that lacks a job's folder; see `pilot.output.relay.receive`."""

    def relay_values(self, operation: Any) -> Any:
        """From a host that lacks the server's folder; see `pilot.values.relay.receive`."""

    def stop(self, force: bool) -> None:
        """The server then ends its workers and allocations, and gives up the folder."""

    def leave(self) -> None:
        """The server gives up the folder, and disturbs nothing."""


def api(send: Send) -> Api:
    """The server's methods, each of which goes through `send`."""
    return cast(Api, _Proxy(send))


def resolved(server: Api, selectors: Iterable[str]) -> list[str]:
    """The selectors, with ranges of ids in place of each pattern."""
    found = []
    for each in selectors:
        found += selectors_of(job for job, _ in server.select(each)) if is_pattern(each) else [each]
    return found


def matched(
    server: Api, selectors: Iterable[str], states: Sequence[str]
) -> tuple[list[str], list[int]]:
    """The selectors without patterns, and the jobs in these states that the patterns name."""
    plain, jobs = [], list[int]()
    for each in selectors:
        if is_pattern(each):
            jobs += (job for job, state in server.select(each) if state in states)
        else:
            plain.append(each)
    return [*plain, *selectors_of(jobs)], jobs


def list_jobs(
    server: Api, selectors: Sequence[str], states: Sequence[str] = ()
) -> Iterator[views.JobView]:
    """It takes patterns too."""
    selectors = resolved(server, selectors)
    cursor: int | None = 0
    while cursor is not None:
        page = server.jobs(selectors, states, cursor)
        yield from page["rows"]
        cursor = page["cursor"]


def list_tasks(
    server: Api, selector: str, task: int | None = None, states: Sequence[str] = ()
) -> Iterator[views.TaskView]:
    cursor: int | None = 0
    while cursor is not None:
        page = server.tasks(selector, task, states, cursor)
        yield from page["rows"]
        cursor = page["cursor"]


# All other answers are plain.
_ROWS = {"watch": views.Progress, "watch_calls": views.CallResult, "call_results": views.CallResult}


class _Proxy:
    __slots__ = ("_send",)

    def __init__(self, send: Send) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        code = getattr(Api, method).__code__

        def invoke(*arguments: object, **keywords: object) -> Any:
            later = code.co_varnames[1 + len(arguments) :][: len(keywords)]
            value = self._send(method, *arguments, *(keywords[name] for name in later))
            return schema.trusted_rows(_ROWS[method], value) if method in _ROWS else value

        return invoke
