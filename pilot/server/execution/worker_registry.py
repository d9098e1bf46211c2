"""The live workers: who they are, how they are grouped, and what is to be sent to them."""

from collections.abc import Iterable, Iterator

from autoalloc.allocation import Allocation
from pilot.protocol import features
from pilot.protocol import messages as m
from pilot.server.entities.worker import Group, Kind, Traits, Worker, count_in, traits_of
from pilot.server.queueing.backlog import Backlog
from pilot.server.store.event_log import EventLog, WorkerSetAside
from pilot.server.store.records import WorkerRecord
from pilot.server.store.writer import StoreWriter


class WorkerRegistry:
    def __init__(
        self, writer: StoreWriter, backlog: Backlog, kinds: dict[Traits, Kind], events: EventLog
    ) -> None:
        self.workers: dict[int, Worker] = {}
        self.by_uid: dict[str, Worker] = {}
        self.groups: dict[Allocation | str, Group] = {}  # by allocation, or by name
        self.kinds = kinds
        self.lacking_features: dict[Worker, None] = {}  # those that cannot take every task
        self.freed: dict[Worker, None] = {}  # those that may have room for more work
        self.regrouped: dict[Group, None] = {}  # those that gained or lost a usable worker
        self.addressed: dict[Worker, None] = {}  # those that get a frame this turn
        self._writer = writer
        self._backlog = backlog
        self._events = events

    def add(self, worker_id: int, record: WorkerRecord, allocation: Allocation | None) -> Worker:
        profile = record.profile
        traits = traits_of(profile, allocation)
        if traits not in self.kinds:
            self.kinds[traits] = Kind(traits)
            self._backlog.add_kind(self.kinds[traits])
        key = allocation or profile.group or profile.batch_id or ""
        if key not in self.groups:
            name = allocation.order.id if allocation else str(key)
            self.groups[key] = Group(name, allocation)
        worker = Worker(worker_id, record, self.kinds[traits], self.groups[key])
        worker.heard = record.left or worker.heard
        self.workers[worker_id] = self.by_uid[profile.uid] = worker
        worker.kind.workers[worker_id] = worker.group.workers[worker_id] = worker
        self._count(worker, 1)
        self._note_features(worker)
        return worker

    def remove(self, worker: Worker, state: str, reason: str) -> None:
        if state == "lost" and not worker.received:
            worker.heard = _last_possible_moment(worker)
        worker.is_gone = True
        self.review(worker)
        kind, group = worker.kind, worker.group
        del self.workers[worker.id], self.by_uid[worker.profile.uid]
        del kind.workers[worker.id], group.workers[worker.id]
        self._count(worker, -1)
        self.lacking_features.pop(worker, None)
        if not group.workers:
            del self.groups[group.allocation or group.name]
        if not kind.workers:
            del self.kinds[kind.traits]
            self._backlog.remove_kind(kind)
        self._writer.put_worker(worker.id, worker.record(state, reason)._replace(left=worker.heard))

    def save(self, worker: Worker) -> None:
        self._writer.put_worker(worker.id, worker.record())

    def review(self, worker: Worker) -> None:
        was_usable = worker.is_usable
        worker.review()
        if worker.is_usable != was_usable:
            self.regrouped[worker.group] = self.freed[worker] = None

    def send(self, worker: Worker, message: m.ToWorker) -> None:
        """Queues a message. Without a session it is dropped; the next `Hello` makes up for it."""
        if worker.peer is not None:
            worker.outbox.append(message)
            self.addressed[worker] = None

    def stop(self, worker: Worker, reason: str) -> None:
        if worker.stop_reason is None:
            worker.stop_reason = reason
            self.send(worker, m.Stop(reason))
            self.review(worker)
            self.save(worker)

    def set_aside(
        self, worker: Worker, reason: str, now: float, until: float | None = None
    ) -> None:
        """It gets no more work until then, or until `take_back`."""
        worker.set_aside, worker.set_aside_until = reason, until
        self.review(worker)
        self.save(worker)
        event = WorkerSetAside(worker=worker.id, host=worker.profile.host, reason=reason)
        self._events.notify(now, event, is_wanted=until is None or not worker.was_set_aside)
        worker.was_set_aside = True

    def take_back(self, worker: Worker) -> None:
        worker.set_aside = worker.set_aside_until = None
        self.review(worker)
        self.save(worker)

    def add_features(self, worker: Worker, added: Iterable[str]) -> None:
        if not worker.is_gone and not worker.features.issuperset(added):
            worker.features = worker.features.union(added)
            worker.profile = worker.profile._replace(features=tuple(sorted(worker.features)))
            self._note_features(worker)
            self.freed[worker] = None
            for member in worker.group.workers.values():  # until the next plan decides anew
                member.draining = None
                self.review(member)
            self.save(worker)

    def in_allocation(self, allocation: Allocation) -> list[Worker]:
        group = self.groups.get(allocation)
        return list(group.workers.values()) if group else []

    def overlaps(self) -> Iterator[str]:
        """Warnings about workers that offer the same core or GPU."""
        holders: dict[tuple[str, str, object], Worker] = {}
        for worker in self.workers.values():
            profile, allocation = worker.profile, worker.group.allocation
            if allocation or worker.state != "running":  # under cgroups, every job's GPU is "0"
                continue
            if not (profile.cpu_ids or profile.gpus):
                continue
            offered = [("core", n) for n in profile.cpu_ids] + [("GPU", n) for n in profile.gpus]
            shared: dict[Worker, list[str]] = {}
            for what, number in offered:
                other = holders.setdefault((profile.host, what, number), worker)
                if other is not worker and other.profile.batch_id == profile.batch_id:
                    shared.setdefault(other, []).append(f"{what} {number}")
            for other, devices in shared.items():
                listed = ", ".join(devices[:4]) + (" and more" if len(devices) > 4 else "")
                yield (
                    f"Workers {other.id} and {worker.id} on {profile.host} both offer {listed}. "
                    "Give each its own --cpu-ids and --gpu-ids."
                )

    def _note_features(self, worker: Worker) -> None:
        if worker.features >= features.OF_THIS_RELEASE:
            self.lacking_features.pop(worker, None)
        else:
            self.lacking_features[worker] = None

    def _count(self, worker: Worker, change: int) -> None:
        count_in(worker.kind.groups, worker.group, change)
        count_in(worker.group.kinds, worker.kind, change)
        if worker.group.allocation:
            worker.group.allocation.workers += change


def _last_possible_moment(worker: Worker) -> float:
    """Of a worker that this server has never heard, and that may have died long before it began."""
    allocation = worker.group.allocation
    ends = worker.heard, worker.deadline, allocation.ended if allocation else None
    return max(min(end for end in ends if end is not None), worker.joined)
