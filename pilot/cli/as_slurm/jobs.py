"""pq's tasks as Slurm's jobs: their ids, states and times."""

import itertools
import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from autoalloc.backends.system import host_list
from pilot.cli.as_slurm import formats
from pilot.cli.as_slurm.arguments import Arguments
from pilot.model import job as model
from pilot.model.errors import Refused
from pilot.model.matching import Request
from pilot.model.ranges import TaskIds
from pilot.model.slurm_ids import SlurmIds
from pilot.model.units import PARTS
from pilot.output import paths
from pilot.protocol.as_slurm import Choice, Script, Target, Tasks, scripts
from pilot.protocol.rpc import Api

MIN_JOB_AGE = 300  # for so many seconds, squeue and scontrol still know a job that has ended
PENDING, RUNNING, COMPLETING, CANCELLED = "PENDING", "RUNNING", "COMPLETING", "CANCELLED"
UNENDED = (PENDING, RUNNING, COMPLETING)
CODES = {
    **{PENDING: "PD", RUNNING: "R", COMPLETING: "CG", "COMPLETED": "CD", CANCELLED: "CA"},
    **{"FAILED": "F", "TIMEOUT": "TO", "NODE_FAIL": "NF", "OUT_OF_MEMORY": "OOM"},
    # No job of pq's is ever in these, but filters name them.
    **{"SUSPENDED": "S", "PREEMPTED": "PR", "BOOT_FAIL": "BF", "DEADLINE": "DL", "STOPPED": "ST"},
    **{"CONFIGURING": "CF", "RESIZING": "RS", "RESV_DEL_HOLD": "RD", "REQUEUED": "RQ"},
    **{"REQUEUE_FED": "RF", "REQUEUE_HOLD": "RH", "REVOKED": "RV", "SIGNALING": "SI"},
    **{"SPECIAL_EXIT": "SE", "STAGE_OUT": "SO"},
}
_STATES = {model.WAITING: PENDING, model.RUNNING: RUNNING, model.FINISHED: "COMPLETED"}
_FAILURES = {
    **dict.fromkeys(("timeout", "walltime"), ("TIMEOUT", "TimeLimit")),
    "memory": ("OUT_OF_MEMORY", "OutOfMemory"),
    "worker_lost": ("NODE_FAIL", "NodeDown"),
    "exit": ("FAILED", "NonZeroExitCode"),
}
_LAUNCH_FAILURE = ("FAILED", "JobLaunchFailure")
_TARGET = re.compile(r"(\d{1,18})(?:_(\d{1,18}|\*|\[[\d,-]+(?:%\d+)?\]))?", re.ASCII)
_MOST_INDEXES = 4_000_001


