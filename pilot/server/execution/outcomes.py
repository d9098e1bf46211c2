"""What the end of a run means for its task: an outcome, a retry or a restart."""

from pilot.model.changes import Requests, grown
from pilot.model.job import CANCELED, CONTINUE_EXIT_CODE, FAILED, FINISHED
from pilot.model.matching import Request
from pilot.model.units import format_duration, format_size, total
from pilot.protocol import messages as m
from pilot.server.entities.run import Run, batch_id, over_nodes, queue_name, succeeded
from pilot.server.execution import bounces
from pilot.server.execution.node_health import NodeHealth
from pilot.server.execution.throttles import Throttles
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.queueing.backlog import Backlog
from pilot.server.store.event_log import EventLog, TaskRequeued
from pilot.server.store.records import Doubt, Outcome

CONTINUED = "continued"  # the state of an attempt that asked for another

_LIMITS = {m.MEMORY: "mem", m.TIMEOUT: "time"}
_FAILURES = (m.EXIT, m.LAUNCH, m.TIMEOUT, m.MEMORY)
# When a run's nodes report different reasons, the first of these is taken as the cause.
_ROOT_CAUSES = (
    *(m.RETURNED, m.CANCELED, m.REQUEUED),
    *(m.WALLTIME, m.WORKER_LOST, m.MEMORY, m.TIMEOUT),
)


