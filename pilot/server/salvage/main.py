"""Claims the folder, builds the new store, proves that a server can start on it, and names it."""

import contextlib
import os
import sqlite3
import time
from collections import deque

from pilot.model.config import Config
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol.folder import Folder, draft_path
from pilot.server.api.report import answers
from pilot.server.api.views import jobs, supply
from pilot.server.io.ownership import Ownership
from pilot.server.jobs.faults import Faults
from pilot.server.recovery import restored_state
from pilot.server.salvage.cells import rows
from pilot.server.salvage.pages import Pages
from pilot.server.salvage.rebuild import Findings, Omissions, Rebuild
from pilot.server.salvage.remains import Remains
from pilot.server.store import files
from pilot.server.store import format as store_format
from pilot.server.store.receipt import Receipt, ReceiptFile, read_receipt
from pilot.server.store.writer import StoreWriter
from pilot.server.validation import validate

_LAST_LIKELY_VERSION = 255  # a higher one is damage


def salvage(folder: Folder, spare_environment: bytes) -> tuple[str, str, Findings]:
    """The old store's path, the new one's, and what was found. The old files are only read.

    Jobs whose environment is lost get `spare_environment`, for `pq retry`.
    """
    old = files.latest_remains(folder) if os.path.isdir(folder.path) else None
    if old is None:
        raise Refused(f"There is no store in {folder.path}.")
    folder.create()
    try:
        with contextlib.ExitStack() as stack:
            ownership = Ownership.take(folder, takeover=False)
            if ownership is None:
                raise Refused(f"A server holds {folder.path}. End it with `pq server stop` first.")
            stack.callback(ownership.release)
            old = files.latest_remains(folder) or old
            draft, scratch = draft_path(folder.path), draft_path(folder.path)
            for path in (draft, scratch):
                stack.callback(files.remove, path)
            pages = Pages(old, stack)
            _refuse_later_format(old, pages.version() or 0)
            os.close(os.open(scratch, os.O_CREAT | os.O_EXCL, 0o600))
            sorter = stack.enter_context(contextlib.closing(files.open_draft(scratch)))
            remains = Remains(sorter, rows(pages))
            findings, receipt = _build(remains, draft, read_receipt(folder), spare_environment)
            findings.lacks_latest |= bool(pages.outdated)
            if ownership.is_superseded():
                raise ServerUnavailable("A server has taken the folder over. Nothing was changed.")
            new = files.adopt(folder, draft)
            stack.enter_context(contextlib.closing(ReceiptFile(folder))).write(receipt)
    except (OSError, sqlite3.OperationalError) as error:
        raise ServerUnavailable(
            f"Cannot make a new store in {folder.path}: {error}. That takes about twice the room "
            "of the old one, which is unchanged."
        ) from None
    return old, new, findings


def _refuse_later_format(path: str, version: int) -> None:
    if store_format.FORMAT_VERSION < version <= _LAST_LIKELY_VERSION:
        raise Refused(
            f"{path} has format version {version}, and this pq reads version "
            f"{store_format.FORMAT_VERSION}. Salvage it with the pq that wrote it, or a later one."
        )


def _build(
    remains: Remains, draft: str, given: Receipt, spare_environment: bytes
) -> tuple[Findings, Receipt]:
    """Leaves out more and more, until a server could start on the result."""
    omit, now = Omissions(), time.time()
    while True:
        files.remove(draft)
        store_format.create(draft)
        with contextlib.closing(files.open_draft(draft)) as database:
            database.execute("PRAGMA journal_mode = MEMORY")  # the proof is rolled back
            writer, faults = StoreWriter(database), Faults()
            try:
                findings = Rebuild(remains, writer, omit, spare_environment, now).run(given)
                _prove(writer, faults, now)
            except sqlite3.OperationalError:
                raise
            except Exception as error:  # rows that make no sense fail in many ways
                if not _omit_more(omit):
                    raise Refused(f"No sound store can be made of it ({error!r}).") from None
                continue
            if not faults.set_aside:
                writer.roll_back()
                return findings, Receipt.of(database)
            if omit.runs:
                omit.jobs.update(faults.set_aside)
            omit.runs = True


def _omit_more(omit: Omissions) -> bool:
    for name in ("runs", "workers", "allocations"):
        if not getattr(omit, name):
            setattr(omit, name, True)
            return True
    return False


def _prove(writer: StoreWriter, faults: Faults, now: float) -> None:
    state = restored_state(writer, faults, Config({}), 0, 0, now, lambda _: None)
    validate(state)
    for job in state.lookup.select(["all"]):
        jobs.job_view(state, job, now)
    supply.worker_views(state, True, now)
    supply.queue_views(state, supply.every_allocation(state), now)
    deque(answers.of_allocations(state), maxlen=0)
