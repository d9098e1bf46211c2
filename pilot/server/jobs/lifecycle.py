"""The life of jobs and tasks: each task gets one outcome, and a job ends with its last task.

What follows from an end or a cancel is done at once, up to a slice in each turn. The rest is put
off, and a rebuilt state finds it again.
"""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from heapq import heappop, heappush

from pilot.model.job import CANCELED, DEPENDENCY, FAILED, FINISHED, RUNNING, WAITING
from pilot.model.matching import Request
from pilot.protocol.views import CallResult
from pilot.server.entities.job import AwaitedTask, Job, SharedTemplate, Task
from pilot.server.entities.run import Run, placed
from pilot.server.entities.task_states import TRANSITIONS
from pilot.server.jobs.ending_runs import EndingRuns
from pilot.server.jobs.job_parents import JobParents
from pilot.server.jobs.lookup import JobLookup
from pilot.server.jobs.slices import REST, Slicer, Steps
from pilot.server.jobs.task_news import TaskNews
from pilot.server.jobs.totals import Totals
from pilot.server.queueing.backlog import Backlog
from pilot.server.store.event_log import EventLog, JobEnded, TaskEnded
from pilot.server.store.reader import StoreReader
from pilot.server.store.records import Doubt, EndingRun, Outcome, Reopening
from pilot.server.store.retried import NEVER_RAN
from pilot.server.store.writer import StoreWriter

RECENT_JOBS = 40


