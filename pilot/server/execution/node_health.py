"""Tells a node that fails task after task from a job that does.

A worker's failures in a row, of tasks that are alike, are its *streak*. Other workers on which such
tasks succeed or keep running are its *witnesses*.

- While a streak has witnesses, its failures are *in doubt*: the tasks wait, and nothing follows.
- If it stands out against them, the worker is slowed down. Once chance cannot explain it, the
  worker is set aside, and its victims run again; see `verdicts.py`.
- If the worker does well with such a task, if they fail elsewhere too, or if no more can be
  learned, the failures become final.
"""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice

from pilot.protocol import messages as m
from pilot.server.entities.job import Job, Task
from pilot.server.entities.run import Run
from pilot.server.entities.task_class import TaskClass
from pilot.server.entities.worker import Worker
from pilot.server.execution.throttles import Throttles
from pilot.server.execution.verdicts import Verdicts
from pilot.server.execution.worker_registry import WorkerRegistry
from pilot.server.jobs.lifecycle import Lifecycle

_STANDS_OUT, _STANDS_OUT_BY_CHANCE = 3, 0.05
_SHORTEST_STREAK, _BY_CHANCE = 5, 0.005
_AT_ONCE = 30.0  # a later failure counts, but is final
_OUTLIVES = 3.0  # a witness runs this many times as long as the streak's failures
_EARLY, _SURE = 0.05, 3.0  # and at least so many seconds, to slow a worker down or to set it aside
_TOGETHER = 1.0  # a worker's own run speaks for it, unless it began so long before the streak
_SAME_BATCH = 300.0  # between the submits of a job and of its running witness
_PATIENCE = 20.0  # for a streak to grow, beyond the time that its failures take
_REMEMBERED = 600.0
_SAMPLE = 64
_INTERPRETERS = re.compile(
    r"(ba|da|k|z)?sh|python[\d.]*|perl|Rscript|julia|env|srun|mpi(run|exec).*"
)


@dataclass(eq=False)
class _Streak:
    worker: Worker
    work: "_Work"
    began: float
    last: float
    job: Job
    task_class: TaskClass
    length: int = 0
    slowed_at: int = 0  # its length by then
    longest: float = 0.0
    in_doubt: list[Task] = field(default_factory=list)
    retried: list[Task] = field(default_factory=list)


@dataclass(eq=False)
class _Work:
    """Tasks that are alike, since the first of them failed."""

    key: Hashable
    last_failure: float = 0.0
    streaks: dict[Worker, _Streak] = field(default_factory=dict)
    succeeded: dict[Worker, float] = field(default_factory=dict)  # when; the latest is last
    failures: Counter[Worker] = field(default_factory=Counter)
    successes: Counter[Worker] = field(default_factory=Counter)
    cleared: set[int] = field(default_factory=set)  # workers, until they next succeed