@dataclass
class Job:
    """A line of a listing: one task, or those of an array that have not started."""

    script: Script
    tasks: Tasks  # the first, if there are several
    indexes: list[range] = field(default_factory=list)  # empty outside an array
    is_merged: bool = False
    last: int = 0  # the position of the last task, if it is merged

    @cached_property
    def ids(self) -> SlurmIds:
        return SlurmIds(self.script.serial, self.script.count)

    @property
    def raw_id(self) -> int:
        """Never that of a task in another line, since tools look up states by it."""
        return self.ids.at(self.last if self.is_merged else self.tasks.position)

    @property
    def index(self) -> str:
        most = self.script.max_parallel if self.is_merged else None
        return formats.index_ranges(self.indexes) + (f"%{most}" if most else "")

    @property
    def id(self) -> str:
        index = f"[{self.index}]" if self.is_merged else self.index
        return f"{self.ids.of_job}_{index}" if self.indexes else str(self.raw_id)

    @property
    def order(self) -> tuple[int, int]:
        return self.script.job, self.tasks.position

    @property
    def state(self) -> str:
        if self.tasks.state == model.CANCELED:
            return COMPLETING if self.tasks.is_ending else CANCELLED
        return _STATES.get(self.tasks.state) or self._failure[0]

    @property
    def reason(self) -> str:
        tasks = self.tasks
        if tasks.state == model.FAILED and tasks.reason == "exit" and tasks.signal:
            return f"RaisedSignal:{tasks.signal}({signal.strsignal(tasks.signal)})"
        if tasks.state == model.FAILED:
            return self._failure[1]
        if tasks.reason == model.DEPENDENCY:
            return "DependencyNeverSatisfied"
        is_held = self.script.waits_for == "JobHeldUser" and tasks.state != model.FINISHED
        return self.script.waits_for if tasks.state == model.WAITING or is_held else "None"

    @property
    def _failure(self) -> tuple[str, str]:
        return _FAILURES.get(self.tasks.reason or "", _LAUNCH_FAILURE)

    @property
    def exit_code(self) -> str:
        """The script's code, and the signal that ended it."""
        tasks = self.tasks
        if tasks.state == model.CANCELED:
            return f"0:{signal.SIGTERM if self.has_started and not tasks.is_ending else 0}"
        if tasks.reason == "memory":
            return "0:125"
        code = tasks.exit_code or int(tasks.state == model.FAILED)
        return f"0:{tasks.signal}" if tasks.signal else f"{code}:0"

    @property
    def has_started(self) -> bool:
        return self.tasks.started is not None

    @property
    def elapsed(self) -> int:
        started, until = self.tasks.started, self.tasks.ended or self.script.now
        return 0 if started is None else max(int(until) - int(started), 0)

    @property
    def eligible(self) -> float | None:
        """Since when it could have started."""
        if not self.has_started and self.script.waits_for in ("JobHeldUser", "Dependency"):
            return None
        return self.script.begin or self.script.submitted

    @property
    def start(self) -> float | None:
        """The real one, or that of its `--begin`. One that never ran starts when it ends."""
        is_early = self.script.waits_for == "BeginTime"
        return self.tasks.started or self.tasks.ended or (self.script.begin if is_early else None)

    @property
    def end(self) -> float | None:
        """The real one, or the latest."""
        limit = self.request.time
        return self.tasks.ended or (self.start + limit if self.start and limit else None)

    @property
    def request(self) -> Request:
        return self.tasks.request or self.script.request

    @property
    def partition(self) -> str:
        labels, queue = self.script.labels, self.tasks.alloc
        if queue is None and labels.partition:
            return labels.partition
        return labels.partition_among(queue or next(iter(self.request.allocs), self.script.default))

    @property
    def node_list(self) -> str:
        return formats.host_ranges(self.tasks.nodes)

    @property
    def first_node(self) -> str:
        return "".join(self.tasks.nodes[:1])

    @property
    def cpus(self) -> int:
        script, request = self.script, self.request
        if request.all_cpus and self.tasks.cpus:
            return self.tasks.cpus * script.threads
        return script.cpus or request.cpus * request.nodes * script.threads

    @property
    def mem(self) -> int:
        """Over all nodes."""
        return self.script.mem_per_cpu * self.cpus or self.request.mem * self.request.nodes

    @property
    def gpus_per_node(self) -> int:
        return -(-self.request.gpus // PARTS)

    @property
    def priority(self) -> int:
        return 0 if self.script.waits_for == "JobHeldUser" else max(self.script.priority + 1, 1)

    def resources(self) -> dict[str, object]:
        """Slurm's TRES."""
        found = {"cpu": self.cpus, "mem": self.mem and formats.size(self.mem)}
        found |= {"node": self.request.nodes, "billing": self.cpus}
        found |= {"gres/gpu": self.gpus_per_node * self.request.nodes}
        return {name: amount for name, amount in found.items() if amount}

    @property
    def command(self) -> str | None:
        path = self.script.path
        return os.path.normpath(os.path.join(self.script.cwd, path)) if path else None

    def stream(self, number: int) -> str:
        """The path of its standard input, output or error."""
        script, tasks = self.script, self.tasks
        pattern = script.streams[number] or (number and paths.default_pattern(number - 1))
        if not pattern or pattern == model.DISCARD:
            return os.devnull
        task, node = self.indexes[0][0] if self.indexes else 0, self.first_node
        ids, attempt = (self.ids.of_job, self.raw_id), max(tasks.attempt, 1)
        path = paths.plain_path(
            pattern, script.cwd, script.job, task, attempt, script.name, node, ids
        )
        return os.path.normpath(path)

    @property
    def restarts(self) -> int:
        return max(self.tasks.attempt - self.has_started, 0)

    def each_task(self) -> Iterator[int]:
        """pq's ids."""
        return itertools.chain(*self.indexes) if self.indexes else iter([0])


def listed(server: Api, choice: Choice, each_task: bool = False) -> list[Job]:
    """All at once, so that nothing is printed of a listing that fails half way."""
    found: list[Job] = []
    merged: dict[tuple[int, Tasks], Job] = {}
    for script in scripts(server, choice):
        ids = script.array and TaskIds(script.array)
        for tasks in script.tasks:
            if not ids:
                found.append(Job(script, tasks))
                continue
            indexes = ids.between(tasks.position, tasks.position + tasks.count)
            if tasks.started is not None or tasks.attempt or each_task:
                for position, index in enumerate(itertools.chain(*indexes), tasks.position):
                    one = tasks._replace(position=position, count=1)
                    found.append(Job(script, one, [range(index, index + 1)]))
                continue
            if (key := (script.job, tasks._replace(position=0, count=0))) not in merged:
                found.append(merged.setdefault(key, Job(script, tasks, is_merged=True)))
            merged[key].indexes += indexes
            merged[key].last = tasks.position + tasks.count - 1
    named = set(choice.targets or ())
    for job in merged.values():
        is_rest = job.state == PENDING and (not named or (job.ids.of_job, None) in named)
        job.is_merged = is_rest or sum(map(len, job.indexes)) > 1
    return found


def read_targets(words: Iterable[str]) -> tuple[Target, ...]:
    """From lists of ids such as `12`, `12_3` and `12_[4-6,9]`."""
    found: list[Target] = []
    for word in split_ids(words):
        if not (parts := _TARGET.fullmatch(word)):
            raise Refused(f"Invalid job id: {word}")
        if parts[2] in (None, "*"):
            found.append((int(parts[1]), None))
            continue
        for first, last in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", parts[2].partition("%")[0]):
            indexes = range(int(first), int(last or first) + 1)
            found += ((int(parts[1]), index) for index in indexes[:_MOST_INDEXES])
    return tuple(found)


def split_ids(words: Iterable[str]) -> list[str]:
    return [each for word in words for each in re.split(r"[,\s](?![^[]*\])", word) if each]


def read_states(words: Sequence[str]) -> set[str]:
    by_code = {code: state for state, code in CODES.items()}
    found = set[str]()
    for word in map(str.upper, words):
        if word != "ALL" and word not in CODES and word not in by_code:
            raise Refused(f"Invalid job state specified: {word.lower()}")
        found |= CODES.keys() if word == "ALL" else {by_code.get(word, word)}
    return found


def filtered(server: Api, jobs: Iterable[Job], arguments: Arguments) -> list[Job]:
    """By the options that squeue, sacct and scancel share."""
    if arguments.empty("name", "user", "states", "partition", "account", "qos", "nodelist"):
        return []
    partitions, accounts, qos = (set(arguments.items(n)) for n in ("partition", "account", "qos"))
    nodes = set(host_list(",".join(arguments.options.get("nodelist", ()))))
    if partitions:  # a partition of the real cluster stands for the queues that buy from it
        partitions |= {each["name"] for each in server.recipes() if each["partition"] in partitions}

    def is_in_partition(job: Job) -> bool:
        queues = [job.tasks.alloc] if job.tasks.alloc else job.request.allocs
        names = (job.partition, *job.script.labels.partition.split(","), *queues)
        return not partitions.isdisjoint(names)

    return [
        job
        for job in jobs
        if (not partitions or is_in_partition(job))
        and (not accounts or job.script.labels.account.lower() in map(str.lower, accounts))
        and (not qos or job.script.labels.qos.lower() in map(str.lower, qos))
        and (not nodes or not nodes.isdisjoint(job.tasks.nodes))
    ]
