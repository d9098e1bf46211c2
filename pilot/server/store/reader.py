"""Reads: what a new server needs, and what has ended and so lives on disk alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from autoalloc.allocation import Account, Allocation
from pilot.model import limits
from pilot.model.job import TaskName, Template
from pilot.protocol.schema import read, trusted, trusted_rows
from pilot.protocol.wire import unpack
from pilot.server.store import records
from pilot.server.store.records import JobRecord, Outcome, ProgressRecord, TaskRecord, WorkerRecord
from pilot.server.store.writer import StoreWriter

_JOBS = "SELECT id, template, jobs.body, progress.body FROM jobs LEFT JOIN progress ON job = id"
_OF_TASKS = "WHERE job = ? AND task BETWEEN ? AND ?"
_MOST_VALUES = 400  # in one statement


class StoredJob(NamedTuple):
    id: int
    template: int
    record: JobRecord
    progress: ProgressRecord | None  # None until something happens to it


class StoreReader:
    def __init__(self, writer: StoreWriter) -> None:
        self._query = writer.query
        self._pack = writer.pack

    def meta(self, key: str, default: Any) -> Any:
        row = self._query("SELECT body FROM meta WHERE key = ?", key).fetchone()
        return unpack(row[0]) if row else default

    def template(self, template: int) -> tuple[Template, int]:
        """The template without its environment, and the id of that."""
        statement = "SELECT body, environment FROM templates WHERE id = ?"
        body, environment = self._query(statement, template).fetchone()
        return read(Template, unpack(body)), environment

    def environment(self, environment: int) -> tuple[bytes, bytes]:
        """Its digest and its bytes."""
        statement = "SELECT digest, body FROM environments WHERE id = ?"
        digest, body = self._query(statement, environment).fetchone()
        return digest, body

    def environment_with(self, digest: bytes) -> int | None:
        return self._number("SELECT id FROM environments WHERE digest = ?", digest)

    def last_environment(self) -> int:
        return self._number("SELECT max(id) FROM environments") or 0

    def template_with(self, digest: bytes) -> int | None:
        return self._number("SELECT id FROM templates WHERE digest = ?", digest)

    def unended_jobs(self) -> Iterator[StoredJob]:
        return self._jobs("INDEXED BY unended_jobs", "state IS NULL ORDER BY id")

    def jobs(self, first: int, last: int, most: int = -1) -> list[StoredJob]:
        return list(self._jobs("", "id BETWEEN ? AND ? ORDER BY id LIMIT ?", first, last, most))

    def job_records(
        self, first: int, most: int, backward: bool = False
    ) -> list[tuple[int, str | None, JobRecord]]:
        """Of the jobs from the id `first` on: the id, the state if it has ended, and the record."""
        order = "id <= ? ORDER BY id DESC" if backward else "id >= ? ORDER BY id"
        statement = f"SELECT id, state, body FROM jobs WHERE {order} LIMIT ?"
        rows = self._query(statement, first, most).fetchall()
        return [(job, state, trusted(JobRecord, unpack(body))) for job, state, body in rows]

    def jobs_alive_since(
        self, time: float, first: int, last: int
    ) -> list[tuple[int, JobRecord, float | None]]:
        """Those with these ids that had not ended by then: the id, the record and the end."""
        statement = "SELECT id, body, ended FROM jobs WHERE id BETWEEN ? AND ?"
        rows = self._query(f"{statement} AND ifnull(ended >= ?, 1)", first, last, time)
        return [(job, trusted(JobRecord, unpack(body)), ended) for job, body, ended in rows]

    def job_count(self) -> int:
        return self._number("SELECT count(*) FROM jobs") or 0

    def latest_ended_jobs(self, most: int) -> list[StoredJob]:
        return list(self._jobs("", "state IS NOT NULL ORDER BY id DESC LIMIT ?", most))

    def latest_failed_jobs(self, most: int) -> list[StoredJob]:
        return list(self._jobs("", "state = 'failed' ORDER BY id DESC LIMIT ?", most))

    def ended_before(self, time: float, skipped: int = 0) -> int | None:
        """The job that ended first, after so many skipped ones, if that was before this time."""
        statement = "SELECT id FROM jobs WHERE ended < ? ORDER BY ended LIMIT 1 OFFSET ?"
        return self._number(statement, time, skipped)

    def has_lease(self, lease: str) -> bool:
        """Whether any job names it."""
        return bool(self._number("SELECT 1 FROM job_leases WHERE lease = ? LIMIT 1", lease))

    def job_near_slurm_id(self, number: int) -> int | None:
        """The only job that can have this id: the next at or above it, where ids wrap around."""
        statement = "SELECT job FROM slurm_ids WHERE number >= ? ORDER BY number, job DESC LIMIT 1"
        return self._number(statement, number) or self._number(statement, 0)

    def slurm_jobs(
        self, first: int, ended_since: float | None, others: Iterable[int], most: int
    ) -> list[int]:
        """Slurm scripts' jobs from `first` on: unended, ended since then, or among `others`."""
        statement = (
            "SELECT job FROM slurm_ids JOIN jobs ON job = id WHERE job >= ? AND (state IS NULL"
            f" OR ended >= ? OR job IN ({','.join(map(str, others))})) ORDER BY job LIMIT ?"
        )
        return [job for (job,) in self._query(statement, first, ended_since, most)]

    def call_with(
        self, identity: bytes
    ) -> tuple[int, int, str | None, tuple[TaskName, ...]] | None:
        """The latest such call: its job, its task, its state if it has ended, and its parents."""
        row = self._query(
            "SELECT job, task, outcomes.state, parents FROM call_identities JOIN jobs ON job = id"
            " LEFT JOIN outcomes USING (job, task) WHERE identity = ?",
            identity,
        ).fetchone()
        return row and (row[0], row[1], row[2], unpack(row[3]))

    def unfinished_among(self, jobs: Sequence[int], forgotten_too: bool = True) -> Iterator[int]:
        """Those that have failed or were canceled."""
        for some, marks in _in_parts(jobs):
            statement = f"SELECT id FROM jobs WHERE id IN ({marks}) AND state != 'finished'"
            if forgotten_too:
                statement += f" UNION SELECT job FROM never_finished WHERE job IN ({marks})"
                some = [*some, *some]
            yield from (job for (job,) in self._query(statement, *some).fetchall())

    def jobs_not_finished(self, first: int, last: int) -> list[int]:
        statement = "SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND state IS NOT 'finished'"
        return [job for (job,) in self._query(statement, first, last)]

    def last_job(self) -> int | None:
        return self._number("SELECT max(id) FROM jobs")

    def entries(self, job: int, position: int) -> tuple[int, Sequence[str | bytes]]:
        """The chunk that holds this position, and where it starts."""
        first, body = self._query(
            "SELECT first, body FROM entries WHERE job = ? AND first <= ?"
            " ORDER BY first DESC LIMIT 1",
            *(job, position),
        ).fetchone()
        return first, unpack(body)

    def tasks(self) -> list[tuple[int, int, TaskRecord]]:
        rows = self._query("SELECT job, task, body FROM tasks")
        return [(job, task, trusted(TaskRecord, unpack(body))) for job, task, body in rows]

    def outcomes(self, job: int, first: int, last: int) -> dict[int, Outcome]:
        return self._outcomes("job = ? AND task BETWEEN ? AND ?", job, first, last)

    def task_states(self, job: int, tasks: Sequence[int]) -> dict[int, tuple[str, int]]:
        """The state and the round of each that has an outcome."""
        found: dict[int, tuple[str, int]] = {}
        for some, marks in _in_parts(tasks):
            statement = (
                f"SELECT task, state, round FROM outcomes WHERE job = ? AND task IN ({marks})"
            )
            found |= {row[0]: row[1:] for row in self._query(statement, job, *some)}
        return found

    def tasks_with_outcomes(self, job: int, first: int, most: int) -> list[int]:
        statement = "SELECT task FROM outcomes WHERE job = ? AND task >= ? ORDER BY task LIMIT ?"
        return [task for (task,) in self._query(statement, job, first, most)]

    def first_failure(self, job: int, in_round: int) -> dict[int, Outcome]:
        condition = "job = ? AND state = 'failed' AND round = ? ORDER BY task LIMIT 1"
        return self._unfinished(condition, job, in_round)

    def first_in_state(self, job: int, in_round: int, state: str) -> Outcome | None:
        condition = "job = ? AND state = ? AND round = ? ORDER BY task LIMIT 1"
        return next(iter(self._unfinished(condition, job, state, in_round).values()), None)

    def unfinished(self, job: int, in_round: int, first: int, most: int) -> dict[int, Outcome]:
        """The failed and canceled tasks that have an outcome, from the id `first` on."""
        condition = "job = ? AND task >= ? AND round = ? ORDER BY task LIMIT ?"
        return self._unfinished(condition, job, first, in_round, most)

    def ended_badly(
        self, job: int, in_round: int, first: int, last: int, states: frozenset[str]
    ) -> dict[int, Outcome]:
        """Those of the failed and canceled tasks with an outcome that are in these states."""
        marks = ",".join("?" * len(states))
        condition = f"job = ? AND task BETWEEN ? AND ? AND round = ? AND state IN ({marks})"
        return self._unfinished(condition, job, first, last, in_round, *states)

    def retried(
        self, job: int, in_round: int, first: int, last: int = limits.TASK_ID, most: int = -1
    ) -> dict[int, Outcome]:
        """The outcomes that stand for waiting tasks, in order of id."""
        condition = "job = ? AND task BETWEEN ? AND ? AND round < ? ORDER BY task LIMIT ?"
        return self._unfinished(condition, job, first, last, in_round, most)

    def attempts(self, job: int, task: int, most: int) -> list[Outcome]:
        """The latest of those that are not the task's outcome, oldest first."""
        statement = "SELECT body FROM attempts WHERE job = ? AND task = ? ORDER BY attempt DESC"
        rows = self._query(f"{statement} LIMIT ?", job, task, most).fetchall()
        return [trusted(Outcome, unpack(body)) for (body,) in reversed(rows)]

    def end_of_page(self, job: int, first: int, size: int) -> int | None:
        """The task by which the outcomes or the attempts from `first` on number `size`, if any."""
        rest = "WHERE job = ? AND task >= ? ORDER BY task LIMIT 1 OFFSET ?"
        ends = [
            self._number(f"SELECT task FROM {table} {rest}", job, first, size - 1)
            for table in ("outcomes", "attempts")
        ]
        return min((end for end in ends if end is not None), default=None)

    def earlier_attempts(self, job: int, first: int, last: int | None) -> list[tuple[int, Outcome]]:
        """Those of these tasks that are not their outcomes."""
        rows = self._query(f"SELECT task, body FROM attempts {_OF_TASKS}", *_span(job, first, last))
        return [(task, trusted(Outcome, unpack(body))) for task, body in rows]

    def last_attempts(
        self, job: int, first: int, last: int | None
    ) -> list[tuple[int, int, Outcome]]:
        """The outcomes of these tasks, each after its task and its round."""
        statement = f"SELECT task, round, body FROM outcomes {_OF_TASKS}"
        rows = self._query(statement, *_span(job, first, last))
        return [(task, in_round, trusted(Outcome, unpack(body))) for task, in_round, body in rows]

    def forgotten_rows(self, after: str, most: int) -> list[str]:
        """The keys of the forgotten costs that follow this one."""
        end = f"{records.FORGOTTEN_COSTS}~"
        statement = "SELECT key FROM meta WHERE key > ? AND key < ? ORDER BY key LIMIT ?"
        return [key for (key,) in self._query(statement, after, end, most)]

    def forgotten_costs(self, key: str) -> list[records.ForgottenCost]:
        return trusted_rows(records.ForgottenCost, self.meta(key, ()))

    def has_attempts(self, job: int) -> bool:
        return bool(self._number("SELECT 1 FROM attempts WHERE job = ? LIMIT 1", job))

    def result(self, job: int, task: int) -> tuple[Outcome, bytes | None] | None:
        row = self._query(
            "SELECT outcomes.body, coalesce(outcomes.value, large_values.value) FROM outcomes"
            " LEFT JOIN large_values USING (job, task) JOIN jobs ON job = id"
            " WHERE job = ? AND task = ?",
            *(job, task),
        ).fetchone()
        return row and (trusted(Outcome, unpack(row[0])), row[1])

    def ending_runs(self) -> list[tuple[int, records.EndingRun]]:
        rows = self._query("SELECT run, body FROM ending_runs")
        return [(run, trusted(records.EndingRun, unpack(body))) for run, body in rows]

    def keyed(self, key: str) -> tuple[int, bytes] | None:
        """The job with this key, and the digest of what was asked for."""
        row: tuple[int, bytes] | None = self._query(
            "SELECT job, digest FROM keys WHERE key = ?", self._pack(key)
        ).fetchone()
        return row

    def submission(self, nonce: str) -> Sequence[int] | None:
        statement = "SELECT body FROM submissions WHERE nonce = ?"
        row = self._query(statement, self._pack(nonce)).fetchone()
        return unpack(row[0]) if row else None

    def workers(self, live: bool) -> list[tuple[int, WorkerRecord]]:
        rows = self._query(f"SELECT id, body FROM workers WHERE {'' if live else 'NOT'} live")
        return [(worker, read(WorkerRecord, unpack(body))) for worker, body in rows]

    def workers_after(self, worker: int, most: int) -> list[tuple[int, WorkerRecord]]:
        """Live or gone, in order of id."""
        statement = "SELECT id, body FROM workers WHERE id > ? ORDER BY id LIMIT ?"
        rows = self._query(statement, worker, most)
        return [(worker, trusted(WorkerRecord, unpack(body))) for worker, body in rows]

    def worker_with(self, uid: str) -> tuple[int, WorkerRecord] | None:
        row = self._query("SELECT id, body FROM workers WHERE uid = ?", self._pack(uid)).fetchone()
        return row and (row[0], read(WorkerRecord, unpack(row[1])))

    def worker(self, worker: int) -> WorkerRecord:
        (body,) = self._query("SELECT body FROM workers WHERE id = ?", worker).fetchone()
        return read(WorkerRecord, unpack(body))

    def last_worker(self) -> int:
        return self._number("SELECT max(id) FROM workers") or 0

    def allocations(self, live: bool, most: int = -1) -> list[Allocation]:
        """The latest `most` allocations, live or ended, oldest first."""
        statement = "SELECT body FROM allocations WHERE live = ? ORDER BY submitted DESC LIMIT ?"
        rows = self._query(statement, live, most)
        found = [records.read_allocation(unpack(body)) for (body,) in rows]
        return sorted(found, key=lambda each: (each.submitted, each.order.number))

    def allocations_after(self, token: str, most: int) -> list[Allocation]:
        """Live or ended, in order of token."""
        statement = "SELECT body FROM allocations WHERE token > ? ORDER BY token LIMIT ?"
        rows = self._query(statement, token, most)
        return [records.read_allocation(unpack(body)) for (body,) in rows]

    def allocation_with(self, token: str) -> Allocation | None:
        row = self._query("SELECT body FROM allocations WHERE token = ?", token).fetchone()
        return records.read_allocation(unpack(row[0])) if row else None

    def accounts(self) -> list[Account]:
        rows = self._query("SELECT body FROM accounts")
        return [records.read_account(unpack(body)) for (body,) in rows]

    def last_event(self) -> int:
        return self._number("SELECT max(last) FROM events") or 0

    def events(self, after: int, most: int) -> tuple[list[tuple[Any, ...]], int]:
        """About `most` events, and the number of the last of them."""
        found: list[tuple[Any, ...]] = []
        rows = self._query("SELECT last, body FROM events WHERE last > ? ORDER BY last", after)
        for last, body in rows:
            found += records.read_events(body)[after - last :]
            after = last
            if len(found) >= most:
                break
        rows.close()
        return found, after

    def _jobs(self, index: str, condition: str, *values: object) -> Iterator[StoredJob]:
        statement = _JOBS.replace("FROM jobs", f"FROM jobs {index}") + f" WHERE {condition}"
        for job, template, body, progress in self._query(statement, *values).fetchall():
            record = trusted(JobRecord, unpack(body))
            progress = progress and trusted(ProgressRecord, unpack(progress))
            yield StoredJob(job, template, record, progress)

    def _unfinished(self, condition: str, *values: object) -> dict[int, Outcome]:
        index = "INDEXED BY unfinished_outcomes"
        return self._outcomes(f"state != 'finished' AND {condition}", *values, index=index)

    def _outcomes(self, condition: str, *values: object, index: str = "") -> dict[int, Outcome]:
        rows = self._query(f"SELECT task, body FROM outcomes {index} WHERE {condition}", *values)
        return {task: trusted(Outcome, unpack(body)) for task, body in rows}

    def _number(self, statement: str, *values: object) -> int | None:
        row = self._query(statement, *values).fetchone()
        return row[0] if row else None


def _span(job: int, first: int, last: int | None) -> tuple[int, int, int]:
    return job, first, limits.TASK_ID if last is None else last


def _in_parts(values: Sequence[int]) -> Iterator[tuple[Sequence[int], str]]:
    """Each part with its question marks."""
    for start in range(0, len(values), _MOST_VALUES):
        some = values[start : start + _MOST_VALUES]
        yield some, ",".join("?" * len(some))
