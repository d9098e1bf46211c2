"""All that a server knows, wired together. Each part depends only on those above it."""

import os

from autoalloc.allocator import Allocator
from pilot.server.entities.worker import Kind, Traits
from pilot.server.execution.dispatch import Runs
from pilot.server.execution.job_edits import Amendments
from pilot.server.execution.node_health import Health
from pilot.server.execution.outcomes import Outcomes
from pilot.server.execution.sessions import Links
from pilot.server.execution.worker_registry import Fleet
from pilot.server.jobs.lifecycle import Ledger
from pilot.server.jobs.lookup import Catalog
from pilot.server.jobs.submission import Intake
from pilot.server.placement.placer import Placer
from pilot.server.queueing.backlog import Backlog
from pilot.server.queueing.routing import Router
from pilot.server.store.event_log import Events
from pilot.server.store.reader import Archive
from pilot.server.store.writer import Journal
from pilot.server.supply.buyer import Buyer


class State:
    """Empty until `recovery.restore` has filled it from the store."""

    def __init__(self, journal: Journal, epoch: int, last_run: int) -> None:
        self.journal = journal
        self.archive = archive = Archive(journal)
        self.store_id: str = archive.meta("store_id", "")
        if not self.store_id:
            self.store_id = os.urandom(8).hex()
            journal.put_meta("store_id", self.store_id)
        kinds: dict[Traits, Kind] = {}
        self.events = events = Events(journal, archive)
        self.catalog = catalog = Catalog(journal, archive)
        self.allocator = allocator = Allocator(self.store_id)
        self.supply = allocator.supply
        self.router = router = Router(allocator.supply, kinds)
        self.backlog = backlog = Backlog(router, kinds)
        self.fleet = fleet = Fleet(journal, backlog, kinds)
        self.ledger = ledger = Ledger(journal, archive, catalog, backlog, events)
        self.outcomes = outcomes = Outcomes(ledger, Health(fleet, allocator, events), events)
        self.runs = runs = Runs(
            catalog, ledger, backlog, fleet, allocator, outcomes, events, last_run
        )
        self.placer = Placer(backlog, fleet, runs)
        self.links = Links(archive, fleet, runs, allocator, events, (epoch, self.store_id))
        self.buyer = Buyer(journal, allocator, router, backlog, fleet, events)
        self.intake = intake = Intake(journal, archive, catalog, ledger, backlog, router, events)
        self.amendments = Amendments(journal, archive, catalog, ledger, intake, runs, events)
