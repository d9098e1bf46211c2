"""The life of allocations, without I/O: events and the time go in, effects come out.

Rules:
- A submission is accepted, rejected or unknown. Later listings settle an unknown one.
- A failed listing proves nothing; an allocation missing from two successful ones is gone.
- A suspended allocation is waited for. One whose workers are lost is, for a `worker_timeout`.
- An allocation is released whole: its workers are dismissed, then the batch job is canceled.
- A queue pauses after three allocations in a row that start none of their work.
- A queue that pq paused itself buys one allocation now and then, as a probe. It resumes when that
  starts a task, or, if it was paused for a rejection, when that is listed.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from autoalloc import dates, effects, releasing
from autoalloc.allocation import (
    ENDED,
    FAILED,
    PENDING,
    RUNNING,
    SUBMITTING,
    UNKNOWN,
    Account,
    Allocation,
    recipe_of,
)
from autoalloc.backends.base import Accepted, BackendError, Listed, Order, Rejected, Submission
from autoalloc.planner import Demand, Plan, plan
from autoalloc.queue import BATCH_BACKENDS, Queue, Site
from autoalloc.supply import MOST_STRIKES, Settings, Supply

KEPT_FILES = {FAILED: 10, ENDED: 200}  # per queue

_MISSES_THAT_PROVE = 2
_LOCAL_POLL = 0.5
_SHORTEST_POLL = 5.0  # between listings that silent workers call for
_RESTART_PATIENCE = 30.0
_TEARDOWN_GRACE = 60.0
_LATE_ARRIVAL = 3600.0  # how long listings still look for a submission that was given up on
_TEST_WALLTIME = 600.0
_SLOW_START = 15.0  # seconds without all its workers, after which an allocation's log is read
_TAIL_LINES = 15
_LOG_HEADING = "\nThe end of the log of"


class Allocator:
    """Buys, tracks and releases allocations.

    After each batch of events, its owner must store `changed`, stop the workers of `dismissed`,
    and then carry out `effects`.
    """

    def __init__(self, owner: str) -> None:
        self.supply = Supply(owner)
        self.plan = Plan()
        self.effects: list[effects.Effect] = []
        self.changed: dict[Allocation | Account, None] = {}
        self.dismissed: list[Allocation] = []
        self.site_trouble: dict[Site, str] = {}
        self.worker_timeout = 0.0
        self._next_listing: dict[Site, float] = {}
        self._last_asked: dict[Site, float] = {}  # of the listings that have returned
        self._written_off: dict[str, Allocation] = {}

    def configure(self, queues: Mapping[str, Queue], settings: Settings, now: float) -> None:
        self.supply.queues, self.supply.settings = queues, settings
        for name, queue in queues.items():
            account = self.supply.account(name)
            if account.recipe != recipe_of(queue):
                account.recipe, account.cpus, account.mem = recipe_of(queue), None, None
                if not account.paused_by_user:
                    account.start_afresh()
                self.changed[account] = None
            if account.paused and not account.paused_by_user and account.probe_at == math.inf:
                account.put_off_probe(now)  # an earlier server paused it
                for each in self.supply.live_in(name)[-1:]:
                    each.is_probe = not (each.worked or each.is_test)
        for site, due in self._next_listing.items():
            if due != math.inf:
                self._next_listing[site] = min(due, now + settings.poll_interval)
        for allocation in self.supply.live.values():
            if allocation.hopeless and self.supply.queue_has_changed(allocation):
                self.release(allocation, "its queue was changed", now)

    def adopt(self, allocation: Allocation, now: float) -> None:
        """Takes over an allocation that an earlier server stored."""
        if not allocation.is_live:
            self.supply.past.append(allocation)
            return
        self.supply.live[allocation.order.token] = allocation
        dates.pull_back(allocation, now)
        allocation.is_start_settled = allocation.started is not None
        allocation.last_needed = allocation.last_awaited = allocation.adopted = now
        allocation.idle_since = now if allocation.joined else None
        if allocation.state == SUBMITTING:
            allocation.state = UNKNOWN
        if allocation.released is not None:
            allocation.cancel_at = now

    def buy_for(self, demand: Demand, now: float, on_hold: Collection[str] = ()) -> None:
        self.plan = plan(self.supply, demand, now, on_hold)
        for allocation in self.plan.bought:
            self._submit(allocation)
            if allocation.is_probe:
                account = self.supply.account(allocation.queue.name)
                account.probes += 1
                account.put_off_probe(now)
        for allocation in list(self.supply.live.values()):
            if allocation.released is None and allocation.queue.name not in on_hold:
                self._release_if_useless(allocation, now)
        for allocation, why in releasing.in_the_way(self.supply, self.plan, on_hold, now):
            self.release(allocation, why, now)
        for allocation in self.supply.live.values() if self.plan.hindered else ():
            is_ending = now - (allocation.released or -math.inf) < _TEARDOWN_GRACE
            if is_ending and not allocation.workers:
                self._list_soon(allocation.queue.site)  # its place is free only once it is gone

    def buy_test(self, queue: Queue, now: float) -> Allocation:
        allocation = self.supply.add(shortened(queue), queue.nodes[0], now)
        allocation.is_test, allocation.is_probe = True, False
        self._submit(allocation)
        return allocation

    def tick(self, now: float) -> None:
        by_site = defaultdict(list)
        for allocation in self.supply.live.values():
            if allocation.state != SUBMITTING:
                by_site[allocation.queue.site].append(allocation.order)
            due = allocation.cancel_at is not None and now >= allocation.cancel_at
            if due and allocation.batch_id:
                allocation.cancel_at, allocation.canceled = math.inf, True
                self.effects.append(effects.Cancel(allocation.order, allocation.batch_id))
            self._read_log_if_slow(allocation, now)
        for token, allocation in list(self._written_off.items()):
            by_site[allocation.queue.site].append(allocation.order)
            if now > allocation.submitted + _LATE_ARRIVAL:
                del self._written_off[token]
        for site, orders in by_site.items():
            if now >= self._next_listing.get(site, now):
                self._next_listing[site] = math.inf
                self.effects.append(effects.List(site, orders, now))

    def release(self, allocation: Allocation, why: str, now: float, at_fault: bool = False) -> None:
        if allocation.released is not None or not allocation.is_live:
            return
        allocation.released, allocation.reason, allocation.at_fault = now, why, at_fault
        # If all its workers can be told to stop, give `teardown` time: the job then ends by itself.
        whole = allocation.workers >= allocation.order.nodes and not allocation.is_suspended
        allocation.cancel_at = now + _TEARDOWN_GRACE if whole else now
        self.dismissed.append(allocation)
        self.changed[allocation] = None

    def hasten(self, allocation: Allocation, now: float) -> None:
        """Cancels a released allocation without waiting for it to end by itself."""
        if not allocation.canceled:
            allocation.cancel_at = now

    def pause(self, name: str) -> None:
        account = self.supply.account(name)
        account.paused = f"by `pq alloc pause`; undo it with `pq alloc resume {name}`"
        account.paused_by_user, account.probe_at = True, math.inf
        self.changed[account] = None

    def resume(self, name: str) -> None:
        account = self.supply.account(name)
        account.start_afresh()
        account.excluded = ()
        self.changed[account] = None

    def exclude(self, allocation: Allocation, host: str) -> None:
        """Keeps `host` out of later allocations of every queue at this allocation's site."""
        for queue in self.supply.queues.values():
            account = self.supply.account(queue.name)
            same_site = queue.site == allocation.queue.site and queue.backend != "local"
            if same_site and host not in account.excluded:
                account.excluded += (host,)
                self.changed[account] = None

    def include(self, host: str) -> None:
        """Undoes `exclude`."""
        for account in self.supply.accounts.values():
            if host in account.excluded:
                account.excluded = tuple(each for each in account.excluded if each != host)
                self.changed[account] = None

    def ensure_listed(self, allocation: Allocation, since: float) -> bool:
        """Whether a suspension at that moment would be known by now, or cannot be learned.

        If not, the next listing is brought forward.
        """
        site = allocation.queue.site
        asked = self._last_asked.get(site, -math.inf)
        if allocation.queue.backend not in BATCH_BACKENDS or asked >= since:
            return True
        self._list_soon(site)
        return False

    def is_short_handed(self, allocation: Allocation, now: float) -> bool:
        """True if it has fewer workers than nodes, for good."""
        return (
            allocation.workers < allocation.order.nodes
            and not allocation.is_coming(now, self.supply.settings.startup_grace)
            and not allocation.awaits_workers(now, self.worker_timeout)
        )

    def worker_joined(
        self, allocation: Allocation, cpus: int, mem: int, now: float, node_script: str = ""
    ) -> None:
        allocation.first_joined = allocation.first_joined or now
        if node_script not in allocation.node_scripts:
            allocation.joined = min(allocation.joined + 1, allocation.order.nodes)
        if node_script:
            allocation.node_scripts.add(node_script)
        if allocation.released is None:
            allocation.at_fault = True  # whatever was decided when its last worker went
        if not allocation.worked:
            allocation.idle_since = now
        self._note_running(allocation, now)
        account = self.supply.account(allocation.queue.name)
        if not self.supply.queue_has_changed(allocation) or allocation.is_test:
            account.cpus = max(account.cpus or 0, cpus)
            account.mem = max(account.mem or 0, mem) or None
            self.changed[account] = None
        self.changed[allocation] = None

    def worker_left(
        self, allocation: Allocation, lost: bool, now: float, is_replaced: bool = False
    ) -> None:
        """With `is_replaced`, its node script is starting another."""
        if lost or is_replaced:
            allocation.last_loss = now
        if is_replaced:
            allocation.restart_due = now + min(_RESTART_PATIENCE, self.worker_timeout)
        if allocation.workers or not allocation.is_live:
            return
        is_to_blame = self.plan.has_work_for(allocation) and not allocation.was_missed
        allocation.last_seen = now
        if allocation.released is not None:
            return
        if allocation.last_loss and now < allocation.last_loss + self.worker_timeout:
            allocation.at_fault = is_to_blame
            self.changed[allocation] = None
        elif allocation.joined >= allocation.order.nodes:
            self.release(allocation, "its workers left", now, at_fault=is_to_blame)
            allocation.cancel_at = now + _TEARDOWN_GRACE

    def became_busy(self, allocation: Allocation) -> None:
        allocation.idle_since = None
        if not allocation.worked:
            allocation.worked = True
            account = self.supply.account(allocation.queue.name)
            account.strikes = account.probes = 0
            self._probe_passed(allocation)
            self.changed[allocation] = self.changed[account] = None

    def submitted(self, order: Order, submission: Submission, now: float) -> None:
        allocation = self.supply.live.get(order.token)
        if allocation is None:
            return
        account = self.supply.account(order.queue.name)
        self.changed[allocation] = None
        if isinstance(submission, Accepted):
            allocation.batch_id = submission.batch_id
            account.trouble, account.backoff, account.at_cap = None, 0.0, False
            if allocation.state != RUNNING:
                allocation.state = PENDING
        elif allocation.state == RUNNING:  # a worker has joined already
            return
        elif isinstance(submission, Rejected):
            allocation.at_fault = False
            self._end(allocation, FAILED, submission.message, now)
            if not submission.permanent:
                self._back_off(account, submission.message, now)
                account.at_cap = submission.at_cap
            else:
                self._rejected(allocation, submission.message, now)
        else:
            allocation.state = UNKNOWN
            if allocation.released is None:
                allocation.reason = submission.message

    def listed(
        self, request: effects.List, listing: Sequence[Listed] | BackendError, now: float
    ) -> None:
        interval = self.supply.settings.poll_interval
        local = request.site.backend == "local"
        self._next_listing[request.site] = now + (min(interval, _LOCAL_POLL) if local else interval)
        self._last_asked[request.site] = request.asked
        if isinstance(listing, BackendError):
            self.site_trouble[request.site] = str(listing)
            return
        self.site_trouble.pop(request.site, None)
        found = {entry.token: entry for entry in listing}
        for order in request.orders:
            entry = found.get(order.token)
            if allocation := self.supply.live.get(order.token):
                if entry:
                    self._observe(allocation, entry, request.asked, now)
                else:
                    self._miss(allocation, now)
            elif entry and entry.state != "ended" and order.token in self._written_off:
                self.effects.append(effects.Cancel(order, entry.batch_id))

    def canceled(self, order: Order, done: bool, now: float, for_good: bool = False) -> None:
        """The result of a `Cancel`. With `for_good` it counts as ended, as no listing follows."""
        if allocation := self.supply.live.get(order.token):
            interval = self.supply.settings.poll_interval
            allocation.cancel_at = now + (max(2 * interval, _TEARDOWN_GRACE) if done else interval)
            if done and for_good:
                self._end(allocation, ENDED, allocation.reason, now)

    def logs_read(self, order: Order, text: str) -> None:
        tail = "\n".join(text.strip().splitlines()[-_TAIL_LINES:])[-4000:]
        account = self.supply.account(order.queue.name)
        if allocation := self.supply.live.get(order.token):
            allocation.last_words = tail.rpartition("\n")[2]
        elif tail and account.paused and not account.paused_by_user:
            cause = account.paused.partition(_LOG_HEADING)[0]
            account.paused = f"{cause}{_LOG_HEADING} {order.id}:\n{tail}"
            self.changed[account] = None

    def _submit(self, allocation: Allocation) -> None:
        self.changed[allocation] = self.changed[self.supply.account(allocation.queue.name)] = None
        self.effects.append(effects.Submit(allocation.order))

    def _release_if_useless(self, allocation: Allocation, now: float) -> None:
        supply = self.supply
        if found := releasing.why_useless(allocation, supply, self.plan, self.worker_timeout, now):
            self.release(allocation, found.why, now, found.at_fault)
            if found.was_early:
                queue = allocation.queue
                until = now + queue.buy_ahead + (queue.walltime or 0.0)
                supply.account(queue.name).was_early_until = until

    def _list_soon(self, site: Site) -> None:
        if (due := self._next_listing.get(site, math.inf)) != math.inf:
            asked = self._last_asked.get(site, -math.inf)
            self._next_listing[site] = min(due, asked + _SHORTEST_POLL)

    def _read_log_if_slow(self, allocation: Allocation, now: float) -> None:
        """Workers that cannot reach the server can say so nowhere else."""
        started, settings = allocation.started, self.supply.settings
        if started is None or not allocation.is_coming(now, settings.startup_grace):
            return
        rest = max(settings.poll_interval, _SLOW_START)
        if now >= max(started + _SLOW_START, allocation.log_read + rest):
            allocation.log_read = now
            self.effects.append(effects.ReadLogs(allocation.order))

    def _observe(self, allocation: Allocation, entry: Listed, asked: float, now: float) -> None:
        before = (allocation.batch_id, allocation.shown_state, allocation.started)
        allocation.batch_id, allocation.misses = entry.batch_id, 0
        allocation.held_up_by = entry.held_up_by
        if entry.rejected:
            allocation.at_fault = False
            self._end(allocation, FAILED, entry.reason, now)
            self._rejected(allocation, entry.reason or "no reason was given", now)
            return
        if entry.state == "ended":
            dates.note_start(allocation, entry, now)
            if entry.interrupted and not allocation.canceled:
                allocation.at_fault = False
            reasons = dict.fromkeys(filter(None, (self._release_reason(allocation), entry.reason)))
            ended = dates.end_of(allocation, entry, now)
            self._end(allocation, ENDED, "; ".join(reasons) or None, ended)
            return
        allocation.last_seen = now
        if not entry.hopeless and not self.supply.account(allocation.queue.name).strikes:
            self._probe_passed(allocation)
        if entry.state == "suspended":
            allocation.suspended_since = allocation.suspended_since or now
        else:
            allocation.end_suspension(now)
        if entry.state != "pending":
            dates.note_start(allocation, entry, now)
            self._note_running(allocation, now)
            allocation.reason = allocation.reason or entry.reason
        elif not allocation.joined:
            allocation.state, allocation.started = PENDING, None
            allocation.last_pending, allocation.is_start_settled = asked, False
            allocation.seconds_suspended = 0.0
            allocation.hopeless, allocation.estimated_start = entry.hopeless, entry.started
            if allocation.released is None:
                allocation.reason = entry.reason
        if before != (allocation.batch_id, allocation.shown_state, allocation.started):
            self.changed[allocation] = None

    def _note_running(self, allocation: Allocation, now: float) -> None:
        allocation.state, allocation.started = RUNNING, allocation.started or now
        allocation.hopeless, allocation.estimated_start = False, None
        allocation.reason = self._release_reason(allocation)

    def _release_reason(self, allocation: Allocation) -> str | None:
        return None if allocation.released is None else allocation.reason

    def _miss(self, allocation: Allocation, now: float) -> None:
        """Notes that a successful listing did not show this allocation."""
        allocation.misses += 1
        if allocation.misses < _MISSES_THAT_PROVE:
            return
        if allocation.state == UNKNOWN:
            message = "it never reached the batch system"
            if allocation.reason and allocation.released is None:
                message += f": {allocation.reason}"
            allocation.at_fault = False
            self._written_off[allocation.order.token] = allocation
            self._end(allocation, FAILED, message, now)
            self._back_off(self.supply.account(allocation.queue.name), message, now)
            return
        ended = max(allocation.last_seen or 0.0, allocation.released or 0.0) or now
        if allocation.started is not None and allocation.queue.walltime is not None:
            lifetime = allocation.queue.walltime + allocation.seconds_suspended
            ended = min(ended, allocation.started + lifetime)
        reason = self._release_reason(allocation) or "the batch system no longer lists it"
        self._end(allocation, ENDED, reason, ended)

    def _end(self, allocation: Allocation, state: str, reason: str | None, when: float) -> None:
        account = self.supply.account(allocation.queue.name)
        fault = allocation.at_fault and not allocation.worked and not allocation.was_missed
        allocation.state, allocation.reason = FAILED if fault else state, reason
        allocation.ended = max(when, allocation.started or 0.0)
        allocation.end_suspension(allocation.ended)
        account.spent += allocation.node_hours_paid(when)
        del self.supply.live[allocation.order.token]
        self.dismissed.append(allocation)
        self.changed[allocation] = self.changed[account] = None
        self._keep_files(allocation)
        if allocation.batch_id:
            self._place_is_free(allocation.queue.site)
        if fault and not allocation.is_test and not self.supply.queue_has_changed(allocation):
            account.strikes += 1
            if account.strikes >= MOST_STRIKES and (allocation.is_probe or not account.paused):
                how = f"; {allocation.order.id} ended with: {reason}" if reason else ""
                self._pause(
                    account, f"{account.strikes} allocations in a row ran no task{how}", when
                )
                self.effects.append(effects.ReadLogs(allocation.order))

    def _keep_files(self, allocation: Allocation) -> None:
        """Adds an ended allocation to those whose files are kept, and discards the oldest."""
        past = self.supply.past
        past.append(allocation)
        name, state = allocation.queue.name, allocation.state
        alike = [each for each in past if each.queue.name == name and each.state == state]
        for old in alike[: -KEPT_FILES[state]]:
            past.remove(old)
            self.effects.append(effects.Discard(old.order))

    def _rejected(self, allocation: Allocation, message: str, now: float) -> None:
        if not allocation.is_test and not self.supply.queue_has_changed(allocation):
            account = self.supply.account(allocation.queue.name)
            self._pause(account, f"the request was rejected: {message}", now)

    def _pause(self, account: Account, why: str, now: float) -> None:
        if not account.paused_by_user:
            account.paused = why
            account.put_off_probe(now)
            self.changed[account] = None

    def _probe_passed(self, allocation: Allocation) -> None:
        account = self.supply.account(allocation.queue.name)
        if allocation.is_probe and not account.paused_by_user:
            account.unpause()
            self.changed[account] = None
        allocation.is_probe = False

    def _back_off(self, account: Account, message: str, now: float) -> None:
        account.back_off(message, self.supply.settings.poll_interval, now)

    def _place_is_free(self, site: Site) -> None:
        for name, queue in self.supply.queues.items():
            if queue.site == site and (account := self.supply.account(name)).at_cap:
                account.retry_at = 0.0


def shortened(queue: Queue) -> Queue:
    """The queue as `pq alloc test` buys from it."""
    return replace(queue, walltime=queue.walltime and min(queue.walltime, _TEST_WALLTIME))
