"""`AsyncClient` and `AsyncJob`: the blocking ones, off the event loop. Waiting takes no thread."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from pilot.upgraded import refuse_if_upgraded

refuse_if_upgraded()  # a program may import this module long after the rest
# ruff: noqa: E402

from pilot.client.blocking import Client, Job
from pilot.client.edits import Limits, Modifications
from pilot.client.events import EventFeed
from pilot.client.executor import Executor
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
from pilot.client.records import Queue, Task, Worker
from pilot.client.session import Session
from pilot.client.submission import Submission
from pilot.client.unread_directives import warn_of_unread_directives
from pilot.model import values
from pilot.protocol.views import Progress

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

T = TypeVar("T")

_STRETCH = 2.0


class AsyncJob:
    """A `Job` whose `state` and methods are awaited."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def id(self) -> int:
        return self._job.id

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def key(self) -> Awaitable[str | None]:
        return asyncio.to_thread(lambda: self._job.key)

    @property
    def state(self) -> Awaitable[str]:
        return asyncio.to_thread(lambda: self._job.state)

    async def wait(self, timeout: Timeout = None) -> str:
        (row,) = [row async for row in _ended(self._job._session, Wait((self.id,), timeout))]
        return row.state

    async def tasks(self, state: Names | None = None) -> list[Task]:
        return await asyncio.to_thread(self._job.tasks, state)

    async def result(self, task: int | str | None = None, timeout: Timeout = None) -> Any:
        """It waits in short stretches, since a thread cannot be canceled."""
        seconds = seconds_of(timeout)
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while (left := deadline - time.monotonic()) > _STRETCH:
            if await asyncio.to_thread(self._job._has_ended, task, _STRETCH):
                break
        return await asyncio.to_thread(self._job.result, task, max(left, 0))

    async def logs(
        self, task: int | None = None, *, stderr: bool = False, attempt: int | None = None
    ) -> str:
        return await asyncio.to_thread(self._job.logs, task, stderr=stderr, attempt=attempt)

    async def why(self, task: int | None = None) -> str:
        return await asyncio.to_thread(self._job.why, task)

    async def cancel(self, task: int | None = None) -> int:
        return await asyncio.to_thread(self._job.cancel, task)

    async def retry(
        self, task: int | None = None, *, downstream: bool = False, **limits: Unpack[Limits]
    ) -> int:
        return await asyncio.to_thread(self._job.retry, task, downstream=downstream, **limits)

    async def modify(self, **options: Unpack[Modifications]) -> int:
        return await asyncio.to_thread(self._job.modify, **options)

    async def hold(self) -> None:
        await asyncio.to_thread(self._job.hold)

    async def release(self) -> None:
        await asyncio.to_thread(self._job.release)

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id} {self.name!r}>"

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AsyncJob) and self._job == other._job

    def __reduce__(self) -> tuple[Any, ...]:
        return AsyncJob, (self._job,)


class AsyncClient:
    """A `Client` for asyncio. It connects, and starts a server if need be, when first awaited."""

    def __init__(self, dir: Path | None = None) -> None:
        self._session = Session(dir)
        self._client = Client.__new__(Client)  # its constructor would block
        self._client._session = self._session
        self._opened = False

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"Async{self._client!r}"

    async def close(self) -> None:
        self._client.close()

    async def submit(self, command: Command, **options: Unpack[SubmitOptions]) -> AsyncJob:
        # Read here, before other coroutines can change the arguments or the environment.
        submission = Submission(self._session)
        submission.add(command, options)
        warn_of_unread_directives(submission)
        return AsyncJob((await self._off_loop(self._client._send, submission))[0])

    async def submit_script(
        self, path: Path, *arguments: Word, **options: Unpack[SubmitOptions]
    ) -> AsyncJob:
        from pilot.client.script_job import submission_of_script

        submission = submission_of_script(self._session, (path, *arguments), options)
        return AsyncJob((await self._off_loop(self._client._send, submission))[0])

    async def submit_many(
        self, jobs: Iterable[Description], **options: Unpack[SubmitOptions]
    ) -> list[AsyncJob]:
        with collector_paused(isinstance(jobs, list | tuple)):
            submission = gather(self._session, jobs, options)
        return list(map(AsyncJob, await self._off_loop(self._client._send, submission)))

    def executor(self, **options: Unpack[ExecutorOptions]) -> Executor:
        """For `loop.run_in_executor`."""
        return self._client.executor(**options)

    async def put(self, value: T) -> Value[T]:
        return await self._off_loop(self._client.put, value)

    async def job(self, id: int | str) -> AsyncJob:
        return AsyncJob(await self._off_loop(self._client.job, id))

    async def jobs(
        self, among: str | Iterable[JobOrId] | None = None, *, state: Names | None = None
    ) -> list[AsyncJob]:
        return list(map(AsyncJob, await self._off_loop(self._client.jobs, among, state=state)))

    async def as_completed(
        self, jobs: Iterable[JobOrId], timeout: Timeout = None
    ) -> AsyncIterator[AsyncJob]:
        given = values.several(jobs)
        mine = {job.id: job for job in given if isinstance(job, AsyncJob)}
        inner = [job._job if isinstance(job, AsyncJob) else job for job in given]
        by_id = await self._off_loop(self._client._by_id, inner)
        async with contextlib.aclosing(_ended(self._session, Wait(by_id, timeout))) as rows:
            async for row in rows:
                yield mine.get(row.job) or AsyncJob(by_id[row.job])

    async def events(self, follow: bool = False) -> AsyncIterator[dict[str, Any]]:
        feed = EventFeed(self._session.folder, follow)
        while (events := await self._off_loop(feed.read)) is not None:
            for event in events:
                yield event

    async def workers(self, all: bool = False) -> list[Worker]:
        return await self._off_loop(self._client.workers, all)

    async def queues(self) -> list[Queue]:
        return await self._off_loop(self._client.queues)

    async def load_queues(self, source: Path | Mapping[str, Any]) -> None:
        await self._off_loop(self._client.load_queues, source)

    async def _open(self) -> None:
        if not self._opened:
            await asyncio.to_thread(self._session.open)
            self._opened = True

    async def _off_loop(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        await self._open()
        return await asyncio.to_thread(function, *arguments, **keywords)


async def _ended(session: Session, wait: Wait) -> AsyncGenerator[Progress, None]:
    if not wait.unended:
        return
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[News] = asyncio.Queue()

    def tell(news: News) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(inbox.put_nowait, news)

    with session.follower().listen(wait.unended, tell):
        while wait.unended:
            try:
                patience = wait.seconds_left() if inbox.empty() else None
                news = await asyncio.wait_for(inbox.get(), patience)
            except asyncio.TimeoutError:
                raise wait.timed_out() from None
            for row in wait.take(news):
                yield row
