"""Opens the files that a run's stdout and stderr go to."""

from __future__ import annotations  # or each task would evaluate those of inner functions

import errno
import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pilot.model import placeholders
from pilot.model.job import DISCARD, Template
from pilot.model.slurm_ids import id_of_serial
from pilot.output import packed, paths, relay
from pilot.output.paths import STDERR, STREAMS
from pilot.output.plain import Mode, mode_for, open_plain
from pilot.output.sender import UNANSWERED, RemoteFile, Sender, Senders
from pilot.protocol.messages import Run
from pilot.worker.io.event_loop import EventLoop
from pilot.worker.io.launch_error import LaunchError
from pilot.worker.io.waits import Waits, touch, unanswered
from pilot.worker.process.spawn import folder_error
from pilot.worker.process.surroundings import with_umask
from pilot.worker.task.output import Output, Place, Target, error_from_words
from pilot.worker.task.output_writers import PackWriter, PlainWriter, RemotePack, Writers
from pilot.worker.task.space import Space

_REMEMBERED = 1024  # packs, and folders that were compared with the server's
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)


class Unreachable(LaunchError):
    """The server was needed to open a run's output, and is out of reach. The run has not begun."""

    def __init__(self) -> None:
        super().__init__("open the task's output", "the server went away meanwhile")


class _Plain(NamedTuple):
    """A stream's own file, which is yet to be opened."""

    path: str
    mode: Mode
    is_shared: bool


class _Opening(NamedTuple):
    run: Run
    template: Template
    cwd: str
    common: str  # the part of `cwd` that all of the job's tasks share
    then: Opened


Opened = Callable[[Output | LaunchError], object]
_Planned = PackWriter | RemotePack | _Plain | None