class NodeHealth:
    def __init__(
        self,
        lifecycle: Lifecycle,
        registry: WorkerRegistry,
        throttles: Throttles,
        verdicts: Verdicts,
    ) -> None:
        self._lifecycle = lifecycle
        self._registry = registry
        self._throttles = throttles
        self._verdicts = verdicts
        self._works: dict[Hashable, _Work] = {}
        self._changed: dict[_Streak, None] = {}
        self._without_worker: list[Task] = []

    def note_failure(self, run: Run, ended: m.Ended, is_retried: bool, now: float) -> bool:
        """True if the failure is in doubt. Unless it `is_retried`, its task must then be held."""
        task, worker = run.task, run.slots[0].worker
        if task.victim_of and self._is_victim_s_own_fault(run, ended):
            return False
        if len(run.slots) > 1 or (task.job.template.value.interpreter and ended.reason == m.EXIT):
            return False  # on several nodes any may be to blame, and a call's exception is a result
        if task.job.template.value.pty:
            return False  # a shell exits with whatever its user typed last
        if len(self._registry.workers) < 2 and not task.victim_of:
            return False
        streak = self._grow(task, run.attempt, worker, run.slots[0].task_class, ended.duration, now)
        if ended.duration > _AT_ONCE:
            return False
        (streak.retried if is_retried else streak.in_doubt).append(task)
        return True

    def restore(self, task: Task, task_class: TaskClass, now: float) -> None:
        """For a failure that an earlier server had in doubt."""
        assert task.doubt
        outcome, worker = task.doubt.outcome, self._registry.workers.get(task.doubt.worker)
        if worker:
            seconds = (outcome.ended or 0.0) - (outcome.started or 0.0)
            self._grow(task, outcome.attempt, worker, task_class, seconds, now).in_doubt.append(
                task
            )
        else:
            self._without_worker.append(task)  # a recovery writes nothing

    def note_success(self, run: Run, now: float) -> None:
        if run.task.victim_of:
            self._verdicts.victim_succeeded(run.task)
        if not self._works:
            return
        worker = run.slots[0].worker
        if work := self._works.get(_likeness(run.task, run.attempt)):
            work.successes[worker] += 1
            work.cleared.discard(worker.id)
            work.succeeded.pop(worker, None)
            work.succeeded[worker] = now
            if streak := work.streaks.get(worker):
                self._end(streak, now)

    def judge(self, now: float) -> None:
        """Once a turn, before tasks are placed."""
        if self._without_worker:
            self._make_final(self._without_worker, now)
            self._without_worker = []
        changed, self._changed = self._changed, {}
        samples: dict[_Work, list[Run]] = {}
        for streak in changed:
            if streak.work.streaks.get(streak.worker) is streak:
                if streak.work not in samples:
                    samples[streak.work] = _running(streak)
                self._judge(streak, samples[streak.work], now)

    def tick(self, now: float) -> None:
        for key, work in list(self._works.items()):
            self._changed.update(dict.fromkeys(work.streaks.values()))
            if not work.streaks and now - work.last_failure > _REMEMBERED:
                del self._works[key]

    def _is_victim_s_own_fault(self, run: Run, ended: m.Ended) -> bool:
        worker, work = run.slots[0].worker, self._works.get(_likeness(run.task, run.attempt))
        if ended.duration > _AT_ONCE:  # not as it failed before, which says nothing of that node
            run.task.victim_of = ()
            return True
        is_sound = bool(work and work.successes[worker])
        cleared = self._verdicts.victim_failed(run.task, worker, is_sound)
        if work and cleared:
            work.cleared.update(cleared)
        return cleared is not None

    def _grow(
        self,
        task: Task,
        attempt: int,
        worker: Worker,
        task_class: TaskClass,
        seconds: float,
        now: float,
    ) -> _Streak:
        key = _likeness(task, attempt)
        work = self._works.get(key) or self._works.setdefault(key, _Work(key))
        work.last_failure = now
        work.failures[worker] += 1
        work.succeeded.pop(worker, None)
        if (streak := work.streaks.get(worker)) is None:
            streak = work.streaks[worker] = _Streak(worker, work, now, now, task.job, task_class)
        streak.length += 1
        streak.last = now
        if seconds <= _AT_ONCE:
            streak.longest = max(streak.longest, seconds)
        streak.job, streak.task_class = task.job, task_class
        self._changed[streak] = None
        return streak

    def _judge(self, streak: _Streak, runs: list[Run], now: float) -> None:
        worker, work = streak.worker, streak.work
        if self._verdicts.stands_against(worker):  # these were under way when it was set aside
            self._verdicts.rerun(worker, self._take_victims(streak, now), now)
            return
        allocation = worker.group.allocation
        if streak.slowed_at and allocation and allocation.idle_since is not None:
            allocation.idle_since = now  # released unjudged, the node would only be bought again
        early, sure = (max(least, _OUTLIVES * streak.longest) for least in (_EARLY, _SURE))
        ages = [(run.slots[0].worker, now - (run.started or now)) for run in runs]
        own = [age for each, age in ages if each is worker]
        runs_well = any(sure < age < now - streak.began + streak.longest + _TOGETHER for age in own)
        if runs_well or worker.id in work.cleared:
            self._end(streak, now)
            return
        latest = islice(reversed(work.succeeded.items()), _SAMPLE)
        fresh = [each for each, when in latest if when >= streak.began - _SURE]
        ages = _of_witnesses(ages, streak, bool(fresh))
        promising = [each for each, age in ages if age >= early]
        proven = [each for each, age in ages if age >= sure and each not in work.streaks]

        def failure_rate(running: list[Worker]) -> float:
            """Among the witnesses; 1 without any. `running` has a worker once for each run."""
            witnesses = {*fresh, *running}
            failures = sum(work.failures[each] for each in witnesses)
            others = len(running) + sum(work.successes[each] for each in witnesses)
            return (failures + 1) / (failures + others + 2) if witnesses else 1.0

        # Each failure on a sound worker was another chance for a streak.
        by_chance = _BY_CHANCE / (1 + sum(work.failures[each] for each in fresh))
        is_long = streak.length >= _SHORTEST_STREAK
        at_best = failure_rate([each for each, _ in ages])
        has_more = own or streak.job.task_class or streak.task_class.waiting
        is_recent = now - streak.last < _PATIENCE + streak.longest
        may_grow = has_more and not worker.is_gone and is_recent
        # A task that still runs proves less than one that has succeeded.
        is_enough = is_long and (fresh or streak.length >= 2 * _SHORTEST_STREAK or not may_grow)
        if is_enough and failure_rate(proven) ** streak.length <= by_chance:
            victims = self._take_victims(streak, now)
            self._verdicts.set_aside(worker, streak.length, (*fresh, *proven), victims, now)
        elif not (may_grow or (is_long and at_best**streak.length <= by_chance)):
            self._end(streak, now)
        elif at_best > 0.5:
            self._make_final(streak.in_doubt, now)
            streak.in_doubt, streak.retried = [], []
            self._stop_slowing(streak)
        elif (
            streak.length >= max(_STANDS_OUT, streak.slowed_at + 1)
            and failure_rate(promising) ** streak.length <= _STANDS_OUT_BY_CHANCE
        ):
            streak.slowed_at = streak.length
            reason = f"It failed {streak.length} tasks in a row that seem to run well elsewhere."
            self._throttles.slow_worker(worker, reason, now)

    def _take_victims(self, streak: _Streak, now: float) -> list[Task]:
        victims, streak.in_doubt = list(dict.fromkeys(streak.in_doubt + streak.retried)), []
        self._end(streak, now)
        return victims

    def _end(self, streak: _Streak, now: float) -> None:
        del streak.work.streaks[streak.worker]
        self._stop_slowing(streak)
        self._make_final(streak.in_doubt, now)

    def _stop_slowing(self, streak: _Streak) -> None:
        if streak.slowed_at:
            streak.slowed_at = 0
            self._throttles.free_worker(streak.worker)

    def _make_final(self, tasks: Iterable[Task], now: float) -> None:
        for task in tasks:
            if task.doubt:  # or else it has been canceled
                self._lifecycle.finish(task, task.doubt.outcome, now)


