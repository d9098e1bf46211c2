"""Where a site's commands run and its allocations' files go: here, or on a login node."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from autoalloc.backends.base import BackendError, Home, Order
from autoalloc.backends.environment import outside_any_job

COMMAND_TIMEOUT = 60.0  # Slurm's own commands give up on a controller within half of this
LOG_TAIL_BYTES = 256 * 1024


class Unanswered(BackendError):
    """The command timed out or its connection broke, so it may have had its effect."""


@dataclass(frozen=True)
class Completed:
    code: int  # negative for a signal; 127 if there is no such command
    stdout: str
    stderr: str

    @property
    def message(self) -> str:
        """The command's own words on why it failed."""
        return self.stderr.strip() or self.stdout.strip() or f"exit code {self.code}"


@dataclass(frozen=True)
class Place:
    """Absolute paths, as an allocation's nodes see them."""

    folder: str  # private to the allocation
    pq_dir: str
    pq_command: tuple[str, ...]  # unless the queue has its own
    access: str | None = None  # an access file, where `pq_dir` is not the server's


class Shell(Protocol):
    """Any method may raise `BackendError`. Unless that is `Unanswered`, no command was started."""

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        """Runs `argv` outside any enclosing job, with `env` added to its environment."""

    def place(self, order: Order) -> Place:
        """What `prepare` would return, as far as is known without running anything."""

    async def prepare(self, order: Order) -> Place:
        """Makes the order's folder, and all that its workers need to reach the server."""

    async def write(self, order: Order, name: str, text: str) -> None:
        """Writes a private file in the order's folder."""

    async def read(self, order: Order, name: str) -> str:
        """The last `LOG_TAIL_BYTES` of a file in the order's folder; empty if there is none."""

    async def remove(self, order: Order) -> None:
        """Removes the order's folder, if there is one."""

    async def close(self) -> None: ...


class LocalShell:
    """The server's own host. File calls use threads, as a shared file system may stall."""

    def __init__(self, home: Home) -> None:
        self._home = home

    async def run(
        self,
        argv: Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float = COMMAND_TIMEOUT,
    ) -> Completed:
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env={**outside_any_job(os.environ), **(env or {})},
                start_new_session=True,
            )
        except FileNotFoundError:
            return Completed(127, "", f"{argv[0]}: command not found on {os.uname().nodename}")
        except OSError as error:
            raise BackendError(f"Cannot run {argv[0]}: {error.strerror}") from None
        talk = asyncio.ensure_future(process.communicate(os.fsencode(stdin)))
        try:
            output = await asyncio.wait_for(asyncio.shield(talk), timeout)
        except (asyncio.TimeoutError, asyncio.CancelledError) as interruption:
            # The whole group: sites wrap these commands in scripts.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(interruption, asyncio.CancelledError):
                talk.cancel()
                raise
            message = f"{argv[0]} gave no answer within {timeout:g}s"
            with contextlib.suppress(asyncio.TimeoutError):
                # It may have said what it waits for, as sbatch does when Slurm's job table is full.
                if said := (await asyncio.wait_for(talk, 5))[1].decode(errors="replace").strip():
                    message += f": {said}"
            raise Unanswered(message) from None
        stdout, stderr = (stream.decode(errors="replace") for stream in output)
        return Completed(await process.wait(), stdout, stderr)

    def folder(self, order: Order) -> Path:
        return self._home.folder / "allocations" / order.token

    def place(self, order: Order) -> Place:
        return Place(str(self.folder(order)), str(self._home.folder), self._home.pq_command)

    async def prepare(self, order: Order) -> Place:
        folder = self.folder(order)
        try:
            await asyncio.to_thread(folder.mkdir, 0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BackendError(f"Cannot create {folder}: {error.strerror}") from None
        return self.place(order)

    async def write(self, order: Order, name: str, text: str) -> None:
        path = self.folder(order) / name
        try:
            await asyncio.to_thread(_write_whole, path, text)
        except OSError as error:
            raise BackendError(f"Cannot write {path}: {error.strerror}") from None

    async def read(self, order: Order, name: str) -> str:
        path = self.folder(order) / name
        try:
            return await asyncio.to_thread(_read_tail, path)
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise BackendError(f"Cannot read {path}: {error.strerror}") from None

    async def remove(self, order: Order) -> None:
        await asyncio.to_thread(shutil.rmtree, self.folder(order), ignore_errors=True)

    async def close(self) -> None:
        """There is no connection to drop."""


def _write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(os.fsencode(text))
    draft.replace(path)


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - LOG_TAIL_BYTES))
        return file.read(LOG_TAIL_BYTES).decode(errors="replace")
