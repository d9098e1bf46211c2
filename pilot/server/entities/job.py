"""Jobs and tasks in memory. An array is a cursor and counts; only tasks given out are objects."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pilot.model.changes import Requests
from pilot.model.job import CANCELED, FAILED, FINISHED, RUNNING, WAITING, TaskName, Template
from pilot.model.ranges import Span, TaskIds
from pilot.model.slurm_ids import SlurmIds
from pilot.protocol import features
from pilot.server.entities.pace import Pace
from pilot.server.entities.task_states import ASSIGNED
from pilot.server.entities.throttle import Throttle
from pilot.server.store.records import (
    Doubt,
    JobRecord,
    LostRun,
    ProgressRecord,
    Reopening,
    TaskRecord,
)
from pilot.server.store.retried import RetriedTasks

if TYPE_CHECKING:
    from pilot.server.entities.run import Run
    from pilot.server.entities.task_class import TaskClass

AwaitedTask = tuple[int, int, bool]  # a job, a task, and whether that must finish

_NONE_SKIPPED: frozenset[int] = frozenset()
_NO_JOBS: frozenset[int] = frozenset()
_NONE_AWAITED: frozenset[AwaitedTask] = frozenset()


class SharedEnvironment:
    __slots__ = ("__weakref__", "digest", "id", "value")

    def __init__(self, environment: int, digest: bytes, value: bytes) -> None:
        self.id = environment
        self.digest = digest
        self.value = value


class SharedTemplate:
    """A template with its id in the store, which is never reused."""

    __slots__ = ("__weakref__", "environment", "id", "needs", "value")

    def __init__(self, template: int, value: Template, environment: SharedEnvironment) -> None:
        self.id = template
        self.environment = environment
        self.value = value._replace(environment=environment.value)
        self.needs = features.needed_for(value)

    @property
    def units(self) -> int:
        """What storing it costs in a slice."""
        script = self.value.script
        return 4 + (len(script.body if script else b"") + len(self.value.input or b"")) // 4096


class SharedRuns:
    """The runs of an executor's jobs, which count together against its limits."""

    __slots__ = ("__weakref__", "active", "classes", "on_hosts")

    def __init__(self) -> None:
        self.active = 0
        self.on_hosts: Counter[str] = Counter()
        self.classes: dict[TaskClass, None] = {}  # in which their tasks may wait


