"""Starts a server in this process, and sees it to its end."""

import contextlib
import gc
import os
import resource
import signal
import sqlite3
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from autoalloc.backends.base import Home
from pilot.model.config import Config
from pilot.model.errors import PilotError, Refused, ServerUnavailable
from pilot.model.units import counted
from pilot.protocol import features
from pilot.protocol.access import Access
from pilot.protocol.claims import standing_claim
from pilot.protocol.folder import Folder
from pilot.protocol.process_limit import NO_PROCESSES, has_room_for
from pilot.protocol.startup import ServerOptions, pq_python
from pilot.protocol.views import ServerInfo
from pilot.queuefile.parse import parse_config
from pilot.queuefile.source import load_config, read_queue_file, remember
from pilot.server.io.address import chosen_host, listen
from pilot.server.io.clock import Clock
from pilot.server.io.effect_runner import EffectRunner
from pilot.server.io.log import log, log_exception
from pilot.server.io.loop import ServerLoop
from pilot.server.io.ownership import Ownership, last_address, read_keys
from pilot.server.machine import ServerMachine
from pilot.server.store import files
from pilot.server.store import format as store_format
from pilot.server.store.live import LiveStore
from pilot.server.store.receipt import Receipt, read_receipt
from pilot.server.store.reserve import Reserve
from pilot.server.trial import try_start
from pilot.values import folders
from pilot.version import __version__

_MOST_DESCRIPTORS = 65536  # one per worker
_OWN_THREADS = 4


def serve(folder: Folder, options: ServerOptions, on_listening: Callable[[], None]) -> bool:
    """Runs the server until it ends. Returns False at once if another one holds the folder."""
    folder.create()
    if not has_room_for(_OWN_THREADS):  # ZeroMQ would abort
        raise ServerUnavailable(f"The server cannot start: {NO_PROCESSES}. End some.")
    try:
        if options.trial:
            try_start(folder, options)
            on_listening()
            return True
        if not options.takeover and standing_claim(folder):
            return False
        text = read_queue_file(options.config, awaits_pipe=False) if options.config else None
        config = load_config(folder) if text is None else parse_config(text, options.config or "")
        Reserve(folder).release_to_start()
        ownership = Ownership.take(folder, options.takeover)
        if ownership is None:
            return False
        with contextlib.ExitStack() as stack:
            stack.callback(ownership.release)
            server = _Server(ownership, stack)
            if not server.open(config, options):
                return False
            if text is not None:
                remember(folder, text, options.config)
            server.run(on_listening)
    except OSError as error:
        where = error.filename or folder.path
        raise ServerUnavailable(f"The server cannot use {where}: {error.strerror}.") from None
    return True