class Outcomes:
    def __init__(
        self,
        lifecycle: Lifecycle,
        backlog: Backlog,
        registry: WorkerRegistry,
        health: NodeHealth,
        throttles: Throttles,
        events: EventLog,
    ) -> None:
        self.is_stopping = False  # tasks that a stopping server ends lose no restart
        self._lifecycle = lifecycle
        self._backlog = backlog
        self._registry = registry
        self._health = health
        self._throttles = throttles
        self._events = events

    def settle(self, run: Run, ended: m.Ended, now: float) -> None:
        task, reason = run.task, ended.reason
        if reason == m.RETURNED:
            self._returned(run, ended, now)
            return
        task.bounces = 0
        end = _end_of(run, ended, now)
        task.job.note_ran(end - ended.duration, end)
        if task.job.throttle and not ended.shortage:
            task.job.throttle.has_run = True
        for slot in run.slots:
            slot.worker.bounce_rounds = 0
        if succeeded(ended):
            self._backlog.note_success(run, ended.duration, now)
            self._lifecycle.finish(
                task, _outcome(run, ended, FINISHED, None, now), now, ended.value
            )
            self._health.note_success(run, now)  # last, as it may reach the job's --max-fails
        elif reason == m.CANCELED:
            ended = ended._replace(message="it canceled itself")
            self._lifecycle.finish(task, _outcome(run, ended, CANCELED, "user", now), now)
        elif reason == m.REQUEUED:
            self._requeue(run, ended, "was requeued", "continue", now)
        elif ended.shortage:
            self._hold_back(run, ended, now)
        elif _asks_to_continue(ended):
            self._requeue(run, ended, "asked to be continued", "continue", now)
        elif ended.warned and reason != m.WORKER_LOST:
            self._restart(run, ended._replace(reason=m.WALLTIME), now)
        elif reason == m.TIMEOUT and run.has_new_time and ended.duration < (run.request.time or 0):
            late = ended._replace(message="it timed out before its new --time had reached it")
            self._restart(run, late, now)
        elif ended.measured and ended.measured.is_over_share and reason == m.MEMORY:
            self._fail(run, ended, now)  # a larger --mem would not help
        elif reason in _LIMITS and (requests := grown(task.requests, run.request, _LIMITS[reason])):
            task.requests = requests
            self._requeue(run, ended, _outgrew(run.request, requests, reason), reason, now)
        elif reason in _FAILURES:
            self._fail(run, ended, now)
        elif self.is_stopping:
            self._requeue(run, ended, "was ended by `pq server stop`", "server_stopped", now)
        else:
            lost = ended if reason == m.WALLTIME else ended._replace(reason=m.WORKER_LOST)
            self._restart(run, lost, now)

    def _returned(self, run: Run, ended: m.Ended, now: float) -> None:
        task = run.task
        first_node = run.reports.get(run.slots[0].worker.id, ended)
        everywhere = run.reports and task.job.template.value.each_node
        # A lost worker's prefetched run may have begun, so its number is not used again.
        if first_node.reason == m.RETURNED and not everywhere and ended.message is None:
            task.attempt -= 1
        else:
            task.may_linger = True
        worker = bounces.bounced_from(run)
        if worker and not bounces.has_run_out_of_time(worker, run, now):
            bounces.note_bounce(self._registry, worker, run, now)
            task.bounces += 1
            if task.bounces >= bounces.MOST_BOUNCES:
                message = (
                    f"it {bounces.described(task)}, last by {worker.label}. See that worker's log"
                )
                ended = ended._replace(message=message)
                self._lifecycle.finish(task, _outcome(run, ended, FAILED, m.LAUNCH, now), now)
                return
        self._lifecycle.requeue(task)

    def _fail(self, run: Run, ended: m.Ended, now: float) -> None:
        task, worker = run.task, run.slots[0].worker
        is_retried = task.failures < task.job.template.value.retries
        is_in_doubt = ended.reason in (m.EXIT, m.LAUNCH) and self._health.note_failure(
            run, ended, is_retried, now
        )
        if is_retried:
            task.failures += 1
            task.avoid = worker.id, worker.profile.host
            how = f"exit code {ended.exit_code}" if ended.reason == m.EXIT else ended.reason
            self._requeue(run, ended, f"failed on {worker.profile.host} ({how})", ended.reason, now)
        else:
            outcome = _outcome(run, ended, FAILED, ended.reason, now)
            if is_in_doubt:
                self._lifecycle.hold_in_doubt(task, Doubt(worker.id, outcome, ended.has_begun))
            else:
                self._lifecycle.finish(task, outcome, now, ended.value)

    def _hold_back(self, run: Run, ended: m.Ended, now: float) -> None:
        """A shortage costs no retry. It costs a restart only if the command had started."""
        task, most = run.task, run.task.job.template.value.max_restarts
        self._throttles.note_shortage(run, ended, now)
        task.goes_last = ended.shortage == m.SHORT_OF_FILES
        cause = (ended.message or "A shortage").rstrip(".")
        if not ended.has_begun:
            task.attempt -= 1
            task.note = f"last start was put off. {cause}"
            self._lifecycle.requeue(task)
        elif task.restarts < most:
            task.restarts += 1
            self._requeue(run, ended, f"met a shortage. {cause}", "shortage", now)
        else:
            ended = ended._replace(message=f"{cause}, and --max-restarts {most} allows no more")
            self._lifecycle.finish(task, _outcome(run, ended, FAILED, ended.reason, now), now)

    def _restart(self, run: Run, ended: m.Ended, now: float) -> None:
        task, template = run.task, run.task.job.template.value
        allocation = run.slots[0].worker.group.allocation
        whole = allocation.queue.task_time if allocation else None
        out_of_time = ended.reason == m.WALLTIME
        usual = "its walltime ran out" if out_of_time else "its worker ended"
        if allocation and allocation.released is not None and not out_of_time:
            usual = f"its allocation {allocation.order.id} was given up: {allocation.reason}"
        cause = (ended.message or usual).rstrip(".")
        if out_of_time and template.signal is None and run.slots[0].has_it_all(ended.duration):
            message = (
                f"it outlasted a whole allocation, after {format_duration(ended.duration)}. "
                "Use a queue with a longer walltime, or checkpoint with --signal"
            )
        elif task.restarts >= template.max_restarts:
            message = f"{cause}, and --max-restarts {template.max_restarts} allows no more"
        else:
            task.restarts += 1
            if out_of_time and allocation and whole and template.signal is None:
                # Next time, demand twice as much walltime, or it may be cut short again. Short
                # allocations could use up its restarts that way, so after one it demands all.
                needed = whole if allocation.order.min_walltime else 2 * ended.duration // 10 * 10
                task.min_time = needed if needed > task.requests[0].time_needed else None
            self._requeue(run, ended, f"was cut short: {cause}", ended.reason, now)
            return
        outcome = _outcome(run, ended._replace(message=message), FAILED, ended.reason, now)
        self._lifecycle.finish(task, outcome, now)

    def _requeue(self, run: Run, ended: m.Ended, what: str, reason: str, now: float) -> None:
        task = run.task
        task.note = f"attempt {run.attempt} {what}"
        state = CONTINUED if reason == "continue" else FAILED
        self._lifecycle.note_attempt(task, _outcome(run, ended, state, reason, now))
        task.may_linger |= any(slot.worker.is_gone for slot in run.slots)
        self._events.add(
            now, TaskRequeued(job=task.job.id, task=task.id, attempt=run.attempt, reason=reason)
        )
        self._lifecycle.requeue(task)


