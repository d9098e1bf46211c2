"""`Client` and `Job`."""

from __future__ import annotations

import queue
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pilot.upgraded import refuse_if_upgraded

refuse_if_upgraded()  # a program may import this module long after the rest
# ruff: noqa: E402

# The imports marked F401 are otherwise made when first needed, which may be after an upgrade.
from autoalloc.backends import environment  # noqa: F401
from pilot.client import edits, launch  # noqa: F401
from pilot.client.background import log
from pilot.client.edits import Limits, Modifications
from pilot.client.events import EventFeed
from pilot.client.executor import Executor
from pilot.client.explanation import laid_out
from pilot.client.follower import News, Wait, seconds_of
from pilot.client.graph import Description, collector_paused, gather
from pilot.client.keywords import (
    Command,
    ExecutorOptions,
    JobOrId,
    Names,
    Path,
    SubmitOptions,
    Timeout,
    Word,
)
from pilot.client.packing import Value
from pilot.client.queue_source import text_and_path
from pilot.client.records import Queue, Task, Worker, record
from pilot.client.results import result_of, wait_for
from pilot.client.session import Session
from pilot.client.submission import Submission
from pilot.client.unread_directives import warn_of_unread_directives
from pilot.model import entries, values  # noqa: F401
from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import FINISHED, STATES
from pilot.model.options import hints
from pilot.model.selectors import is_pattern, selectors_of
from pilot.model.slurm_ids import is_slurm_id
from pilot.output.attempt_reader import read_attempts
from pilot.protocol.rpc import list_jobs, list_tasks
from pilot.protocol.views import Edited, JobView, Progress

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")


class Job:
    """A handle on one submission. It can be pickled, and equals any other handle on that job."""

    __slots__ = ("_finished", "_id", "_name", "_session")

    def __init__(self, session: Session, id: int, name: str, finished: bool = False) -> None:
        self._session = session
        self._id = id
        self._name = name
        self._finished = finished  # the one state that no retry can change

    @property
    def id(self) -> int:
        return self._id

    @property
    def name(self) -> str:
        return self._name

    @property
    def key(self) -> str | None:
        """The `key` that it was submitted with. This asks the server."""
        return next(list_jobs(self._session.api, (str(self._id),)))["key"]

    @property
    def state(self) -> str:
        """As it is now: `waiting`, `running`, `finished`, `failed` or `canceled`."""
        if self._finished:
            return FINISHED
        view = next(list_jobs(self._session.api, (str(self._id),)))
        self._finished = _is_final(view)
        return view["state"]

    def wait(self, timeout: Timeout = None) -> str:
        """The state in which the job ended. Raises `TimedOut` after `timeout` seconds."""
        (row,) = _ended(self._session, Wait((self._id,), timeout))
        return row.state

    def tasks(self, state: Names | None = None) -> list[Task]:
        """Its tasks, or those in the given states."""
        views = list_tasks(self._session.api, str(self._id), None, _states(state))
        return [record(Task, view) for view in views]

    def result(self, task: int | str | None = None, timeout: Timeout = None) -> Any:
        """What one of its function calls returned, or else raises as that call's future does.

        `task` is a number or a future's `task`. It waits for a call that has yet to end.
        """
        return result_of(self._session, self._id, self._call(task), seconds_of(timeout))

    def _has_ended(self, task: int | str | None, timeout: float) -> bool:
        return wait_for(self._session, self._id, self._call(task), timeout) is not None

    def _call(self, task: int | str | None) -> int:
        view = next(list_jobs(self._session.api, (str(self._id),)))
        count = sum(view["tasks"].values())
        if view["command"]:
            raise Refused(f"Job {self._id} runs a command, which returns no value. See its logs.")
        if isinstance(task, str):
            task = task.removeprefix(f"{self._id}.")
        if (number := _task_id(task)) is None and count > 1:
            raise Refused(f"Job {self._id} has {count:,} calls. Name one, as in `result(0)`.")
        if (number or 0) >= count:
            raise Refused(f"Job {self._id} has no task {number}. See `pq tasks {self._id}`.")
        return number or 0

    def logs(
        self, task: int | None = None, *, stderr: bool = False, attempt: int | None = None
    ) -> str:
        """What the job or one task has written so far, in all attempts or in one."""
        view = self._session.api.output(str(self._id))
        api = self._session.api
        pieces = read_attempts(api, view, _task_id(task), stderr=stderr, attempt=attempt)
        return b"".join(data for _, data in pieces).decode(errors="replace")

    def why(self, task: int | None = None) -> str:
        """Why the job or one task waits or failed, and what would change that."""
        return laid_out(self._session.api.why(str(self._id), _task_id(task)))

    def cancel(self, task: int | None = None) -> int:
        """Cancels the job or one task. Returns how many tasks were waiting or running."""
        return self._session.api.cancel([(str(self._id), _task_id(task))])

    def retry(
        self, task: int | None = None, *, downstream: bool = False, **limits: Unpack[Limits]
    ) -> int:
        """Like `pq retry`, for the job or one task. Returns how many tasks will run again."""
        changes = edits.read_changes(limits, edits.LIMITS)
        target = (str(self._id), _task_id(task))
        # Counting what is downstream would look at all later jobs, in each call of a loop.
        return _told(edits.retry(self._session.api, [target], changes, bool(downstream) or None))

    def modify(self, **options: Unpack[Modifications]) -> int:
        """Like `pq modify`. Returns how many waiting or running tasks were changed."""
        return _told(edits.modify(self._session.api, [str(self._id)], edits.read_changes(options)))

    def hold(self) -> None:
        """Nothing more of it starts until `release`. What runs goes on."""
        _told(self._session.api.hold([str(self._id)], True))

    def release(self) -> None:
        _told(self._session.api.hold([str(self._id)], False))

    def __repr__(self) -> str:
        return f"<Job {self._id} {self._name!r}>"

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Job)
            and self._id == other._id
            and self._session.folder.path == other._session.folder.path
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self._session, self._id, self._name)


