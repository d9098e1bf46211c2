"""What a submission says. The store keeps these tuples, so new fields go last, with defaults."""

from typing import NamedTuple

from pilot.model.matching import Request
from pilot.model.ranges import Span
from pilot.model.script import Script

WAITING, RUNNING, FINISHED, FAILED, CANCELED = STATES = (
    "waiting",
    "running",
    "finished",
    "failed",
    "canceled",
)
ENDED_STATES = (FINISHED, FAILED, CANCELED)
DEPENDENCY = "dependency"  # why a task is canceled if a parent of its does not finish
HANGUP = "hangup"  # why a job with --pty, or an executor's, is canceled if its client is gone

DISCARD = "none"  # as `stdout` or `stderr`
GRACE = 10.0  # seconds from SIGTERM to SIGKILL, unless the job or the queue says otherwise
CONTINUE_EXIT_CODE = 75  # a signalled task's "continue me"
CLUSTER = "pq"  # its name in `pq as-slurm`, and that of the partition where there is no queue

TaskName = tuple[int, int]  # a job's id and a task's


class Interpreter(NamedTuple):
    """The Python that a job's function calls were pickled for, and how it runs them."""

    executable: str
    version: str  # such as "3.11"
    path: tuple[str, ...]  # the submitter's `sys.path`
    lease: str = ""  # see `pilot.protocol.calls`
    executor: str = ""  # an id, which the jobs for all of its sets of options share
    generation: int = 0  # how often that executor has asked for fresh processes
    initializer: bytes | None = None  # a `Packed` call, with which each process begins
    each_rank: bool = False
    shares_limits: bool = False  # `max_parallel` and `max_per_node` count over that executor


class Labels(NamedTuple):
    """What sbatch was told, and squeue and sacct are to say again. pq does not act on these."""

    partition: str = ""
    account: str = ""
    qos: str = ""
    comment: str = ""

    def partition_among(self, queue: str | None) -> str:
        """The partition of a task that runs in this queue: one of those that it asked for."""
        asked = list(filter(None, self.partition.split(",")))
        return asked[0] if asked and queue not in asked else queue or CLUSTER


class Template(NamedTuple):
    """A job's options. Jobs with equal options share one template, on the wire and on disk."""

    request: Request
    cwd: str  # absolute
    environment: bytes = b""  # the submitter's, as NAME=VALUE joined by NUL
    env: tuple[tuple[str, str], ...] = ()  # from --env
    priority: int = 0
    nodes_given: bool = False
    ranks_per_node: int | None = None
    each_node: bool = False
    tmpdir: bool = False
    stdout: str | None = None  # a path pattern, `DISCARD`, or None for the default
    stderr: str | None = None
    signal: int | None = None
    retries: int = 0
    max_restarts: int = 3
    max_parallel: int | None = None
    max_per_node: int | None = None
    max_fails: int | None = None
    dialect: str | None = None  # "slurm" or "pbs": the script reads that system's variables
    interpreter: Interpreter | None = None  # set if the tasks are function calls
    script: Script | None = None
    stdin: str | None = None  # a path pattern
    input: bytes | None = None  # from `--stdin -`
    grace: float | None = None  # from SIGTERM to SIGKILL; None leaves it to the queue
    placeholders: bool = False  # `cwd` or `env` holds {task} or {entry}
    umask: int | None = None  # the submitter's
    limits: tuple[tuple[int, int], ...] = ()  # the submitter's soft ones, by resource; -1 is none
    scratch_used: tuple[str, ...] = ()  # scratch variables that the command expects of the site
    shared_limits: tuple[int, ...] = ()  # the resources in `limits` where the server had the same
    alternatives: tuple[Request, ...] = ()  # from `--or`, each whole, and numbered from 1
    pty: bool = False  # the task gets the terminal of `pq run`
    as_slurm: Labels | None = None  # set if it came from a stand-in of `pq as-slurm`

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.request, *self.alternatives


class JobSpec(NamedTuple):
    """One job within a submission."""

    template: int  # an index into the submission's templates
    command: tuple[str, ...]  # empty for function calls
    name: str
    array: tuple[Span, ...] | None = None
    entries: tuple[str | bytes, ...] | None = None  # instead of `array`: a task each, from 0
    after: tuple[int, ...] = ()  # job ids; -1 is the submission's first job, -2 its second
    after_any: tuple[int, ...] = ()
    key: str | None = None
    check: bool = True
    singleton: bool = False  # it also comes after all unended jobs of the same name
    after_each: tuple[int, ...] = ()  # job ids, as in `after`
    after_tasks: tuple[TaskName, ...] = ()  # from `--after JOB.TASK`; job ids as in `after`
    after_any_tasks: tuple[TaskName, ...] = ()
    campaign: str | None = None
    hold: bool = False
    begin: float = 0.0  # seconds from the submit, before which nothing of it starts
    notify: bool = False
