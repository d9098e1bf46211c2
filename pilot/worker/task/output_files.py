"""Opens the files that a run's stdout and stderr go to."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from pilot.model import placeholders
from pilot.model.job import DISCARD, Template
from pilot.output import packed, paths, relay
from pilot.output.paths import STDERR, STREAMS
from pilot.output.plain import Mode, mode_for, open_plain, write_all
from pilot.output.sender import UNANSWERED, RemoteFile, Sender
from pilot.protocol.messages import Run
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.process.spawn import LaunchError

_TAIL_BYTES = 2048
_MOST_OPEN = 64
_REMEMBERED = 1024  # packs, and folders that were compared with the server's


class Unreachable(Exception):
    """The server was needed to open a run's output, and is out of reach. The run has not begun."""

    def __init__(self) -> None:
        super().__init__("The server went away before it had opened the task's output.")


class _PackFile:
    """One of a pack's two files on this host. It is closed now and then, and reopens on a write."""

    def __init__(self, opened: list["_PackFile"], path: str) -> None:
        self.path = path
        self.error: str | None = None
        self._descriptor: int | None = open_plain(path, Mode.FRESH)
        self._unflushed = False
        self._opened = opened
        opened.append(self)

    def append(self, data: bytes) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            self._opened.append(self)
        write_all(self._descriptor, data)
        self._unflushed = True

    def flush(self) -> None:
        """Makes the writes visible to other hosts, which on NFS takes a close."""
        if self._unflushed and self._descriptor is not None:
            self._unflushed = False
            os.close(os.dup(self._descriptor))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            try:
                os.close(descriptor)
            except OSError as error:
                self.error = error.strerror


class _Pack:
    """The data and index files in which this worker packs the output of one array."""

    def __init__(self, stem: str, make: Callable[[str], _PackFile | RemoteFile]) -> None:
        self.files = [make(stem + packed.DATA), make(stem + packed.INDEX)]
        self._packer = packed.Packer(self.files[1].append, self.files[0].append)
        self._local = [file for file in self.files if isinstance(file, _PackFile)]

    def write(self, run: Run, stream: int, data: bytes) -> None:
        try:
            if self.error:
                raise OSError(0, self.error)
            self._packer.write(run.task, run.attempt, stream, data)
        except OSError as error:
            self.files[0].error = error.strerror
            raise

    @property
    def error(self) -> str | None:
        return self.files[0].error or self.files[1].error

    def flush(self) -> None:
        for file in self._local:
            file.flush()


class _Plain:
    """A file on this host, which the command writes to directly."""

    def __init__(self, path: str, mode: Mode, is_own: bool, umask: int = 0) -> None:
        self.path = path
        self.descriptor = open_plain(path, mode, umask)
        self._is_own = is_own
        self._start = 0 if mode == Mode.FRESH else os.fstat(self.descriptor).st_size

    def tail(self) -> bytes:
        if not self._is_own or not os.path.isfile(self.path):
            return b""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, self._start))
            return file.read(_TAIL_BYTES)
        return b""


class Appender(Protocol):
    """A file that is written elsewhere, such as a `RemoteFile`."""

    def append(self, data: bytes) -> None: ...


_Target = _Pack | _Plain | Appender | None