class Job:
    """A submitted command or array.

    Users know its tasks by id. Here they also have positions, which count from 0.
    """

    __slots__ = (
        *("active", "blockers", "cancel_reason", "canceled", "chunk", "count", "cursor", "ended"),
        *("fail_reason", "failed", "finished", "id", "ids", "record", "rest_canceled", "running"),
        *("canceling", "retried", "retried_tasks", "round", "skipped", "started", "task_class"),
        *("pace", "step_before", "tasks", "template", "throttle"),
        *("awaited", "has_own_requests", "is_early", "on_hold", "passed", "reopened", "unready"),
        *("buys_again", "on_hosts", "ran", "running_since", "stretch"),
        *("cut_short", "is_open", "reads", "shared_runs"),
    )

    def __init__(self, job: int, template: SharedTemplate, record: JobRecord) -> None:
        self.id = job
        self.template = template
        self.record = record
        self.ids = TaskIds(record.array) if record.array else None
        self.count = self.ids.count if self.ids else record.entries or 1
        self.unready = self.count if record.after_each else 0  # see `task_parents.py`
        self.cursor = self.unready  # positions below it are unready, given out or ended
        self.skipped: set[int] | frozenset[int] = _NONE_SKIPPED  # canceled, past the cursor
        self.rest_canceled: tuple[str, float] | None = None  # why and when, past the cursor
        self.round = 0  # how often it was retried
        self.retried = 0  # tasks that wait again since then, and have no object yet
        self.retried_tasks: RetriedTasks | None = None  # where those are, if there are any
        self.canceling: str | None = None  # the reason, while its calls are canceled in slices
        self.tasks: dict[int, Task] = {}  # by id
        self.running = self.finished = self.failed = self.canceled = 0
        self.active = 0  # runs that workers hold
        self.fail_reason: str | None = None
        self.cancel_reason: str | None = None
        self.started: float | None = None
        self.ended: float | None = None
        self.blockers = 0  # unended jobs that it comes after
        self.awaited: set[AwaitedTask] | frozenset[AwaitedTask] = _NONE_AWAITED
        self.passed: tuple[TaskName, ...] = ()
        self.reopened: Reopening | None = None
        self.on_hold = record.hold
        self.is_early = False  # its `--begin` has yet to come
        self.has_own_requests = False
        self.on_hosts: Counter[str] | None = None  # its runs, if it has --max-per-node
        self.buys_again = 0.0  # after two allocations on one host were of no use to it
        self.ran: float | None = 0.0  # these two are as in `ProgressRecord`
        self.stretch: tuple[float, float] | None = None
        self.running_since = 0.0
        self.throttle: Throttle | None = None
        self.pace: Pace | None = None  # see `Paces`
        self.step_before: Pace | None = None  # of a parent with the same request
        self.task_class: TaskClass | None = None  # where its fresh tasks wait
        self.chunk: tuple[int, Sequence[str | bytes]] = (0, ())  # cached entries, from a position
        self.is_open = bool(self.lease)  # these three are as in `ProgressRecord`
        self.cut_short: str | None = None
        self.reads = _NO_JOBS
        self.shared_runs: SharedRuns | None = None

    @property
    def lease(self) -> str:
        interpreter = self.template.value.interpreter
        return interpreter.lease if interpreter else ""

    @property
    def slurm_ids(self) -> SlurmIds | None:
        template = self.template.value
        is_slurm_s = template.script and template.dialect == "slurm"
        return SlurmIds(self.record.serial, self.count) if is_slurm_s else None

    @property
    def parallel(self) -> int:
        """The runs that count against its --max-parallel."""
        return (self.shared_runs or self).active

    def count_active(self, change: int) -> None:
        self.active += change
        if self.shared_runs:
            self.shared_runs.active += change

    @property
    def is_array(self) -> bool:
        return self.ids is not None or self.record.entries is not None

    @property
    def spans(self) -> tuple[Span, ...]:
        """Its tasks' ids."""
        return self.record.array or ((0, self.count, 1),)

    @property
    def fresh(self) -> int:
        """Tasks that wait, have no object, and are ready."""
        if self.rest_canceled:
            return 0
        return self.count - self.cursor - len(self.skipped) + self.retried

    @property
    def rest(self) -> int:
        """Tasks with no object, and no outcome that counts. All wait, or all are canceled."""
        return self.count - self.cursor - len(self.skipped) + self.retried + self.unready

    @property
    def waiting_rest(self) -> int:
        return 0 if self.rest_canceled else self.rest

    @property
    def has_task_parents(self) -> bool:
        record = self.record
        return bool(record.after_each or record.after_tasks or record.after_any_tasks)

    @property
    def is_held(self) -> bool:
        """Whether its tasks stay out of the backlog."""
        return bool(
            self.blockers or self.canceling or self.awaited or self.on_hold or self.is_early
        )

    @property
    def units(self) -> int:
        """What a change to it costs in a slice: its row is written anew, and may be long."""
        record = self.record
        size = sum(map(len, record.command)) + 8 * (len(record.after) + len(record.after_any))
        size += 16 * (len(record.after_tasks) + len(record.after_any_tasks))
        return 1 + size // 300 + len(self.tasks)

    @property
    def waiting(self) -> int:
        return self.count - self.running - self.finished - self.failed - self.canceled

    @property
    def state(self) -> str:
        if self.ended is None:
            return RUNNING if self.running else WAITING
        return FAILED if self.failed else CANCELED if self.canceled or self.cut_short else FINISHED

    @property
    def reason(self) -> str | None:
        """Why it did not finish, once it has ended."""
        if self.ended is None:
            return None
        return self.fail_reason or self.cut_short or self.cancel_reason

    def id_at(self, position: int) -> int:
        return self.ids.at(position) if self.ids else position

    def position_of(self, task: int) -> int | None:
        if self.ids:
            return self.ids.position(task)
        return task if 0 <= task < self.count else None

    def is_fresh(self, position: int) -> bool:
        return not self.rest_canceled and position >= self.cursor and position not in self.skipped

    def issue(self) -> "Task":
        """Make the next fresh task an object."""
        if self.retried_tasks:
            return self._revive(*self.retried_tasks.take_next(self.retried))
        task = Task(self, self.id_at(self.cursor), self.cursor)
        self.tasks[task.id] = task
        self.cursor += 1
        if self.skipped:
            self._pass_skipped()
        return task

    def issue_canceled(self, task_id: int) -> "Task":
        """Makes one of the `rest` an object, although those are canceled."""
        attempts = self.retried_tasks.take(task_id) if self.retried_tasks else None
        if attempts is not None:
            return self._revive(task_id, attempts)
        task = self.add_task(task_id, 0)
        if self.record.after_each:
            self.unready -= 1
        else:
            self.skip(task.position)
        return task

    def add_task(self, task_id: int, attempts: int) -> "Task":
        position = self.position_of(task_id)
        assert position is not None
        task = self.tasks[task_id] = Task(self, task_id, position)
        task.attempt, task.may_linger = attempts, attempts > 0
        return task

    def note_ran(self, start: float, end: float) -> None:
        """An attempt has ended, which still counts as running."""
        first, last = self.stretch or (start, end)
        self.stretch = min(first, start), max(last, end)

    def end_stretch(self) -> None:
        if self.stretch and self.ran is not None:
            self.ran += self.stretch[1] - self.stretch[0]
        self.stretch = None

    def time_run(self, now: float) -> float | None:
        """For how long any of its tasks has run."""
        if self.started is None:
            return None
        if self.ran is None:
            return max((self.ended or now) - self.started, 0.0)
        since = min(self.running_since, self.stretch[0]) if self.stretch else self.running_since
        return self.ran + (max(now - since, 0.0) if self.running else 0.0)

    def issue_retried(self, task: int) -> "Task | None":
        """Makes this task an object, if it is a retried one without. Leave the backlog first."""
        if not self.retried_tasks or self.rest_canceled:
            return None
        attempts = self.retried_tasks.take(task)
        return None if attempts is None else self._revive(task, attempts)

    def _revive(self, task_id: int, attempts: int) -> "Task":
        task = self.add_task(task_id, attempts)
        self.retried -= 1
        if not self.retried:
            self.retried_tasks = None
        return task

    def skip(self, position: int) -> None:
        if not isinstance(self.skipped, set):
            self.skipped = set()
        self.skipped.add(position)
        self._pass_skipped()

    def _pass_skipped(self) -> None:
        assert isinstance(self.skipped, set)
        while self.cursor in self.skipped:
            self.skipped.remove(self.cursor)
            self.cursor += 1

    def progress(self) -> ProgressRecord:
        return ProgressRecord(
            self.count,
            self.cursor,
            tuple(self.skipped),
            self.rest_canceled,
            self.finished,
            self.failed,
            self.canceled,
            self.fail_reason,
            self.cancel_reason,
            self.started,
            self.ended,
            self.round,
            self.retried,
            self.canceling,
            self.unready,
            self.on_hold,
            self.reopened,
            self.passed,
            self.has_own_requests,
            self.ran,
            self.stretch,
            self.is_open,
            self.cut_short,
            tuple(self.reads),
        )

    def restore(self, progress: ProgressRecord) -> None:
        self.count, self.cursor = progress.count, progress.cursor
        self.skipped = set(progress.skipped) or _NONE_SKIPPED
        self.rest_canceled = progress.rest_canceled
        self.finished, self.failed = progress.finished, progress.failed
        self.canceled = progress.canceled
        self.fail_reason, self.cancel_reason = progress.fail_reason, progress.cancel_reason
        self.started, self.ended = progress.started, progress.ended
        self.round, self.retried = progress.round, progress.retried
        self.canceling, self.unready = progress.canceling, progress.unready
        self.on_hold, self.reopened = progress.on_hold, progress.reopened
        self.passed, self.has_own_requests = progress.passed, progress.has_own_requests
        self.ran = 0.0 if progress.started is None else progress.ran
        self.stretch = progress.stretch
        self.is_open, self.cut_short = progress.is_open, progress.cut_short
        self.reads = frozenset(progress.reads) or _NO_JOBS