class Lifecycle:
    def __init__(
        self,
        writer: StoreWriter,
        reader: StoreReader,
        lookup: JobLookup,
        backlog: Backlog,
        events: EventLog,
        slicer: Slicer,
    ) -> None:
        self.changed: dict[int, Job] = {}  # since the last `save`
        self.results: list[tuple[int, CallResult]] = []  # of function calls, by job
        self.recent: deque[Job] = deque(maxlen=RECENT_JOBS)
        self.totals = Totals(writer, reader, lookup.unended)
        self.voided: list[Run] = []  # runs of canceled tasks, which have yet to be killed
        self.ending_runs = EndingRuns(writer, reader)
        # Of the ending runs of an earlier state, which have no slots in this one.
        self.inherited_counters = {
            number: Request(counters=run.counters)
            for number, run in self.ending_runs.runs.items()
            if run.counters
        }
        for request in self.inherited_counters.values():
            backlog.count_run(request, 1)
        self.job_parents = JobParents(reader, lookup, self.ending_runs)
        self.task_news = TaskNews()
        self._reopenings: int = reader.meta("reopenings", 0)
        self._writer = writer
        self._slicer = slicer
        self._lookup = lookup
        self._backlog = backlog
        self._events = events
        self._changed_tasks: dict[Task, None] = {}
        self._canceling: dict[int, Job] = {}
        self._opening: deque[Job] = deque()  # submitted, and held until their turn
        self._beginnings: list[tuple[float, int]] = []  # a heap, of the jobs that are early
        self._allowance = slicer.units  # for all these, in this turn
        self._is_advancing = False

    @property
    def put_off(self) -> int:
        """For how many jobs work is left."""
        return len(self._opening) + len(self.job_parents.releases) + len(self._canceling)

    def is_releasing(self, job: int) -> bool:
        """Whether some job may have yet to learn of this one's end."""
        return self.job_parents.is_releasing(job) or self.is_opening

    @property
    def is_opening(self) -> bool:
        return bool(self._opening)

    def released(self, *, and_canceled: bool = False) -> Steps[None]:
        """Waits until each dependent knows of its parents' ends."""
        while self._opening or self.job_parents.releases or (and_canceled and self._canceling):
            if self._allowance <= 0:
                yield REST
            self.advance(self._slicer.now)

    def advance(self, now: float) -> None:
        if self._is_advancing:  # a loop, as recursion would overflow on long chains
            return
        self._is_advancing = True
        while self._allowance > 0 and (
            self._opening or self.job_parents.releases or self._canceling
        ):
            self._allowance -= 1
            if self._opening:
                self._open_next()
            elif self.job_parents.releases:
                self._release_next(now)
            else:
                self._cancel_next_call(now)
        self._is_advancing = False

    def open(self, job: Job) -> None:
        """Take in an unended job, and let its tasks wait if nothing holds them."""
        self._lookup.unended[job.id] = job
        record = job.record
        if (record.after or record.after_any) and job.started is None:
            self.job_parents.block(job)
        if job.has_task_parents:
            self._await_tasks(job)
        if record.begin is not None and record.begin > self._slicer.now:
            job.is_early = True
            heappush(self._beginnings, (record.begin, job.id))
        if job.canceling:
            self._canceling[job.id] = job
        self.enqueue(job)

    def tick(self, now: float) -> None:
        """Lets the jobs start whose `--begin` has come."""
        while self._beginnings and self._beginnings[0][0] <= now:
            job = self._lookup.unended.get(heappop(self._beginnings)[1])
            if job and job.is_early:
                job.is_early = False
                self.enqueue(job)

    def open_all(self, jobs: Sequence[Job]) -> None:
        """Several are opened in slices, in the order in which they would start."""
        if len(jobs) == 1:
            self.open(jobs[0])
            return
        for job in jobs:
            self._lookup.unended[job.id] = job
            job.blockers = 1
        self._opening += sorted(jobs, key=lambda job: -job.template.value.priority)

    def reopen(self, job: Job) -> None:
        """Makes an ended job unended again, as it is about to get waiting tasks."""
        self.totals.count_job(job.state, -1)
        self._reopenings += 1
        self._writer.put_meta("reopenings", self._reopenings)
        job.reopened = Reopening(self._reopenings, self._lookup.last_job)
        job.ended, job.passed = None, ()
        self._lookup.unended[job.id] = self.changed[job.id] = job
        self._writer.put_job_end(job.id, None, None)
        self.drop_recent(job.id)

    def drop_recent(self, job: int) -> None:
        for each in [each for each in self.recent if each.id == job]:
            self.recent.remove(each)

    def enqueue(self, job: Job) -> None:
        """Lets its waiting tasks start, unless it is held."""
        if job.is_held:
            return
        if job.task_class is None:
            self._backlog.add_job(job)
        for task in job.tasks.values():
            if task.run is None and task.task_class is None:
                self._let_wait(task)

    def dequeue(self, job: Job) -> None:
        self._backlog.remove(job)
        for task in job.tasks.values():
            self._backlog.remove(task)

    def set_template(self, job: Job, template: SharedTemplate) -> None:
        self.dequeue(job)
        job.template = template
        self._writer.put_job_template(job.id, template.id)
        if job.ended is None:
            self.enqueue(job)
        for each in self.recent if job.ended is not None else ():
            each.template = template if each.id == job.id else each.template

    def stop_awaiting(self, job: Job, parent: AwaitedTask) -> None:
        assert isinstance(job.awaited, set)
        job.awaited.remove(parent)
        if not parent[2]:  # stored, since that task may be retried
            job.passed += (parent[:2],)
            self.changed[job.id] = job
        self.enqueue(job)

    def make_ready(self, job: Job, ids: Sequence[int]) -> None:
        """These unready tasks may start now."""
        without_objects = [task for task in ids if task not in job.tasks]
        for task in filter(None, map(job.tasks.get, ids)):
            task.is_unready = False
            self.let_wait(task)
        job.unready -= len(without_objects)
        self.add_retried(job, dict.fromkeys(without_objects, NEVER_RAN))

    def add_retried(self, job: Job, outcomes: Mapping[int, Outcome]) -> None:
        """Lets these tasks wait without objects. They must count as waiting already."""
        if not outcomes:
            return
        job.retried += len(outcomes)
        if job.retried_tasks is None:
            self._lookup.find_retried(job)
        assert job.retried_tasks
        for task, outcome in outcomes.items():
            job.retried_tasks.add(task, outcome)
        self.changed[job.id] = job
        if not job.is_held:
            self._backlog.add_to_job(job, len(outcomes))

    def let_wait(self, task: Task) -> None:
        """Stores a task that has no run, and lets it start unless it is held."""
        self.touch(task)
        self._let_wait(task)

    def note_attempt(self, task: Task, outcome: Outcome) -> None:
        """An attempt has ended, and the task goes on."""
        self._writer.put_attempt(task.job.id, task.id, outcome)

    def issue_retried(self, job: Job, task_id: int) -> Task | None:
        """Gives a retried task its object, if it has none. It goes on waiting."""
        was_waiting = job.task_class is not None
        self._backlog.remove(job)
        if task := job.issue_retried(task_id):
            self.touch(task)
        if was_waiting:
            self._backlog.add_job(job)
            if task:
                self._let_wait(task)
        return task

    def touch(self, task: Task) -> None:
        self._changed_tasks[task] = None
        self.changed[task.job.id] = task.job

    def move(self, task: Task, state: str) -> None:
        """The one place where a task's state changes, and the counts of what runs with it."""
        assert (task.state, state) in TRANSITIONS, f"a {task.state} task cannot become {state}"
        job, change = task.job, (state == RUNNING) - (task.state == RUNNING)
        task.state = state
        if change:
            self.totals.running_jobs += bool(job.running + change) - bool(job.running)
            self.totals.running_tasks += change
            job.running += change
            if not job.running:
                job.end_stretch()

    def start(self, run: Run, now: float) -> None:
        """The run is now the first of its slot."""
        run.started = now
        if run.is_void:
            return
        job = run.task.job
        if not job.running:
            job.running_since = now
        self.move(run.task, RUNNING)
        if job.started is None:
            job.started = now
        self.changed[job.id] = job

    def requeue(self, task: Task) -> None:
        """Its run has ended, and it is to run again."""
        task.run = None
        self.move(task, WAITING)
        self.let_wait(task)

    def hold_in_doubt(self, task: Task, doubt: Doubt) -> None:
        """Its run has ended. Either `finish` or `free_from_doubt` is to follow."""
        task.doubt = doubt
        self.requeue(task)

    def free_from_doubt(self, task: Task) -> None:
        if task.doubt:
            self.note_attempt(task, task.doubt.outcome)
        task.doubt = None
        self.let_wait(task)

    def take_from_backlog(self, task: Task) -> None:
        self._backlog.remove(task)

    def is_held(self, task: Task) -> bool:
        """Whether a waiting task may not start, whatever becomes of its job's others."""
        return task.doubt is not None or task.is_unready or self.ending_runs.has(task)

    def run_is_gone(self, worker: int, run: int) -> None:
        """Nothing of it is left on this worker. What has waited for its processes may start."""
        if (ended := self.ending_runs.gone_from(worker, run)) is None:
            return
        if request := self.inherited_counters.pop(run, None):
            self._backlog.count_run(request, -1)
        if ended.job in self.task_news.children:
            self.task_news.add(ended.job, ended.task)
        job = self._lookup.unended.get(ended.job)
        if job and (task := job.tasks.get(ended.task)) and not (task.run or task.task_class):
            self._let_wait(task)
        if ended.job not in self.ending_runs:
            self.job_parents.processes_are_gone(ended.job)

    def worker_holds_only(self, worker: int, runs: Container[int]) -> None:
        for run in self.ending_runs.on(worker, except_for=runs):
            self.run_is_gone(worker, run)

    def finish(self, task: Task, outcome: Outcome, now: float, value: bytes | None = None) -> None:
        """Record the outcome of a task whose run has ended."""
        job = task.job
        self._end_task(task, outcome, now, value)
        most = job.template.value.max_fails
        if most is not None and job.failed >= most and outcome.state == FAILED:
            self.cancel_job(job, "max_fails", now)
        else:
            self._end_if_done(job, now)

    def cancel_tasks(self, job: Job, ids: Sequence[int], now: float, reason: str = "user") -> int:
        """Cancels those of these tasks that have not ended, and returns how many they are."""
        before, was_waiting = job.canceled, job.task_class is not None
        self._backlog.remove(job)
        for task_id in ids:
            position = job.position_of(task_id)
            if task := job.tasks.get(task_id):
                self._cancel(task, reason, now)
            elif position is not None and job.is_fresh(position):
                job.skip(position)
                self._record(job, task_id, Outcome(CANCELED, reason, ended=now), now)
            elif task := job.issue_retried(task_id):
                self._cancel(task, reason, now)
            elif position is not None and self._lookup.unready_without_objects(job, [task_id]):
                self._cancel_unready(job, task_id, reason, now)
        if was_waiting:
            self._backlog.add_job(job)
        self._end_if_done(job, now)
        return job.canceled - before

    def cancel_unready(self, job: Job, ids: Sequence[int], reason: str, now: float) -> None:
        for task_id in ids:
            self._cancel_unready(job, task_id, reason, now)
        self._end_if_done(job, now)

    def cancel_unready_rest(self, job: Job, spared: Sequence[int], now: float) -> None:
        """Cancels its unready tasks without objects, but for these. Ready ones become objects."""
        self._backlog.remove(job)
        while job.retried:
            self.let_wait(job.issue())
        for task in (job.add_task(task_id, 0) for task_id in spared):
            task.is_unready = True
            self.touch(task)
        job.unready -= len(spared)
        self._cancel_rest(job, DEPENDENCY, now)
        self._end_if_done(job, now)

    def close(self, job: Job, cut_short: str | None, now: float) -> None:
        """An open job takes no more calls."""
        job.is_open, job.cut_short = False, cut_short
        self.changed[job.id] = job
        self._end_if_done(job, now)

    def cancel_job(self, job: Job, reason: str, now: float) -> int:
        """Returns how many tasks that cancels, at once or in later turns."""
        if job.is_open and reason != "max_fails":  # a new job would count the failures anew
            self.close(job, reason, now)
        if job.canceling or job.ended is not None:
            return 0
        unended = job.waiting_rest + len(job.tasks)
        self._backlog.remove(job)
        if job.template.value.interpreter and job.fresh:  # each has a future that awaits its result
            job.canceling = reason
            self._canceling[job.id] = self.changed[job.id] = job
        else:
            self._cancel_rest(job, reason, now)
        for task in list(job.tasks.values()):
            self._cancel(task, reason, now)
        self._end_if_done(job, now)
        if job.canceling:
            self.advance(now)
        return unended

    def save(self) -> None:
        writer, self._allowance = self._writer, self._slicer.units
        for task in self._changed_tasks:
            writer.put_task(task.job.id, task.id, task.record())
        self._changed_tasks.clear()
        for job in self.changed.values():
            if job.ended is None:
                writer.put_progress(job.id, job.progress())
        self.changed.clear()
        self.totals.save()

    def _open_next(self) -> None:
        job = self._opening.popleft()
        if job.ended is None:
            job.blockers = 0
            self.open(job)

    def _await_tasks(self, job: Job) -> None:
        self.task_news.jobs.append(job)
        if job.started is None:
            to_end = set(job.record.after_any_tasks).difference(job.passed)
            job.awaited = {(*each, True) for each in job.record.after_tasks}
            job.awaited |= {(*each, False) for each in to_end}

    def _let_wait(self, task: Task) -> None:
        if not (task.task_class or task.job.is_held or self.is_held(task)):
            self._backlog.add_task(task)

    def _cancel_rest(self, job: Job, reason: str, now: float) -> None:
        if rest := job.waiting_rest:
            job.rest_canceled = (reason, now)
            job.canceled += rest
            job.cancel_reason = job.cancel_reason or reason
            self.totals.count_tasks(CANCELED, rest)
            self.changed[job.id] = job
            if job.id in self.task_news.children:
                self.task_news.add(job.id, None)

    def _cancel_next_call(self, now: float) -> None:
        job = next(reversed(self._canceling.values()))  # so a small one waits for no large one
        assert job.canceling
        self._cancel(job.issue(), job.canceling, now)
        self._end_if_done(job, now)

    def _cancel_unready(self, job: Job, task_id: int, reason: str, now: float) -> None:
        if task := job.tasks.get(task_id):
            self._cancel(task, reason, now)
        else:
            job.unready -= 1
            self._record(job, task_id, Outcome(CANCELED, reason, ended=now), now)

    def _cancel(self, task: Task, reason: str, now: float) -> None:
        outcome = Outcome(CANCELED, reason, attempt=task.attempt, ended=now)
        self._backlog.remove(task)
        if task.doubt:
            self.note_attempt(task, task.doubt.outcome)
        if run := task.run:
            if run.started is not None:
                outcome = placed(outcome, run)
                task.job.note_ran(run.started, now)
            run.is_void = True
            self.voided.append(run)
            holders = (slot.worker.id for slot in run.slots if run.id in slot.worker.runs)
            if workers := tuple(holders):
                ending = EndingRun(task.job.id, task.id, workers, run.request.counters)
                self.ending_runs.add(run.id, ending)
        self._end_task(task, outcome, now)

    def _end_task(
        self, task: Task, outcome: Outcome, now: float, value: bytes | None = None
    ) -> None:
        task.run = task.doubt = None
        if task.own and outcome.state != FINISHED:
            outcome, task.job.has_own_requests = outcome._replace(own=task.own), True
        self.move(task, outcome.state)
        del task.job.tasks[task.id]
        self._changed_tasks.pop(task, None)
        self._record(task.job, task.id, outcome, now, value)

    def _record(
        self, job: Job, task: int, outcome: Outcome, now: float, value: bytes | None = None
    ) -> None:
        state, reason = outcome.state, outcome.reason
        if state == FINISHED:
            job.finished += 1
        elif state == FAILED:
            job.failed += 1
            job.fail_reason = job.fail_reason or reason
        else:
            job.canceled += 1
            job.cancel_reason = job.cancel_reason or reason
        self.totals.count_tasks(state, 1)
        self.changed[job.id] = job
        self._writer.put_outcome(job.id, task, outcome, value, job.round)
        self._events.add(now, TaskEnded(job.id, task, state, reason, outcome.exit_code))
        if job.id in self.task_news.children:
            self.task_news.add(job.id, task)
        if job.template.value.interpreter:
            result = CallResult(task, state, reason, outcome.message, value)
            self.results.append((job.id, result))
            self.task_news.add_call(job.id, result)

    def _end_if_done(self, job: Job, now: float) -> None:
        if job.tasks or job.waiting_rest or job.ended is not None:
            return
        if job.canceling:
            job.canceling = None
            del self._canceling[job.id]
        if job.is_open:
            return
        job.ended = now
        job.chunk, job.is_early = (0, ()), False
        if job.has_task_parents:
            self.task_news.jobs.append(job)
        del self._lookup.unended[job.id]
        self.totals.count_job(job.state, 1)
        self.recent.append(job)
        # Written at once, because from now on the job is read from the store.
        self._writer.put_progress(job.id, job.progress())
        self._writer.put_job_end(job.id, job.state, now)
        event = JobEnded(job.id, job.state, job.record.name, job.record.campaign)
        self._events.notify(now, event, is_wanted=job.record.notify)
        if self.job_parents.job_ended(job):
            self.advance(now)

    def _release_next(self, now: float) -> None:
        job, is_doomed = self.job_parents.next_to_tell()
        if job and job.ended is None and is_doomed:
            self.cancel_job(job, DEPENDENCY, now)
        elif job and job.ended is None:
            job.blockers -= 1
            self.enqueue(job)