def joint_report(run: Run) -> m.Ended:
    """One report for all the nodes of a run."""
    first = run.reports[run.slots[0].worker.id]
    reports = list(run.reports.values())
    measured = over_nodes([each.measured for each in reports])
    if succeeded(first) and not any(each.reason in (m.CANCELED, m.REQUEUED) for each in reports):
        return first._replace(measured=measured)
    causes = [each for reason in _ROOT_CAUSES for each in reports if each.reason == reason]
    causes += [each._replace(reason=m.LAUNCH) for each in reports if each.shortage]
    causes += [each for each in reports if each.reason != m.KILLED and not succeeded(each)]
    cause = causes[0] if causes else first
    # The other nodes tell the first their CPU time at the end, unless either side was lost.
    untold = [each for each in reports if each is first or first.is_made_up or each.is_made_up]
    return cause._replace(
        duration=max(first.duration, cause.duration),
        cpu_time=total(each.cpu_time for each in untold),
        measured=measured,
        has_begun=first.has_begun,
        peak_mem=max(each.peak_mem for each in reports),
        stderr_tail=cause.stderr_tail or first.stderr_tail,
        stdout_tail=cause.stdout_tail or first.stdout_tail,
        extents=first.extents,
        checksums=first.checksums,
        warned=any(each.warned for each in reports),
        warned_of_limit=any(each.warned_of_limit for each in reports),
    )


def _asks_to_continue(ended: m.Ended) -> bool:
    was_signalled = ended.warned or ended.warned_of_limit
    return was_signalled and ended.reason == m.EXIT and ended.exit_code == CONTINUE_EXIT_CODE


def _outgrew(ran: Request, requests: Requests, reason: str) -> str:
    new = requests[ran.alternative]
    if reason == m.MEMORY:
        return f"went over --mem {format_size(ran.mem)}, so it now has {format_size(new.mem)}"
    before, after = (format_duration(each.time or 0.0) for each in (ran, new))
    return f"reached --time {before}, so it now has {after}"


def _end_of(run: Run, ended: m.Ended, now: float) -> float:
    return min(max(now - ended.age, run.assigned + ended.duration), now)


def _outcome(run: Run, ended: m.Ended, state: str, reason: str | None, now: float) -> Outcome:
    end = _end_of(run, ended, now)
    return Outcome(
        state,
        reason,
        ended.exit_code,
        ended.signal,
        run.attempt,
        queue_name(run),
        batch_id(run),
        tuple([slot.worker.profile.host for slot in run.slots]),
        end - ended.duration,
        end,
        ended.cpu_time,
        ended.peak_mem,
        ended.message,
        ended.stderr_tail,
        run.request,
        ended.stdout_tail,
        None,  # `Lifecycle` adds a task's own requests
        ended.extents,
        ended.checksums,
        ended.measured,
        run.cpus,
        run.gpus,
    )