class Task:
    __slots__ = (
        *("attempt", "avoid", "bounces", "failures", "id", "job", "may_linger", "min_time"),
        *("note", "position", "restarts", "run", "state", "task_class"),
        *("doubt", "goes_last", "is_unready", "lost_run", "own", "unfinished_parents", "victim_of"),
    )

    def __init__(self, job: Job, task: int, position: int) -> None:
        self.state = WAITING  # only `Lifecycle.move` changes it
        self.job = job
        self.id = task
        self.position = position
        self.attempt = self.failures = self.restarts = 0
        self.bounces = 0  # runs in a row that came back unstarted
        self.avoid: tuple[int, str] | None = None  # the worker and host on which it last failed
        self.min_time: float | None = None  # learned from an attempt that ran out of walltime
        self.note: str | None = None  # what became of the last attempt
        self.may_linger = False  # an earlier attempt may still be running somewhere
        self.goes_last = False  # among its job's, since its files may be the only ones that hang
        self.doubt: Doubt | None = None
        self.victim_of: tuple[tuple[int, str], ...] = ()  # workers that were set aside, and hosts
        self.lost_run: LostRun | None = None
        self.own: Requests | None = None  # where they are not its job's
        self.is_unready = False
        self.unfinished_parents = 0  # of an unready function call
        self.run: Run | None = None
        self.task_class: TaskClass | None = None  # while it waits to be given out again

    def record(self) -> TaskRecord:
        return TaskRecord(
            self.attempt,
            self.failures,
            self.restarts,
            self.avoid,
            self.min_time,
            self.note,
            self.run.record() if self.run else None,
            self.bounces,
            self.doubt,
            self.lost_run,
            self.victim_of,
            self.own,
            self.is_unready,
        )

    def restore(self, record: TaskRecord) -> None:
        """Takes over the stored fields. The run is restored later, once the workers are."""
        self.attempt, self.failures = record.attempt, record.failures
        self.restarts, self.avoid = record.restarts, record.avoid
        self.min_time, self.note = record.min_time, record.note
        self.bounces, self.may_linger = record.bounces, True
        self.doubt, self.lost_run = record.doubt, record.lost_run
        self.victim_of, self.own = record.victim_of, record.own
        self.is_unready = record.is_unready

    @property
    def requests(self) -> Requests:
        """For its next attempt."""
        return self.own or self.job.template.value.requests

    @requests.setter
    def requests(self, requests: Requests) -> None:
        self.own = None if requests == self.job.template.value.requests else requests

    @property
    def may_be_moved(self) -> bool:
        """Whether pq may end an attempt only because another would cost less."""
        return not self.restarts and self.job.template.value.max_restarts > 0

    @property
    def attempts_started(self) -> int:
        return self.attempt - (self.state == ASSIGNED)
