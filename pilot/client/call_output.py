"""Shows what calls print on the program's own stdout and stderr, for `show_output=True`."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from pilot.client.background import log
from pilot.client.channel import Channel
from pilot.client.session import Session
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import DISCARD, RUNNING, Template
from pilot.output import paths
from pilot.output.live import LiveOutput, SharedFiles, Source
from pilot.protocol.rpc import Api, list_tasks
from pilot.protocol.views import TaskView

T = TypeVar("T")

_PAUSE = 0.1
_REST_PER_PASS = 10  # with many jobs or a slow disk, looking takes at most a tenth of the time
_SERVER_SECONDS = 2.0
_ABSENT_SECONDS = 1.0  # for which a server that did not answer is left alone
_LAG_SECONDS = 5.0  # a network file system may show an index before its data
_LONGEST_LINE = 1 << 20


def refuse_discarded_output(template: Template) -> None:
    for name, given in (("stdout", template.stdout), ("stderr", template.stderr)):
        if given in (DISCARD, os.devnull):
            raise Refused(
                f"show_output reads the calls' output from its files, but {name}='{given}' "
                f"discards it. Leave out {name} or show_output."
            )


class CallOutput:
    """One thread and at most one connection, for any number of jobs. No method raises."""

    def __init__(self, session: Session) -> None:
        self._channel = Channel(session.folder)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the garbage collector may call `close`
        self._jobs: dict[int, LiveOutput | None] = {}  # None until the server has described it
        self._shared = SharedFiles()
        self._lines = _Lines()
        self._joined: set[int] = set()
        self._warned: set[int] = set()
        self._absent_until = 0.0
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def expect(self, template: Template, name: str) -> None:
        """Before a job is made. Afterwards, what a file held could not be told from its output."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            for pattern in filter(None, (template.stdout, template.stderr)):
                self._shared.skip_older_output(pattern, template.cwd, name)

    def follow(self, job: int, is_joined: bool = False) -> None:
        """Of a job that an earlier run has made, only what is printed from now on is shown."""
        with self._lock, self._guarded(job):
            if job in self._jobs or self._closed.is_set():
                return
            self._jobs[job] = None
            if is_joined:
                self._joined.add(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="pq-output", daemon=True)
                self._thread.start()
            self._output_of(job)

    def ended(self, job: int, *tasks: int) -> None:
        """Returns once all output of these calls is shown. Several cost hardly more than one."""
        with self._lock, self._guarded(job):
            if job not in self._jobs or not (output := self._output_of(job, is_urgent=True)):
                return
            deadline = time.monotonic() + _LAG_SECONDS
            self._show(output, tasks)
            while output.lags(tasks) and time.monotonic() < deadline:
                time.sleep(_PAUSE)
                self._show(output, tasks)
            for source in output.sources_of(tasks):
                self._lines.finish(source)

    def close(self) -> None:
        """Shows what is left."""
        if self._pid != os.getpid() or self._closed.is_set():
            return
        self._closed.set()
        self._look()
        with self._lock:
            self._jobs.clear()
            self._lines.finish_all()
            self._channel.close()

    def _run(self) -> None:
        pause = _PAUSE
        while not self._closed.wait(pause):
            began = time.monotonic()
            self._look()
            pause = min(max(_PAUSE, (time.monotonic() - began) * _REST_PER_PASS), 5.0)

    def _look(self) -> None:
        for job in list(self._jobs):
            with self._lock, self._guarded(job):
                if job in self._jobs and (output := self._output_of(job)):
                    self._show(output, None)

    def _show(self, output: LiveOutput, ended: Sequence[int] | None) -> None:
        for source, attempt, data in output.read(ended):
            self._lines.add(source, attempt, data)

    def _output_of(self, job: int, is_urgent: bool = False) -> LiveOutput | None:
        if self._jobs[job] is None:
            if is_urgent:
                self._absent_until = 0.0
            if view := self._ask(lambda server: server.output(str(job))):
                output = LiveOutput(view, self._shared, partial(self._tasks, job))
                self._jobs[job] = output
                if job in self._joined:
                    output.skip_to_the_end()
        return self._jobs[job]

    def _tasks(self, job: int, task: int | None) -> list[TaskView] | None:
        states = (RUNNING,) if task is None else ()
        return self._ask(lambda server: list(list_tasks(server, str(job), task, states)))

    def _ask(self, question: Callable[[Api], T]) -> T | None:
        """None if the server is away or has forgotten the job. The files can be read even so."""
        if time.monotonic() < self._absent_until:
            return None
        try:
            deadline = time.monotonic() + _SERVER_SECONDS
            self._channel.connect(deadline=deadline)
            return question(self._channel.single_try_api(deadline + _SERVER_SECONDS))
        except ServerUnavailable:
            self._absent_until = time.monotonic() + _ABSENT_SECONDS
        except Refused:
            pass
        return None

    @contextlib.contextmanager
    def _guarded(self, job: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if job not in self._warned:
                self._warned.add(job)
                log.warning("pq: Cannot show the output of job %d: %s", job, error)


class _Lines:
    """Holds each source's last line back until it is whole."""

    def __init__(self) -> None:
        self._begun: dict[Source, tuple[int, bytes]] = {}  # with the attempt

    def add(self, source: Source, attempt: int, data: bytes) -> None:
        if source in self._begun and self._begun[source][0] != attempt:
            self.finish(source)
        data = self._begun.pop(source, (0, b""))[1] + data
        end = data.rfind(b"\n") + 1
        if end:
            _write(source.stream, data[:end])
        if rest := data[end:]:
            self._begun[source] = attempt, rest
            if len(rest) > _LONGEST_LINE:
                self.finish(source)

    def finish(self, source: Source) -> None:
        if begun := self._begun.pop(source, None):
            _write(source.stream, begun[1] + b"\n")

    def finish_all(self) -> None:
        for source in list(self._begun):
            self.finish(source)


def _write(stream: int, data: bytes) -> None:
    file = sys.stderr if stream == paths.STDERR else sys.stdout
    text = data.decode(errors="backslashreplace")
    with contextlib.suppress(Exception):  # it is closed, or None, or nobody reads it any more
        try:
            file.write(text)
        except UnicodeEncodeError as error:
            file.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        file.flush()