def _of_witnesses(
    ages: list[tuple[Worker, float]], streak: _Streak, has_others: bool
) -> list[tuple[Worker, float]]:
    """The runs of workers without a streak, or else of those whose streak may be one bad input.

    The latter prove nothing yet, but keep a bad node's failures in doubt until they do.
    """
    streaks = streak.work.streaks
    found = [(each, age) for each, age in ages if each not in streaks]
    if found or has_others:
        return found
    counts = Counter(each for each, _ in ages if each is not streak.worker)
    return [(each, age) for each, age in ages if streaks[each].length <= counts[each]]


def _running(streak: _Streak) -> list[Run]:
    """Some of the running tasks that are like the streak's, and its worker's own."""
    of_the_job = (task.run for task in islice(streak.job.tasks.values(), 4 * _SAMPLE) if task.run)
    slots = islice(streak.task_class.slots, _SAMPLE)
    own = islice(streak.worker.slots.values(), _SAMPLE)
    found = dict.fromkeys(chain(of_the_job, (slot.runs[0] for slot in chain(slots, own))))
    return [
        run
        for run in found
        if run.started is not None
        and not (run.is_void or run.stall)
        and abs(run.task.job.record.submitted - streak.job.record.submitted) <= _SAME_BATCH
        and _likeness(run.task, run.attempt) == streak.work.key
    ]


def _likeness(task: Task, attempt: int) -> Hashable:
    """An array's tasks are alike, and so are jobs that run one program with one request.

    A task that has failed before is not like one that has not.
    """
    job, has_failed = task.job, attempt > task.restarts + 1
    if job.is_array:
        return job.id, has_failed
    return _program(job.record.command[:4]), job.template.value.request, has_failed


@lru_cache(1024)
def _program(words: tuple[str, ...]) -> tuple[str, ...]:
    """The words up to the first that is no interpreter or option, without folders and numbers."""
    found = []
    for word in words:
        name = word if " " in word else os.path.basename(word)
        found.append(re.sub(r"\d+", "", name))
        if found[-1] and not word.startswith("-") and not _INTERPRETERS.fullmatch(name):
            break
    return tuple(found)
