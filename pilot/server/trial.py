"""Tries all that a new server does at its start, while the old one still holds the folder."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

from autoalloc.backends import open_backend
from autoalloc.backends.base import Home
from pilot.model.config import Config
from pilot.model.errors import NO_SPACE, PilotError, Refused, ServerUnavailable
from pilot.model.units import format_size
from pilot.protocol.folder import Folder
from pilot.protocol.startup import ServerOptions
from pilot.queuefile.source import load_config
from pilot.server.io.address import chosen_host, listen
from pilot.server.io.log import log_exception
from pilot.server.io.ownership import read_keys
from pilot.server.jobs.faults import Faults
from pilot.server.recovery import restored_state
from pilot.server.store import files
from pilot.server.store import format as store_format
from pilot.server.store.reserve import TO_START, Reserve
from pilot.server.store.writer import StoreWriter


def try_start(folder: Folder, options: ServerOptions) -> None:
    """Raises the `PilotError` or `OSError` that would stop a new server. It changes nothing."""
    config = load_config(folder)
    listen(read_keys(folder), chosen_host(config, options), [0]).close()
    try:
        _try_writing(folder, TO_START)
    except OSError as error:
        if error.errno not in NO_SPACE or Reserve(folder).size < TO_START:
            raise
    _load_backends(folder, config)
    if path := files.current(folder):
        _try_store(folder, path, config)


def _try_writing(folder: Folder, size: int) -> None:
    with tempfile.TemporaryFile(dir=folder.path, prefix=".draft-") as file:
        for _ in range(0, size, TO_START):
            file.write(os.urandom(TO_START))
        file.flush()
        os.fsync(file.fileno())


def _try_room_to_migrate(folder: Folder, path: str, copy: str) -> None:
    """A migration may put all of the store through its log."""
    with contextlib.closing(files.open_draft(copy)) as database:
        if database.execute("PRAGMA user_version").fetchone()[0] >= store_format.FORMAT_VERSION:
            return
    size = os.path.getsize(copy)
    try:
        _try_writing(folder, size)
    except OSError as error:
        raise ServerUnavailable(
            f"Upgrading {path} takes {format_size(size)} of room: {error.strerror}. Free some."
        ) from None


def _load_backends(folder: Folder, config: Config) -> None:
    """Opening one only imports its code, which shows whether a library is missing."""
    home = Home(Path(folder.path), (), ("", 0), lambda _addresses, _port: "")
    for site in {queue.site for queue in config.queues.values()}:
        try:
            open_backend(site, home)
        except ImportError as error:
            raise Refused(
                f"The {site.backend} backend cannot be loaded: {error}. Reinstall pq."
            ) from None


def _try_store(folder: Folder, path: str, config: Config) -> None:
    """Migrates and reads a copy. Where no copy can be had, this part is left out."""
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="pq-") as scratch:
        copy = f"{scratch}/store.db"
        if not files.snapshot(path, copy):
            return
        try:
            _try_room_to_migrate(folder, path, copy)
            with contextlib.closing(store_format.connect(copy, known_as=path)) as database:
                database.execute("PRAGMA synchronous = OFF")  # the copy need never reach the disk
                writer = StoreWriter(database)
                restored_state(writer, Faults(), config, 0, 0, time.time(), log_exception)
        except PilotError:
            raise
        except Exception as error:  # rows that make no sense fail in many ways
            if not store_format.is_passing(error):
                log_exception(error)
                raise Refused(
                    f"It cannot read {path} ({error}). If the store is damaged, stop the server "
                    f"and run `pq server salvage`. See {folder.log}."
                ) from None
