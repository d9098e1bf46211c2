"""sacct. A job has one step, `batch`, which stands for all that its script has started."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autoalloc.backends.system import clock
from pilot.cli.as_slurm import arguments as reading
from pilot.cli.as_slurm import formats, jobs
from pilot.cli.as_slurm.formats import moment
from pilot.cli.as_slurm.jobs import Job
from pilot.client.channel import Channel
from pilot.hardware.account import user_name
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER
from pilot.protocol.as_slurm import Choice
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import Api
from pilot.worker.wrappers.calling import Call

_OPTIONS = """
    a:allusers A:account|accounts= array b:brief delimiter= e:helpformat E:endtime= j:jobs=
    L:allclusters local M:clusters|cluster= n:noheader name= noconvert N:nodelist=
    o:format|fields= p:parsable P:parsable2 q:qos= r:partition= s:state= S:starttime=
    u:user|uid= units= X:allocations
"""
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_BATCH = "batch"

Value = Callable[[Job], object]


class _Field(NamedTuple):
    title: str
    width: int  # negative for a column that is aligned left
    of_job: Value | None
    of_step: Value | None


def _state(job: Job) -> str:
    is_canceled = job.state in (jobs.CANCELLED, jobs.COMPLETING)
    by_user = is_canceled and job.tasks.reason == "user"
    return f"{jobs.CANCELLED} by {os.getuid()}" if by_user else _plain_state(job)


def _plain_state(job: Job) -> str:
    return jobs.CANCELLED if job.state == jobs.COMPLETING else job.state


def _was_stopped(job: Job) -> bool:
    return _plain_state(job) in (jobs.CANCELLED, "TIMEOUT", "NODE_FAIL")


def _step_state(job: Job) -> str:
    is_signalled = job.state == "FAILED" and job.tasks.signal
    return jobs.CANCELLED if is_signalled or _was_stopped(job) else job.state


def _cpu_time(job: Job) -> str:
    seconds = job.tasks.cpu_time or 0.0
    if not 0 < seconds < 3600:
        return clock(seconds)
    return f"{clock(seconds)[3:]}.{int(seconds % 1 * 1000):03}"


def _fields(unit: str | None, converts: bool) -> list[_Field]:
    def both(title: str, width: int, value: Value) -> _Field:
        return _Field(title, width, value, value)

    def size(amount: int | None, least: str) -> str:
        return formats.size(amount, least, unit or (None if converts else least)) if amount else ""

    def held(job: Job) -> int:
        return job.cpus * job.has_started

    def resources(job: Job) -> str:
        return ",".join(f"{name}={amount}" for name, amount in sorted(job.resources().items()))

    def limit(job: Job) -> str:
        return str(math.ceil(job.request.time / 60)) if job.request.time else "UNLIMITED"

    return [
        _Field("JobID", -12, lambda j: j.id, lambda j: f"{j.id}.{_BATCH}"),
        _Field("JobIDRaw", -12, lambda j: j.raw_id, lambda j: f"{j.raw_id}.{_BATCH}"),
        _Field("JobName", 10, lambda j: j.script.name, lambda _: _BATCH),
        both("Account", 10, lambda j: j.script.labels.account),
        both("AllocCPUS", 10, held),
        both("AllocNodes", 10, lambda j: j.request.nodes * j.has_started),
        both("AllocTRES", 10, lambda j: resources(j) * j.has_started),
        both("Cluster", 10, lambda _: CLUSTER),
        _Field("Comment", 14, lambda j: j.script.labels.comment, None),
        both("CPUTime", 10, lambda j: clock(j.elapsed * held(j))),
        both("CPUTimeRAW", 10, lambda j: j.elapsed * held(j)),
        both("Elapsed", 10, lambda j: clock(j.elapsed)),
        both("ElapsedRaw", 10, lambda j: j.elapsed),
        both("Eligible", 19, lambda j: moment(j.eligible)),
        both("End", 19, lambda j: moment(j.tasks.ended)),
        _Field(
            "ExitCode",
            8,
            lambda j: "0:0" if _was_stopped(j) else j.exit_code,
            lambda j: j.exit_code,
        ),
        _Field("GID", 6, lambda _: os.getgid(), None),
        _Field("Group", 9, lambda _: formats.group_name(), None),
        _Field("MaxRSS", 10, None, lambda j: size(j.tasks.peak_mem, "K")),
        both("NCPUS", 10, held),
        _Field("NNodes", 8, lambda j: j.request.nodes, lambda _: 1),
        _Field("NodeList", 15, lambda j: j.node_list or "None assigned", lambda j: j.first_node),
        _Field("NTasks", 8, None, lambda _: 1),
        _Field("Partition", 10, lambda j: j.partition, None),
        _Field("Priority", 10, lambda j: j.priority, None),
        _Field("QOS", 10, lambda j: j.script.labels.qos, None),
        _Field("Reason", 22, lambda j: "None" if j.has_started else j.reason, None),
        both("ReqCPUS", 8, lambda j: j.cpus),
        _Field("ReqMem", 10, lambda j: size(j.mem, "M") or "0?", None),
        both("ReqNodes", 8, lambda j: j.request.nodes),
        _Field("ReqTRES", 10, resources, None),
        _Field("Restarts", 8, lambda j: j.restarts, None),
        both(
            "Start", 19, lambda j: moment(j.tasks.started, "None" if j.tasks.ended else "Unknown")
        ),
        _Field("State", 10, _state, _step_state),
        _Field("StdErr", 20, lambda j: j.stream(2), None),
        _Field("StdIn", 20, lambda j: j.stream(0), None),
        _Field("StdOut", 20, lambda j: j.stream(1), None),
        _Field("Submit", 19, lambda j: moment(j.script.submitted), lambda j: moment(j.start)),
        _Field("Timelimit", 10, lambda j: clock(j.request.time), None),
        _Field("TimelimitRaw", 10, limit, None),
        both("TotalCPU", 10, _cpu_time),
        _Field("UID", 6, lambda _: os.getuid(), None),
        _Field("User", 9, lambda _: user_name(), None),
        _Field("WorkDir", 20, lambda j: j.script.cwd, None),
    ]


def main(call: Call) -> int:
    arguments = reading.read(call, _OPTIONS, adds_up=True)
    reading.refuse_words(arguments)
    unit = (arguments.last("units") or "").upper() or None
    if unit and unit not in tuple(formats.UNITS):
        raise Refused(f"Invalid --units type: {unit}. Give one of {formats.UNITS}.")
    known = _fields(unit, "noconvert" not in arguments)
    if "helpformat" in arguments:
        print(*sorted(field.title for field in known), sep="\n")
        return 0
    names = _BRIEF.split(",") * ("brief" in arguments) + arguments.items("format")
    names = names or (os.environ.get("SACCT_FORMAT") or _DEFAULT).split(",")
    fields = [_field(known, name.strip()) for name in names if name.strip()]
    with Channel(Folder()) as channel:
        rows = [
            [str(value(job)) if value else "" for value in values]
            for job, values in _lines(channel.api, arguments, fields)
        ]
    if "parsable" in arguments or "parsable2" in arguments:
        between = arguments.last("delimiter") or "|"
        titles = [[field.title for field in fields]] * ("noheader" not in arguments)
        lines = [
            between.join(row) + between * ("parsable2" not in arguments) for row in titles + rows
        ]
    else:
        lines = _aligned(fields, rows, has_titles="noheader" not in arguments)
    print("".join(f"{line}\n" for line in lines), end="")
    return 0


def _field(known: Sequence[_Field], text: str) -> _Field:
    """Like Slurm, this takes any start of a name."""
    name, _, width = text.lower().partition("%")
    found = [each for each in known if each.title.lower() == name]
    found = found or [each for each in known if name and each.title.lower().startswith(name)]
    if not found or not re.fullmatch(r"(-?\d{1,5})?", width):
        raise Refused(f'Invalid field requested: "{text}". `sacct -e` lists those that pq has.')
    return found[0]._replace(width=int(width or found[0].width))


def _aligned(fields: Sequence[_Field], rows: list[list[str]], has_titles: bool) -> list[str]:
    """An id is never cut, since pq's are longer than Slurm's."""
    widths = [
        max(abs(field.width), *(len(row[n]) for row in rows), 0)
        if field.title.startswith("JobID") or not field.width
        else abs(field.width)
        for n, field in enumerate(fields)
    ]

    def line(cells: Sequence[str], mark: str) -> str:
        texts = (
            cell[: width - len(mark)] + mark if len(cell) > width else cell
            for cell, width in zip(cells, widths, strict=True)
        )
        return "".join(
            f"{text:{'<' if field.width < 0 else '>'}{width}} "
            for text, width, field in zip(texts, widths, fields, strict=True)
        )

    titles = [[field.title for field in fields], ["-" * width for width in widths]] * has_titles
    return [*(line(each, "") for each in titles), *(line(row, "+") for row in rows)]


def _lines(
    server: Api, arguments: reading.Arguments, fields: Sequence[_Field]
) -> Iterator[tuple[Job, list[Value | None]]]:
    words = jobs.split_ids(arguments.options.get("jobs", ()))
    for word in words:
        if word.partition(".")[2] not in ("", _BATCH):
            raise Refused(f"The step {word} is not supported: pq keeps a job's steps as `batch`.")
    targets = jobs.read_targets(word.partition(".")[0] for word in words)
    states = jobs.read_states(arguments.items("state"))
    start, end = _window(arguments, bool(targets), bool(states))
    choice = Choice(targets or None, tuple(arguments.items("name")), start)
    found = jobs.listed(server, choice, each_task="array" in arguments)
    if not reading.includes_me([] if "allusers" in arguments else arguments.items("user")):
        return
    only_steps = bool(words) and all("." in word for word in words)
    for job in jobs.filtered(server, found, arguments):
        is_ineligible = job.state == jobs.PENDING and (job.eligible or math.inf) > job.script.now
        if _lies_in(job, states, start, end) and (targets or not is_ineligible):
            if "allocations" in arguments or not only_steps:
                yield job, [field.of_job for field in fields]
            if job.has_started and "allocations" not in arguments:
                yield job, [field.of_step for field in fields]


def _window(arguments: reading.Arguments, has_ids: bool, has_states: bool) -> tuple[float, float]:
    """With sacct's defaults. Without an end there is none, since the server's clock may differ."""
    given = (arguments.last(name) for name in ("starttime", "endtime"))
    start, end = (None if text is None else formats.read_moment(text) for text in given)
    if arguments.last("endtime") == "now":
        end = math.inf
    if end is None:
        end = start if has_states and start is not None else math.inf
    if start is None:
        start = 0.0 if has_ids else time.time() if has_states else formats.read_moment("today")
    if start > end:
        raise Refused("Start time requested is after end time.")
    return max(start, 0.0), end


def _lies_in(job: Job, states: set[str], start: float, end: float) -> bool:
    """Whether it was in one of the states at some time between the two."""
    started, ended = job.tasks.started, job.tasks.ended
    periods = {jobs.PENDING: (job.script.submitted, started or ended)}
    periods |= {jobs.RUNNING: (started, ended)} if started else {}
    periods |= {_plain_state(job): (ended, ended)} if ended else {}
    return any(
        int(first) <= end and (last or math.inf) >= start
        for state, (first, last) in periods.items()
        if state in states or not states
    )
