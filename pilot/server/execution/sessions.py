"""Sessions with workers: joining, catching up after any break, silence, and leaving."""

from collections.abc import Iterator, Sequence

from autoalloc.allocation import Allocation
from autoalloc.allocator import Allocator
from pilot.model.units import format_duration
from pilot.protocol import features, legacy
from pilot.protocol import messages as m
from pilot.server.entities.samples import Samples, report_interval
from pilot.server.entities.worker import Worker
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.frames import bounded, encode_run_by_run, encoded
from pilot.server.execution.late_workers import LateWorkers
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.store.event_log import EventLog, WorkerGone, WorkerJoined, WorkerTurnedAway
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import WorkerRecord

_NEAR_WALLTIME = 60.0
_MOST_RESENDS = 3
_REVIEWED_PER_SECOND = 2000  # workers; with more, their time limits are looked at less often


class Sessions:
    def __init__(
        self,
        reader: StoreReader,
        lifecycle: Lifecycle,
        registry: WorkerRegistry,
        dispatcher: RunDispatcher,
        allocator: Allocator,
        events: EventLog,
        identity: tuple[int, str],
    ) -> None:
        """`identity` is the server's epoch and the store's id."""
        self.worker_timeout = 0.0
        self.closed: str | None = None  # why no worker may stay
        self.has_joined = False  # since the machine last looked
        self._epoch, self._store = identity
        self._use_interval = report_interval(0, 0.0)
        self._next_review, self._has_overdue = 0.0, False
        self._reader = reader
        self._lifecycle = lifecycle
        self._late = LateWorkers(lifecycle, registry, dispatcher)
        self._registry = registry
        self._dispatcher = dispatcher
        self._allocator = allocator
        self._events = events
        self._last_worker = reader.last_worker()
        self._by_peer: dict[bytes, Worker] = {}
        self._first_hello_lost: set[bytes] = set()  # peers whose next session proves nothing
        self._replies: list[tuple[bytes, bytes]] = []  # outside any session

    def set_timeout(self, seconds: float, now: float) -> None:
        if seconds != self.worker_timeout:
            self.worker_timeout = self._allocator.worker_timeout = seconds
            for worker in self._registry.workers.values():
                worker.heard = now  # its last heartbeat was timed for the old timeout
                self._welcome(worker)

    def received(self, peer: bytes, frame: m.Frame, now: float) -> None:
        """The frame must have passed `check_frame`."""
        messages = frame.messages
        worker = self._by_peer.get(peer)
        if messages and type(messages[0]) is m.Hello:
            if self._turn_away(peer, frame, now):
                return
            worker = self._greet(peer, frame.session, messages[0], now) or worker
        if worker is None or frame.session != worker.session or frame.number > worker.received:
            self.ask_for_hello(peer, frame.session)
            return
        if frame.number < worker.received:
            return
        worker.received += 1
        if frame.number:
            worker.ignored_welcomes = 0
        worker.heard = now
        self._registry.addressed[worker] = None
        if worker.is_suspect:
            worker.is_suspect = False
            self._registry.review(worker)
        for message in messages:
            if type(message) is m.Ended:
                worker.acknowledged.append(message.run)
                if self._late.is_awaited(message.run):
                    self._late.came_back(worker, (), [message], now)
                self._dispatcher.report(worker, message, now)
            elif type(message) is m.Use:
                worker.samples = Samples(message, now, self._use_interval)
            elif type(message) is m.Stalled:
                worker.stalled = dict(message.runs)
            elif type(message) is m.Leaving:
                worker.leaving = message.reason
                self._registry.review(worker)
            elif type(message) is m.Goodbye and not worker.is_gone:
                self._remove(worker, message.reason, now, False, message.is_replaced)

    def ask_for_hello(self, peer: bytes, session: int) -> None:
        if session == 1:
            self._first_hello_lost.add(peer)
        self._replies.append((peer, encoded(m.Frame(session, 0, [m.Resync()]), is_legacy=True)))

    def farewell(self, farewell: m.Farewell, age: float, now: float) -> None:
        if worker := self._registry.by_uid.get(farewell.uid):
            worker.leaving = farewell.reason
            self._registry.review(worker)
            for ended in farewell.ended:
                self._dispatcher.report(worker, ended._replace(age=ended.age + age), now)
            worker.heard = now - age
            self._remove(worker, farewell.reason, now, False, farewell.is_replaced)
        else:
            aged = [ended._replace(age=ended.age + age) for ended in farewell.ended]
            self._take_late_results(farewell.uid, aged, now)

    def tick(self, now: float) -> bool:
        """Applies the workers' time limits. Returns whether any worker is overdue."""
        self._late.tick(now)
        self._pace_reports()
        if now >= self._next_review:
            self._next_review = now + len(self._registry.workers) // _REVIEWED_PER_SECOND
            self._has_overdue = self._review_workers(now)
        return self._has_overdue or bool(self._dispatcher.lost)

    def _review_workers(self, now: float) -> bool:
        patience, overdue = m.suspect_after(self.worker_timeout), False
        two_beats = 2 * m.heartbeat_interval(self.worker_timeout)
        for worker in list(self._registry.workers.values()):
            if worker.set_aside_until is not None and now >= worker.set_aside_until:
                self._registry.take_back(worker)
            if worker.profile.idle_timeout is not None:
                self._stop_if_idle(worker, now)
            if worker.samples:
                worker.samples.tick(now)
            silence, allocation = now - worker.heard, worker.group.allocation
            overdue |= worker.peer is None or silence > two_beats
            suspended_since = allocation.suspended_since if allocation else None
            if silence <= patience and worker.heard >= (suspended_since or worker.heard):
                continue
            if allocation and not allocation.is_live:
                self.lose(worker, f"its allocation {allocation.order.id} ended", now)
            elif self._is_given_up(worker, now):
                self.lose(worker, f"it was silent for {format_duration(self.worker_timeout)}", now)
            elif not worker.is_suspect:
                worker.is_suspect = True
                self._registry.review(worker)
        return overdue

    def lose(self, worker: Worker, reason: str, now: float) -> None:
        self._remove(worker, reason, now, is_lost=True)

    def frames(self) -> Iterator[tuple[bytes, bytes]]:
        """Each peer with its frame, to be sent once the turn's changes are on disk."""
        yield from self._replies
        self._replies.clear()
        for worker in self._registry.addressed:
            messages, worker.outbox = worker.outbox, []
            if worker.acknowledged:
                messages.append(m.Acknowledge(tuple(worker.acknowledged)))
                worker.acknowledged.clear()
            if worker.peer is None:
                continue
            parts, is_legacy = list(bounded(messages)), worker.profile.version == legacy.VERSION
            if is_legacy and not worker.sent:
                parts.append([])  # a second frame shows at once whether it ignored the `Welcome`
            for part in parts:
                try:
                    data = encoded(m.Frame(worker.session, worker.sent, part), is_legacy)
                except Exception:
                    encode_run_by_run(worker, part, is_legacy)
                    raise
                yield worker.peer, data
                worker.sent += 1
        self._registry.addressed.clear()

    def _pace_reports(self) -> None:
        workers = self._registry.workers.values()
        interval = report_interval(len(workers), self._use_interval)
        if interval != self._use_interval:
            self._use_interval = interval
            for worker in workers:
                self._welcome(worker)

    def _stop_if_idle(self, worker: Worker, now: float) -> None:
        """`--idle-timeout` of a worker that was started by hand. Allocations are released whole."""
        timeout, group = worker.profile.idle_timeout, worker.group
        if timeout is None or group.allocation or worker.slots or worker.peer is None:
            return
        worker.idle_since = worker.idle_since or now
        is_reserved = group.reservation and worker in group.reservation.workers
        if now - worker.idle_since >= timeout and not is_reserved:
            self._registry.stop(worker, f"it had no task for {format_duration(timeout)}")

    def _is_given_up(self, worker: Worker, now: float) -> bool:
        """Whether a silent worker's time is up. Its allocation's suspension does not count."""
        since = worker.heard
        if allocation := worker.group.allocation:
            if allocation.is_suspended:
                return False
            since = max(since, allocation.resumed)
            noticed = since + m.suspect_after(self.worker_timeout)
            if now < noticed or not self._allocator.ensure_listed(allocation, noticed):
                return False
        return now - since > self.worker_timeout

    def _greet(self, peer: bytes, session: int, hello: m.Hello, now: float) -> Worker | None:
        worker = self._registry.by_uid.get(hello.profile.uid)
        if worker is None:
            worker = self._admit(session, hello, now)
        if worker is None or session <= worker.session:
            return None
        if worker.peer is not None:
            self._by_peer.pop(worker.peer, None)
        self._by_peer[peer] = worker
        worker.peer, worker.session, worker.sent, worker.received = peer, session, 0, 0
        worker.deadline = None if hello.time_left is None else now + hello.time_left
        if worker.group.allocation:
            worker.group.allocation.deadline = worker.deadline
        worker.outbox, worker.acknowledged, worker.defined = [], [], set()
        worker.environments, worker.stalled = {}, {}
        # A server of release 0.1.0 may have admitted it, and stored neither of these.
        worker.profile = worker.profile._replace(version=hello.profile.version)
        self._registry.add_features(worker, hello.profile.features)
        self._welcome(worker)
        self._reconcile(worker, hello, now)
        if worker.stop_reason:
            self._registry.send(worker, m.Stop(worker.stop_reason))
        elif self.closed:
            self._registry.stop(worker, self.closed)
        self._registry.review(worker)
        self._registry.freed[worker] = None
        self._registry.save(worker)
        return worker

    def _turn_away(self, peer: bytes, frame: m.Frame, now: float) -> bool:
        """Tells the sender of this `Hello` to leave, if it does not belong here."""
        hello: m.Hello = frame.messages[0]
        profile, worker = hello.profile, self._registry.by_uid.get(hello.profile.uid)
        if worker and frame.session > worker.session:
            worker.ignored_welcomes = worker.ignored_welcomes + 1 if peer == worker.peer else 0
        session = 1 if peer in self._first_hello_lost else frame.session
        self._first_hello_lost.discard(peer)
        reason = self._why_unwelcome(hello, session, worker)
        if reason is None:
            return False
        if worker:
            worker.leaving = reason
            self._reconcile(worker, hello, now)  # so that runs which it never got cost no restart
            self.lose(worker, reason, now)
        elif hello.store == self._store and hello.epoch <= self._epoch:
            self._take_late_results(profile.uid, hello.ended, now)
        if not any(type(message) is m.Leaving for message in frame.messages):
            # The write also makes a replaced server notice that, before it can stop anyone.
            self._events.add(now, WorkerTurnedAway(host=profile.host, reason=reason))
        # A worker obeys only after a `Welcome` that it accepts, so this one repeats its last.
        is_legacy = profile.version == legacy.VERSION
        epoch = legacy.HIGHEST_EPOCH if is_legacy else hello.epoch
        answer = [
            m.Welcome(worker=0, epoch=epoch, worker_timeout=self.worker_timeout, store=hello.store),
            m.Stop(reason),
            m.Acknowledge(tuple(ended.run for ended in hello.ended)),
        ]
        self._replies.append((peer, encoded(m.Frame(frame.session, 0, answer), is_legacy)))
        return True

    def _why_unwelcome(self, hello: m.Hello, session: int, worker: Worker | None) -> str | None:
        profile = hello.profile
        if hello.store not in ("", self._store) or (
            legacy.is_of_another_store(profile, session)
            and not (worker or self._reader.worker_with(profile.uid))
        ):
            return "it belongs to another store: the server's folder was deleted or replaced"
        if hello.epoch > self._epoch or (
            worker and legacy.has_seen_a_later_server(profile, worker.ignored_welcomes)
        ):
            return "it has worked for a later server: the folder was put back from a copy"
        if profile.allocation and not worker:
            allocation = self._allocator.supply.live.get(profile.allocation)
            if allocation is None or allocation.released is not None:
                return "its allocation has been given up"
        return None

    def _admit(self, session: int, hello: m.Hello, now: float) -> Worker | None:
        profile = hello.profile
        known = self._reader.worker_with(profile.uid)
        if known and session <= known[1].session:
            return None
        allocation = self._allocator.supply.live.get(profile.allocation or "")
        if known:
            worker_id, record = known[0], known[1]._replace(state=None, reason=None)
        else:
            worker_id = self._last_worker = self._last_worker + 1
            record = WorkerRecord(profile, session=0, joined=now)
            account = allocation and self._allocator.supply.account(allocation.queue.name)
            if account and profile.host in account.excluded:  # PBS cannot exclude hosts
                record = record._replace(set_aside="tasks kept failing on this node")
        worker = self._registry.add(worker_id, record, allocation)
        if allocation and not known:
            self._lose_predecessors(worker, allocation, now)
            script = profile.node_script
            self._allocator.worker_joined(allocation, profile.cpus, profile.mem, now, script)
            if legacy.has_its_own_code(profile, allocation):
                self._registry.add_features(worker, [features.CALLS])
        self.has_joined = True
        where = allocation.order.id if allocation else None
        self._events.add(now, WorkerJoined(worker=worker_id, host=profile.host, allocation=where))
        return worker

    def _lose_predecessors(self, worker: Worker, allocation: Allocation, now: float) -> None:
        """A node script runs one worker at a time, so the tasks of its last can run again now."""
        script = worker.profile.node_script
        for other in self._registry.in_allocation(allocation) if script else ():
            if other is not worker and other.profile.node_script == script:
                allocation.node_scripts.add(script)  # it may have joined an earlier server
                self.lose(other, f"it died, and worker {worker.id} took its place", now)

    def _take_late_results(self, uid: str, results: Sequence[m.Ended], now: float) -> None:
        """From a lost worker that will not join again."""
        wanted = [ended for ended in results if ended.run in self._dispatcher.lost]
        if wanted and (known := self._reader.worker_with(uid)):
            worker_id, record = known
            token = record.profile.allocation or ""
            allocation = self._allocator.supply.live.get(token) or self._reader.allocation_with(
                token
            )
            worker = self._registry.add(worker_id, record, allocation)
            self._late.came_back(worker, (), wanted, now)
            self._registry.remove(worker, record.state or "lost", record.reason or "")

    def _welcome(self, worker: Worker) -> None:
        welcome = m.Welcome(
            worker=worker.id,
            epoch=self._epoch,
            worker_timeout=self.worker_timeout,
            store=self._store,
            hears_stalls=True,
            knows_pools=True,
            use_interval=self._use_interval,
        )
        self._registry.send(worker, welcome)

    def _reconcile(self, worker: Worker, hello: m.Hello, now: float) -> None:
        """Compares the runs that a worker holds with those that it should, after any break.

        It is told to kill what the server does not know. What it lacks is sent again or requeued.
        """
        self._late.came_back(worker, hello.held, hello.ended, now)
        worker.strays = set(hello.held) - worker.runs.keys()
        for run_id in sorted(worker.strays):
            if not self._late.is_awaited(run_id):
                self._registry.send(worker, m.Kill(run_id))
        for ended in hello.ended:
            worker.acknowledged.append(ended.run)
            self._dispatcher.report(worker, ended, now)
        held = set(hello.held)
        self._lifecycle.worker_holds_only(worker.id, held)
        for run in sorted(worker.runs.values(), key=lambda run: -run.id):
            if run.id in held:
                if run.has_new_time:
                    self._dispatcher.send_time(run, worker)
                if run.is_being_killed:
                    self._registry.send(worker, m.Kill(run.id))
                elif run.is_revoked:
                    self._registry.send(worker, m.Revoke((run.id,)))
            elif len(run.slots) > 1 and not run.is_being_killed and run.resends < _MOST_RESENDS:
                run.resends += 1  # the other nodes have begun, so this one is to catch up
                self._dispatcher.send(run, [slot.worker for slot in run.slots].index(worker))
            else:
                self._dispatcher.report(worker, m.Ended(run.id, m.RETURNED), now)

    def _remove(
        self, worker: Worker, reason: str, now: float, is_lost: bool, is_replaced: bool = False
    ) -> None:
        state = "lost" if is_lost else "stopped"
        self._registry.remove(worker, state, reason)
        if worker.peer is not None:
            self._by_peer.pop(worker.peer, None)
        self._events.add(
            now, WorkerGone(worker=worker.id, host=worker.profile.host, state=state, reason=reason)
        )
        at_walltime = worker.deadline is not None and worker.heard > worker.deadline - min(
            _NEAR_WALLTIME, (worker.deadline - worker.joined) / 10
        )
        message = f"{worker.label} was lost: {reason}"
        for run in sorted(worker.runs.values(), key=lambda run: -run.id):
            run.losses += is_lost
            if not is_lost:
                ended = m.Ended(run.id, m.RETURNED)
            elif run.started is None:
                ended = m.Ended(run.id, m.RETURNED, message=message)
            else:
                why = m.WALLTIME if at_walltime else m.WORKER_LOST
                duration = max(worker.heard - run.started, 0.0)
                last = worker.sample(run.id)
                ended = m.Ended(
                    run.id,
                    why,
                    duration=duration,
                    age=max(now - worker.heard, 0.0),
                    message=message,
                    cpu_time=last.cpu_time if last else None,
                    peak_mem=last.peak_mem if last else 0,
                    measured=last.measured if last else None,
                    is_made_up=True,
                )
            self._dispatcher.report(worker, ended, now)
        self._lifecycle.worker_holds_only(worker.id, ())
        if worker.group.allocation:
            self._allocator.worker_left(worker.group.allocation, is_lost, now, is_replaced)