class Output:
    """A run's two streams."""

    __slots__ = ("_run", "_sender", "_tail", "_targets", "_wrote", "error")

    def __init__(self, run: Run, targets: Sequence[_Target], sender: Sender | None) -> None:
        self._run, self._targets, self._sender = run, targets, sender
        self._tail = b""
        self._wrote = False
        self.error: str | None = None  # why some of it was lost

    @property
    def is_merged(self) -> bool:
        first, second = self._targets
        return first is second and type(first) is not _Pack

    def descriptor(self, stream: int, null: int) -> int | None:
        """A descriptor for the command to write to, or None if the stream goes through `write`."""
        target = self._targets[stream]
        return null if target is None else target.descriptor if type(target) is _Plain else None

    def write(self, stream: int, data: bytes) -> None:
        target = self._targets[stream]
        if target is None or self.error:
            return
        if stream == STDERR or self.is_merged:
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._wrote = True
        try:
            if isinstance(target, _Pack):
                target.write(self._run, stream, data)
            elif isinstance(target, _Plain):
                write_all(target.descriptor, data)
            else:
                target.append(data)
        except OSError as error:
            self._failed(error)

    def stderr_tail(self) -> str | None:
        target = self._targets[STDERR]
        tail = target.tail() if isinstance(target, _Plain) else self._tail
        return tail.decode(errors="replace") or None

    def close(self, then: Callable[[], object]) -> None:
        """Closes the files, and runs `then` once readers can see all of the output."""
        for target in self._targets[:1] if self._targets[0] is self._targets[1] else self._targets:
            try:
                if isinstance(target, _Plain):
                    os.close(target.descriptor)
                elif self._wrote and isinstance(target, _Pack):
                    target.flush()
            except OSError as error:
                self._failed(error)
        if self._sender and self._wrote:
            self._sender.when_delivered(partial(self._delivered, then))
        else:
            then()

    def _delivered(self, then: Callable[[], object]) -> None:
        for target in self._targets:
            if isinstance(target, _Pack | RemoteFile) and target.error:
                self._failed(target.error)
        then()

    def _failed(self, cause: OSError | str) -> None:
        self.error = self.error or str(LaunchError("write the task's output", cause))


Opened = Callable[[Output | Exception], object]