class Outputs:
    """Opens runs' output: on this host, or through the server if it cannot be written here."""

    def __init__(self, loop: EventLoop, uid: str) -> None:
        self.store = ""
        self.senders: Senders | None = None  # set if this worker may lack the jobs' folders
        self.writers = Writers(loop)
        self._waits, self._uid = Waits.of(loop), uid
        self._space = Space()
        self._packs: dict[tuple[str, int], PackWriter | RemotePack] = {}
        self._serials = itertools.count()
        self._relayed: dict[str, bool] = {}
        self._shared: set[str] = set()  # those of the compared folders that the server sees too
        self._denied: set[int] = set()  # jobs whose output this account may not write there

    def open(self, run: Run, template: Template, then: Opened) -> None:
        """Gives `then` the output or the error, unless the run's waits are dropped first."""
        if template.stdout == template.stderr == DISCARD:
            then(Output(run, (None, None)))
            return
        cwd = common = template.cwd
        if template.placeholders:
            cwd = placeholders.folder(template.cwd, run.task, run.entry)
            common = placeholders.common_folder(template.cwd)
        if template.stdout is template.stderr is None and not run.full_folder:
            pack = self._packs.get((common, run.job))  # the way of most short tasks
            if type(pack) is PackWriter and pack.is_made and not (pack.error or pack.shortage):
                then(Output(run, (pack, pack), self._place(run, template, cwd, None)))
                return
        opening = _Opening(run, template, cwd, common, then)
        if self.senders is None:
            self._open_here(opening)
        elif common in self._relayed:
            self._open_as(opening, self._relayed[common])
        else:
            look = relay.FileOperation(relay.LOOK, common)
            self._ask(opening, self.senders.of(run.job), look, partial(self._compare, opening))

    def _ask(
        self,
        opening: _Opening,
        sender: Sender,
        operation: relay.FileOperation,
        then: Callable[[Any], object],
    ) -> None:
        def answered(answer: object) -> None:
            if answer is UNANSWERED or isinstance(answer, LaunchError):
                opening.then(answer if isinstance(answer, LaunchError) else Unreachable())
            else:
                then(answer)

        wait = self._waits.begin(opening.run.id, answered)
        wait.explain = partial(unanswered, f"{operation.path} through the server")
        sender.ask(operation, partial(self._waits.finish, wait), lambda: not wait.is_over)

    def _compare(self, opening: _Opening, theirs: Any) -> None:
        def fingerprint() -> object:
            touch(opening.common)
            return relay.fingerprint(opening.common)

        def compared(ours: object) -> None:
            if isinstance(ours, LaunchError):
                opening.then(ours)
                return
            if len(self._relayed) >= _REMEMBERED:
                self._relayed.clear()
                self._shared.clear()
            if theirs is not None and theirs == ours:
                self._shared.add(opening.common)
            self._relayed[opening.common] = theirs not in (None, ours)
            self._open_as(opening, self._relayed[opening.common])

        self._waits.work(opening.run.id, fingerprint, compared)

    def _open_as(self, opening: _Opening, is_relayed: bool) -> None:
        if (is_relayed or opening.run.job in self._denied) and self.senders:
            sender = self.senders.of(opening.run.job)
            self._open_there(opening, sender, self._plan(opening, sender), [])
        else:
            self._open_here(opening)

    def _plan(self, opening: _Opening, sender: Sender | None) -> list[_Planned]:
        run, template, cwd, common, _ = opening
        planned: list[_Planned] = []
        for stream in STREAMS:
            given = template.stderr if stream == STDERR else template.stdout
            if given == DISCARD:
                planned.append(None)
            elif given is None and run.array:
                planned.append(self._pack(common, run.job, sender, template.umask))
            else:
                pattern = given or paths.default_pattern(stream)
                shared = paths.is_shared(pattern, run.array is not None, own_folders=cwd != common)
                wish = template.script.open_mode if template.script else None
                mode = mode_for(pattern, shared, run.attempt, run.overlap, wish)
                planned.append(_Plain(path_for(pattern, cwd, run), mode, shared))
        return planned

    def _open_here(self, opening: _Opening) -> None:
        def opened(targets: list[Target] | LaunchError) -> None:
            if not isinstance(targets, LaunchError):
                opening.then(self._output(opening, targets))
            elif targets.errno in _NOT_ALLOWED and opening.common in self._shared:
                if len(self._denied) >= _REMEMBERED:
                    self._denied.clear()
                self._denied.add(opening.run.job)
                self._open_as(opening, True)
            else:
                opening.then(targets)

        def undo(targets: list[Target] | Exception) -> None:
            if isinstance(targets, list):
                self._output(opening, targets).discard()

        planned = self._plan(opening, None)
        packs = [each for each in planned if type(each) is PackWriter]
        if packs and packs[0].shortage:
            opening.then(packs[0].shortage)
        elif opening.run.full_folder or not all(map(_is_ready, planned)):
            self._waits.work(opening.run.id, partial(self._make, opening, planned), opened, undo)
        else:
            opened(planned)  # type: ignore[arg-type]

    def _make(self, opening: _Opening, planned: list[_Planned]) -> list[Target]:
        """Outside the loop."""
        touch(opening.cwd)
        try:
            os.stat(f"{opening.cwd}/")  # opening the output would make it, and hide the mistake
        except OSError as error:
            raise folder_error(opening.cwd, error) from None
        except ValueError as error:
            raise LaunchError(f"enter the folder {opening.cwd!r}", str(error)) from None
        if (full := opening.run.full_folder) and (lack := self._space.lack(full, writes=True)):
            raise lack
        targets: list[Target] = []
        try:
            with with_umask(opening.template.umask):
                for each in planned:
                    targets.append(targets[0] if _repeats(each, targets) else self._made(each))
        except BaseException:
            if targets and type(targets[0]) is PlainWriter and targets[0].descriptor is not None:
                os.close(targets[0].descriptor)
            raise
        if opening.run.nodes or opening.template.interpreter:  # the worker writes much of theirs
            for target in dict.fromkeys(targets):
                if type(target) is PlainWriter:
                    target.follow()
        return targets

    def _made(self, planned: _Planned) -> Target:
        if type(planned) is PackWriter:
            touch(planned.folder)
            try:
                planned.make()
            except OSError as error:
                parent = os.path.dirname(planned.folder)
                raise LaunchError(f"write in {planned.folder}", error, folder=parent) from None
        if not isinstance(planned, _Plain):
            return planned
        path, folder = planned.path, os.path.dirname(planned.path)
        if path != os.devnull and (lack := self._space.lack(folder)):
            raise lack
        touch(path)
        try:
            descriptor = open_plain(path, planned.mode, check=touch)
            return PlainWriter(self.writers, path, planned.mode, not planned.is_shared, descriptor)
        except OSError as error:
            raise LaunchError(f"write {path}", error, folder=folder) from None
        except ValueError as error:
            raise LaunchError(f"write {path!r}", str(error)) from None

    def _open_there(
        self, opening: _Opening, sender: Sender, planned: list[_Planned], targets: list[Target]
    ) -> None:
        if len(targets) == len(planned):
            opening.then(self._output(opening, targets, sender))
            return
        each = planned[len(targets)]
        if not isinstance(each, _Plain) or _repeats(each, targets):
            target = targets[0] if isinstance(each, _Plain) else each
            self._open_there(opening, sender, planned, [*targets, target])
            return

        def opened(found: str | tuple[int, int]) -> None:
            if isinstance(found, str):
                folder = os.path.dirname(each.path)
                opening.then(error_from_words(f"write {each.path}", found, folder))
            else:
                inode, size = found
                file = RemoteFile(
                    sender, each.path, inode, relay.ANYWHERE if each.is_shared else size
                )
                self._open_there(opening, sender, planned, [*targets, file])

        umask = opening.template.umask or 0
        operation = relay.FileOperation(relay.OPEN, each.path, int(each.mode), umask=umask)
        self._ask(opening, sender, operation, opened)

    def _output(
        self, opening: _Opening, targets: list[Target], sender: Sender | None = None
    ) -> Output:
        run, template, cwd, *_ = opening
        return Output(run, targets, self._place(run, template, cwd, sender))

    def _place(self, run: Run, template: Template, cwd: str, sender: Sender | None) -> Place:
        return Place(self._waits, self._space, cwd, sender, run.attempt <= template.max_restarts)

    def _pack(
        self, cwd: str, job: int, sender: Sender | None, umask: int | None
    ) -> PackWriter | RemotePack:
        pack = self._packs.get((cwd, job))
        if pack is None or pack.error or isinstance(pack, RemotePack) != bool(sender):
            if len(self._packs) >= _REMEMBERED:
                del self._packs[next(iter(self._packs))]
            writer = f"{self._uid}-{next(self._serials)}"
            stem = packed.stem(paths.packed_folder(cwd, job), self.store, writer)
            pack = (
                RemotePack(sender, stem, umask or 0) if sender else PackWriter(self.writers, stem)
            )
            self._packs[cwd, job] = pack
        return pack


def path_for(pattern: str, cwd: str, run: Run) -> str:
    host = os.uname().nodename
    ids = run.slurm_ids.of_job, id_of_serial(run.serial)
    return paths.plain_path(pattern, cwd, run.job, run.task, run.attempt, run.name, host, ids)


def _is_ready(planned: _Planned) -> bool:
    return planned is None or (type(planned) is PackWriter and planned.is_made)


def _repeats(planned: _Planned, targets: list[Target]) -> bool:
    """Whether stderr is to go to the file that has been opened for stdout."""
    first = targets[0] if targets else None
    return (
        isinstance(planned, _Plain)
        and isinstance(first, PlainWriter | RemoteFile)
        and os.path.normpath(first.path) == os.path.normpath(planned.path)
    )