class _Server:
    """Owns the process's resources, and is the machine's `ServerIo`."""

    def __init__(self, ownership: Ownership, stack: contextlib.ExitStack) -> None:
        self._ownership, self._folder, self._stack = ownership, ownership.folder, stack
        self._clock = Clock()

    def open(self, config: Config, options: ServerOptions) -> bool:
        _tune_process()
        keys, claim = read_keys(self._folder), self._ownership.claim
        port, last = options.port or config.server.port, last_address(self._folder)
        # The last port again, if it is free: access files that were handed out name it.
        ports = [port] if port else [last.port if last else 0, 0]
        self._listener = listen(keys, chosen_host(config, options), ports)
        self._stack.callback(self._listener.close)
        info: ServerInfo = {
            "host": claim.host,
            "pid": claim.pid,
            "version": __version__,
            "epoch": claim.epoch,
            "port": self._listener.port,
            "started": self._clock.now(),
            "features": sorted(features.OF_THIS_RELEASE),
            "dropped": False,
            "warnings": (),
            "losses": (),
        }
        self._access = Access(
            server_public=keys["server_public"],
            client_public=keys["client_public"],
            client_secret=keys["client_secret"],
            host=claim.host,
            addresses=tuple(self._listener.addresses),
            port=self._listener.port,
            epoch=claim.epoch,
        )
        try:
            given = read_receipt(self._folder)
            path = self._ownership.store_path(given)
            if path is None:
                return False
            self._store = store = LiveStore(self._folder, path)
            self._stack.callback(store.close)
            if missing := store.continue_after(given):
                info["losses"] = [self._lost(missing, given)]
                log(info["losses"][0])
            self._machine = ServerMachine(store, info, config, self, self._clock.now())
        except (PilotError, OSError):
            raise
        except store_format.NoRoomToMigrate as error:
            raise ServerUnavailable(str(error)) from None
        except Exception as error:  # rows that make no sense fail in many ways
            log_exception(error)
            is_passing = store_format.is_passing(error)
            raise (ServerUnavailable if is_passing else Refused)(
                self._unwritable(error) if is_passing else self._damaged(error)
            ) from None
        return True

    def run(self, on_listening: Callable[[], None]) -> None:
        access, listener = self._access, self._listener
        address = (listener.addresses[0], listener.port)
        home = Home(Path(self._folder.path), pq_python("pilot"), address, self._access_text)
        effect_runner = EffectRunner(home, self._clock)

        def leave(*_: object) -> None:
            self._machine.leave()
            effect_runner.ring()

        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, leave)
        if self._ownership.is_superseded():
            raise ServerUnavailable("Another server has just taken the folder over.")
        self._ownership.publish(access)
        self._store.set_room_aside()  # last, as it may take all the room that is left
        log(f"pq {__version__} listens on {access.host}, port {access.port}, as pid {os.getpid()}.")
        gc.freeze()
        on_listening()
        loop = ServerLoop(
            self._machine, listener, self._ownership, self._store, effect_runner, self._clock
        )
        if loop.run():
            effect_runner.close()
            if left := self._machine.state.events.notices.waiting:
                log(f"The next server runs the notify line for {counted(left, 'more event')}.")
            log("Stopped." if self._machine.is_stopping else "Left; workers and tasks carry on.")
        else:
            log("Another server has taken over, or the folder is gone.")
            effect_runner.end_lines()
            os._exit(0)  # closing the store would touch files that may be the next server's

    def adopt_queue_file(self, text: str, path: str | None) -> Config:
        config = parse_config(text, path or "the queues")
        try:
            remember(self._folder, text, path)
        except OSError as error:
            raise ServerUnavailable(
                f"Cannot write in {self._folder.path}: {error.strerror}. The queues are unchanged."
            ) from None
        return config

    def describe_failure(self, error: Exception) -> str:
        if isinstance(error, sqlite3.OperationalError):
            message = self._unwritable(error)
        elif type(error) is sqlite3.DatabaseError:
            message = self._damaged(error)
        else:
            log_exception(error)
            return (
                f"The server met a fault of its own, and changed nothing. See {self._folder.log}."
            )
        log(message)
        return message

    def shortage(self) -> str | None:
        if not self._store.is_short:
            return None
        return (
            f"The disk or quota of {self._folder.path} is full, so the server takes no new work "
            "and starts no task. It still keeps results. Free some space there, with `pq forget` "
            "or otherwise, and it goes on by itself."
        )

    def leases_with_folders(self) -> list[str]:
        return folders.leases_in(self._folder.values)

    def use_reserve(self) -> None:
        self._store.use_reserve()

    def log(self, text: str) -> None:
        log(text)

    def _unwritable(self, error: Exception) -> str:
        return (
            f"The server cannot write its store in {self._folder.path} ({error}), so it accepts no "
            "change. Free some space or quota there; nothing that it has accepted is lost."
        )

    def _damaged(self, error: Exception) -> str:
        path = files.latest_remains(self._folder)
        return (
            f"The store {path} is damaged ({error}), and was left as it is. With no server "
            "running, `pq server salvage` makes a new one from what can be read. Or put back a "
            f"copy, or start without the old jobs by moving {path}* to another folder."
        )

    def _lost(self, missing: str, given: Receipt) -> str:
        return (
            f"The store in {self._folder.path} was deleted, or replaced by another copy. Lost with "
            f"it: {missing}. New ids follow {given.last_job}. Allocations that it knew are named "
            "pq-* in the batch system, and end by themselves once idle."
        )

    def _access_text(self, addresses: Sequence[str], port: int) -> str:
        return self._access._replace(host="", addresses=tuple(addresses), port=port).to_text()


def _tune_process() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    sys.setswitchinterval(0.0005)  # admitting a peer takes the interpreter's lock a dozen times