class Outputs:
    """Opens runs' output: on this host, or through the server if the job's folder is not here."""

    def __init__(self, loop: EventLoop, uid: str) -> None:
        self.store = ""
        self.sender: Sender | None = None  # set if this worker may lack the jobs' folders
        self._loop, self._uid = loop, uid
        self._packs: dict[tuple[str, int], _Pack] = {}
        self._opened: list[_PackFile] = []
        self._serials = itertools.count()
        self._relayed: dict[str, bool] = {}

    def open(self, run: Run, template: Template, then: Opened) -> None:
        """Gives `then` the output, a `LaunchError` or `Unreachable`, usually at once."""
        cwd, common = _folders(run, template)
        if template.stdout == template.stderr == DISCARD:
            then(Output(run, (None, None), None))
        elif self.sender is None or common in self._relayed:
            sender = self.sender if self._relayed.get(common) else None
            if sender or os.path.isdir(cwd):
                self._open_next(run, template, sender, [], then)
            else:  # opening the output would create the folder, and hide the mistake
                then(LaunchError(f"enter the folder {cwd}", "there is no such folder"))
        else:
            look = relay.FileOperation(relay.LOOK, common)
            self.sender.ask(look, partial(self._folder_compared, run, template, then))

    def close_packs(self) -> None:
        """Closes the packed files, so that other hosts on NFS see them grow."""
        while self._opened:
            self._opened.pop().close()

    def _folder_compared(self, run: Run, template: Template, then: Opened, theirs: Any) -> None:
        if theirs is UNANSWERED:
            then(Unreachable())
            return
        if len(self._relayed) >= _REMEMBERED:
            self._relayed.clear()
        common = _folders(run, template)[1]
        self._relayed[common] = theirs not in (None, relay.fingerprint(common))
        self.open(run, template, then)

    def _open_next(
        self,
        run: Run,
        template: Template,
        sender: Sender | None,
        targets: list[_Target],
        then: Opened,
    ) -> None:
        for stream in STREAMS[len(targets) :]:
            given = template.stderr if stream == STDERR else template.stdout
            if given == DISCARD:
                targets.append(None)
            elif given is None and run.array:
                common = _folders(run, template)[1]
                try:
                    targets.append(self._pack(common, run.job, sender, template.umask))
                except OSError as error:
                    folder = paths.packed_folder(common, run.job)
                    self._give_up(run, targets, LaunchError(f"write in {folder}", error), then)
                    return
            else:
                pattern = given or paths.default_pattern(stream)
                self._open_plain(run, template, sender, targets, then, pattern)
                return
        then(Output(run, targets, sender))

    def _open_plain(
        self,
        run: Run,
        template: Template,
        sender: Sender | None,
        targets: list[_Target],
        then: Opened,
        pattern: str,
    ) -> None:
        cwd, common = _folders(run, template)
        path = path_for(pattern, cwd, run)
        shared = paths.is_shared(pattern, run.array is not None, own_folders=cwd != common)
        open_mode = template.script.open_mode if template.script else None
        mode, umask = mode_for(pattern, shared, run.attempt, run.overlap, open_mode), template.umask

        def opened(found: Any) -> None:
            if found is UNANSWERED:
                self._give_up(run, targets, Unreachable(), then)
            elif isinstance(found, OSError | str):
                self._give_up(run, targets, LaunchError(f"write {path}", found), then)
            elif isinstance(found, Exception):
                self._give_up(run, targets, LaunchError(f"write {path}", str(found)), then)
            else:
                if isinstance(found, tuple) and sender:
                    inode, size = found
                    found = RemoteFile(sender, path, inode, relay.ANYWHERE if shared else size)
                self._open_next(run, template, sender, [*targets, found], then)

        first = targets[0] if targets else None
        if isinstance(first, _Plain | RemoteFile) and _is_same(first.path, path):
            opened(first)
        elif sender:
            sender.ask(relay.FileOperation(relay.OPEN, path, int(mode), umask=umask or 0), opened)
        elif mode == Mode.FENCE:  # copies the file, which may be large
            self._loop.in_thread(partial(_Plain, path, mode, not shared, umask or 0), opened)
        else:
            try:
                with _umask(umask):
                    found: _Plain | OSError = _Plain(path, mode, not shared)
            except OSError as error:
                found = error
            opened(found)

    def _give_up(self, run: Run, targets: list[_Target], error: Exception, then: Opened) -> None:
        Output(run, [*targets, None, None][:2], None).close(partial(then, error))

    def _pack(self, cwd: str, job: int, sender: Sender | None, umask: int | None) -> _Pack:
        pack = self._packs.get((cwd, job))
        if pack is None or pack.error:
            if len(self._packs) >= _REMEMBERED:
                del self._packs[next(iter(self._packs))]
            if len(self._opened) >= _MOST_OPEN:
                self.close_packs()
            writer = f"{self._uid}-{next(self._serials)}"
            stem = packed.stem(paths.packed_folder(cwd, job), self.store, writer)
            make = partial(RemoteFile, sender) if sender else partial(_PackFile, self._opened)
            with _umask(umask):
                pack = self._packs[cwd, job] = _Pack(stem, make)
            if sender is None:
                return pack
            for file in pack.files:
                opening = relay.FileOperation(
                    relay.OPEN, file.path, int(Mode.APPEND), umask=umask or 0
                )
                sender.ask(opening, lambda _: None)  # a write would report the same fault
        return pack


def path_for(pattern: str, cwd: str, run: Run) -> str:
    host = os.uname().nodename
    return paths.plain_path(pattern, cwd, run.job, run.task, run.attempt, run.name, host)


def _folders(run: Run, template: Template) -> tuple[str, str]:
    """The task's folder, and the part of it that all of its job's tasks share."""
    if not template.placeholders:
        return template.cwd, template.cwd
    cwd = placeholders.folder(template.cwd, run.task, run.entry)
    return cwd, placeholders.common_folder(template.cwd)


@contextlib.contextmanager
def _umask(umask: int | None) -> Iterator[None]:
    """Files and folders that are made meanwhile get the submitter's permissions."""
    own = None if umask is None else os.umask(umask)
    try:
        yield
    finally:
        if own is not None:
            os.umask(own)


def _is_same(path: str, other: str) -> bool:
    return os.path.normpath(path) == os.path.normpath(other)