class Client:
    """Talks to the server of `dir` (default: `$PQ_DIR`, else `~/.pq`), starting one if need be.

    Any number of threads may share it. Closing it leaves the server and all jobs running.
    """

    def __init__(self, dir: Path | None = None) -> None:
        self._session = Session(dir)
        self._session.open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client(dir={self._session.folder.path!r})"

    def close(self) -> None:
        """Ends its connections. A wait in another thread raises `PilotError`."""
        self._session.close()

    def submit(self, command: Command, **options: Unpack[SubmitOptions]) -> Job:
        """Like `pq submit`, with the options as keywords. Returns once the job is on disk."""
        submission = Submission(self._session)
        submission.add(command, options)
        warn_of_unread_directives(submission)
        return self._send(submission)[0]

    def submit_script(self, path: Path, *arguments: Word, **options: Unpack[SubmitOptions]) -> Job:
        """Like `submit`, and reads the script's #PQ, #SBATCH and #PBS lines. Keywords win."""
        from pilot.client.script_job import submission_of_script

        return self._send(submission_of_script(self._session, (path, *arguments), options))[0]

    def submit_many(
        self, jobs: Iterable[Description], **options: Unpack[SubmitOptions]
    ) -> list[Job]:
        """Submits all of these jobs in one call, or none of them.

        Each is a command, or a dict of `command` and options, whose `after` and `after_any` may
        hold earlier dicts of the list. The keywords apply to jobs that do not set them.
        """
        with collector_paused(isinstance(jobs, list | tuple)):  # a generator may make garbage
            return self._send(gather(self._session, jobs, options))

    def executor(self, **options: Unpack[ExecutorOptions]) -> Executor:
        """Runs function calls as tasks, each with these options."""
        return Executor(self._session, options)

    def put(self, value: T) -> Value[T]:
        """Stores an object once, for any number of calls, until the returned handle is dropped."""
        leases = self._session.leases
        lease = leases.take()
        try:
            handle = Value(self._session, lease, value)
        except BaseException:
            leases.end_soon([lease])
            raise
        weakref.finalize(handle, leases.end_soon, [lease])
        return handle

    def job(self, id: int | str) -> Job:
        """Picks up a job by its id, or `"last"`."""
        selector = "last" if id == "last" else str(values.job_id(id))
        for view in list_jobs(self._session.api, (selector,)):
            return self._job_of(view)
        raise Refused("There are no jobs yet.")

    def jobs(
        self, among: str | Iterable[JobOrId] | None = None, *, state: Names | None = None
    ) -> list[Job]:
        """All jobs or those `among` these that still exist, in any state or the given ones.

        `among` may also be `"@CAMPAIGN"` or `"name:PATTERN"`, which must match some job.
        """
        selectors = ["all"]
        if isinstance(among, str) and is_pattern(among):
            selectors = [among]
        elif among is not None:
            selectors = selectors_of(self._own_ids(values.several(among)))
        views = list_jobs(self._session.api, selectors, _states(state)) if selectors else ()
        return list(map(self._job_of, views))

    def as_completed(self, jobs: Iterable[JobOrId], timeout: Timeout = None) -> Iterator[Job]:
        """Yields each job once, when it ends. Raises `TimedOut` after `timeout` seconds in all."""
        by_id = self._by_id(jobs)
        return (_noted(by_id[row.job], row) for row in _ended(self._session, Wait(by_id, timeout)))

    def events(self, follow: bool = False) -> Iterator[dict[str, Any]]:
        """What has happened, oldest first, as in `pq events`. With `follow` it never ends."""
        feed = EventFeed(self._session.folder, follow)
        while (events := feed.read()) is not None:
            yield from events

    def workers(self, all: bool = False) -> list[Worker]:
        """The live workers; with `all`, the lost and stopped ones too."""
        return [record(Worker, view) for view in self._session.api.workers(bool(all))]

    def queues(self) -> list[Queue]:
        """The queues, with their live and latest allocations."""
        return [record(Queue, view) for view in self._session.api.queues(False)]

    def load_queues(self, source: Path | Mapping[str, Any]) -> None:
        """Like `pq alloc load`, from a file or from a mapping with a file's structure."""
        self._session.starting_api.load_queues(*text_and_path(source))

    def _send(self, submission: Submission) -> list[Job]:
        if not submission.specs:
            return []
        with collector_paused(len(submission.specs) > 1):
            done = submission.send()
            pairs = zip(done["jobs"], submission.specs, strict=True)
            jobs = [Job(self._session, job, spec.name) for job, spec in pairs]
        for note in (*hints(submission.specs[0]), *done["notes"]):
            log.warning("pq: %s", note)
        return jobs

    def _job_of(self, view: JobView) -> Job:
        return Job(self._session, view["id"], view["name"], _is_final(view))

    def _own_ids(self, jobs: Iterable[JobOrId]) -> set[int]:
        """With pq's ids in place of any that `pq as-slurm` has printed."""
        return {self.job(n).id if is_slurm_id(n) else n for n in map(values.job_id, jobs)}

    def _by_id(self, jobs: Iterable[JobOrId]) -> dict[int, Job]:
        given = values.several(jobs)
        found = {job.id: job for job in given if isinstance(job, Job)}
        if ids := self._own_ids(job for job in given if not isinstance(job, Job)):
            found = {job.id: job for job in self.jobs(ids)} | found
            if missing := ids - found.keys():
                raise Refused(f"There is no job {min(missing)}. See `pq jobs`.")
        for job in found.values():
            if job._session.folder.path != self._session.folder.path:
                raise Refused(f"Job {job.id} belongs to {job._session.folder.path}. Ask there.")
        return found


def _ended(session: Session, wait: Wait) -> Iterator[Progress]:
    if not wait.unended:
        return
    inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
    with session.follower().listen(wait.unended, inbox.put):
        while wait.unended:
            try:
                news = inbox.get(timeout=wait.seconds_left())
            except queue.Empty:
                raise wait.timed_out() from None
            yield from wait.take(news)


def _told(done: Edited) -> int:
    for note in done["notes"]:
        log.warning("pq: %s", note)
    return done["tasks"]


def _noted(job: Job, row: Progress) -> Job:
    job._finished = row.state == FINISHED
    return job


def _is_final(view: JobView) -> bool:
    """True if the job can never change again. A job of function calls may always get more."""
    return view["state"] == FINISHED and bool(view["command"])


def _task_id(task: int | str | None) -> int | None:
    try:
        return None if task is None else values.task_id(task)
    except Refused as error:
        raise Refused(f"task: {error}") from None


def _states(given: Names | None) -> tuple[str, ...]:
    states = () if given is None else values.names(given)
    for state in states:
        if state not in STATES:
            hint = did_you_mean(state, STATES)
            raise Refused(f"'{state}' is not one of {', '.join(STATES)}.{hint}")
    return states
