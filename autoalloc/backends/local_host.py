"""The `Host` that the server itself runs on."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoalloc.backends.base import BackendError, Home, Order
from autoalloc.backends.environment import outside_any_job
from autoalloc.backends.host import COMMAND_TIMEOUT, LOG_TAIL_BYTES, Completed, Place, Unanswered


class LocalHost:
    """The server's own host. Files are used from threads, as a shared file system may stall."""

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
            # Kill the whole group, as sites wrap these commands in scripts.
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
            await asyncio.to_thread(_write_atomically, path, text)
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


def _write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(os.fsencode(text))
    draft.replace(path)


def _read_tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - LOG_TAIL_BYTES))
        return file.read(LOG_TAIL_BYTES).decode(errors="replace")
