"""squeue."""

import os
import time

from pilot.cli.as_slurm import arguments as reading
from pilot.cli.as_slurm import formats, jobs
from pilot.cli.as_slurm.columns import Field, Table
from pilot.cli.as_slurm.formats import moment, short_clock
from pilot.cli.as_slurm.jobs import Job
from pilot.client.channel import Channel
from pilot.hardware.account import user_name
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER
from pilot.protocol.as_slurm import Choice, scripts
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import Api
from pilot.worker.wrappers.calling import Call

_OPTIONS = """
    A:account= a:all hide local federation h:noheader i:iterate= j:jobs|job= l:long me n:name=
    M:clusters|cluster= noconvert o:format= O:Format= only-job-state p:partition|partitions= q:qos=
    r:array S:sort= start t:states|state= u:user|users= w:nodelist|nodes=
"""
_VARIABLES = {
    **{f"SQUEUE_{name.upper()}": name for name in ("account", "array", "partition", "qos", "sort")},
    **{"SQUEUE_NAMES": "name", "SQUEUE_STATES": "states", "SQUEUE_USERS": "user"},
}
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_FORMATS = {
    "only-job-state": "%.18i %.2t",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_NULL = "(null)"
_SHOWS_REASON = (jobs.PENDING, "FAILED", "TIMEOUT", "OUT_OF_MEMORY")


def _time_left(job: Job) -> float | None:
    return job.request.time and max(job.request.time - job.elapsed, 0)


def _pairs(job: Job) -> str:
    return ",".join(f"{name}={amount}" for name, amount in job.resources().items())


def _fields(unit: str | None) -> list[Field[Job]]:
    def date(names: str, title: str, of: str) -> Field[Job]:
        return Field(
            names, title, lambda j: moment(getattr(j, of), "N/A"), lambda j: getattr(j, of) or 0
        )

    def fixed(names: str, title: str, text: object) -> Field[Job]:
        return Field(names, title, lambda _: text)

    def memory(job: Job) -> int:
        return job.script.mem_per_cpu or job.request.mem

    def gpus(job: Job) -> str:
        return f"gres/gpu:{job.gpus_per_node}" if job.gpus_per_node else "N/A"

    def where(job: Job) -> str:
        return f"({job.reason})" if job.state in _SHOWS_REASON else job.node_list

    return [
        Field("%i JobArrayID", "JOBID", lambda j: j.id, lambda j: j.order, is_id=True),
        Field("%A JobID", "JOBID", lambda j: j.raw_id, lambda j: j.order, is_id=True),
        Field("%F ArrayJobID", "ARRAY_JOB_ID", lambda j: j.ids.of_job, is_id=True),
        Field("%K ArrayTaskID", "ARRAY_TASK_ID", lambda j: j.index or "N/A", lambda j: j.order),
        Field("%j Name", "NAME", lambda j: j.script.name),
        Field("%t StateCompact", "ST", lambda j: jobs.CODES[j.state]),
        Field("%T State", "STATE", lambda j: j.state),
        Field("%r Reason", "REASON", lambda j: j.reason),
        Field("%R ReasonList", "NODELIST(REASON)", where),
        Field("exit_code", "EXIT_CODE", lambda j: j.exit_code),
        Field("%P Partition", "PARTITION", lambda j: j.partition),
        Field("%a Account", "ACCOUNT", lambda j: j.script.labels.account or _NULL),
        Field("%q QOS", "QOS", lambda j: j.script.labels.qos or _NULL),
        Field("%k Comment", "COMMENT", lambda j: j.script.labels.comment or _NULL),
        Field("%E Dependency", "DEPENDENCY", lambda j: j.script.dependency or _NULL),
        Field("%M TimeUsed", "TIME", lambda j: short_clock(j.elapsed), lambda j: j.elapsed),
        Field(
            "%l TimeLimit",
            "TIME_LIMIT",
            lambda j: short_clock(j.request.time),
            lambda j: j.request.time or float("inf"),
        ),
        Field(
            "%L TimeLeft",
            "TIME_LEFT",
            lambda j: short_clock(_time_left(j)),
            lambda j: _time_left(j) or 0,
        ),
        date("%S StartTime", "START_TIME", "start"),
        date("%e EndTime", "END_TIME", "end"),
        date("EligibleTime", "ELIGIBLE_TIME", "eligible"),
        Field("%V SubmitTime", "SUBMIT_TIME", lambda j: moment(j.script.submitted)),
        Field("%N NodeList", "NODELIST", lambda j: j.node_list),
        Field("%B BatchHost", "EXEC_HOST", lambda j: j.first_node or "n/a"),
        Field("%D NumNodes", "NODES", lambda j: j.request.nodes),
        Field("%C NumCPUs", "CPUS", lambda j: j.cpus),
        Field("%c MinCpus", "MIN_CPUS", lambda j: j.script.cpus_per_rank),
        Field("NumTasks", "TASKS", lambda j: j.script.ranks),
        Field("cpus-per-task", "CPUS_PER_TASK", lambda j: j.script.cpus_per_rank),
        Field("%m MinMemory", "MIN_MEMORY", lambda j: formats.size(memory(j), unit=unit), memory),
        Field("%b tres-per-node", "TRES_PER_NODE", gpus),
        Field("tres-alloc", "TRES_ALLOC", _pairs),
        Field("%Q PriorityLong", "PRIORITY", lambda j: j.priority),
        Field("%p Priority", "PRIORITY", lambda j: f"{j.priority / (2**32 - 1):.14f}"),
        Field("%y Nice", "NICE", lambda j: -j.script.priority),
        Field("Requeue", "REQUEUE", lambda j: int(j.script.may_requeue)),
        Field("RestartCnt", "RESTART_COUNT", lambda j: j.restarts),
        Field("%o Command", "COMMAND", lambda j: j.command or _NULL),
        Field("%Z WorkDir", "WORK_DIR", lambda j: j.script.cwd),
        Field("StdIn", "STDIN", lambda j: j.stream(0)),
        Field("StdOut", "STDOUT", lambda j: j.stream(1)),
        Field("StdErr", "STDERR", lambda j: j.stream(2)),
        fixed("%u UserName", "USER", user_name()),
        fixed("%U UserID", "UID", os.getuid()),
        fixed("%g GroupName", "GROUP", formats.group_name()),
        fixed("%G GroupID", "GROUP", os.getgid()),
        fixed("Cluster", "CLUSTER", CLUSTER),
        fixed("%Y SchedNodes", "SCHEDNODES", _NULL),  # pq settles on nodes only at the start
    ]


def main(call: Call) -> int:
    arguments = reading.read(call, _OPTIONS, _VARIABLES)
    reading.refuse_words(arguments)
    default = next((text for name, text in _FORMATS.items() if name in arguments), None)
    if default is None and not arguments.options.keys() & {"format", "Format"}:
        for variable, name in (("SQUEUE_FORMAT", "format"), ("SQUEUE_FORMAT2", "Format")):
            arguments.options.update({name: [os.environ[variable]]} if os.getenv(variable) else {})
    table = Table(
        _fields("M" if "noconvert" in arguments else None), arguments, default or _DEFAULT
    )
    pause = arguments.last("iterate")
    if pause is not None and not (pause.isdecimal() and int(pause)):
        raise Refused(f"--iterate needs a number of seconds, not '{pause}'.")
    with Channel(Folder()) as channel:
        while True:
            order = "S,i" if "start" in arguments else "P,t,-p"
            table.print(table.sorted(_chosen(channel.api, arguments), order))
            if pause is None:
                return 0
            print(flush=True)
            time.sleep(int(pause))


def _chosen(server: Api, arguments: reading.Arguments) -> list[Job]:
    usual = [jobs.PENDING] if "start" in arguments else jobs.UNENDED
    states = jobs.read_states(arguments.items("states") or usual)
    targets = jobs.read_targets(arguments.options.get("jobs", ()))
    if "jobs" in arguments and not targets:
        raise Refused("Invalid job id: none is given.")
    recently = time.time() - jobs.MIN_JOB_AGE
    since = recently if states - set(jobs.UNENDED) else None
    choice = Choice(targets or None, tuple(arguments.items("name")), since)
    found = jobs.listed(server, choice, each_task="array" in arguments)
    if len(targets) == 1 and not found:  # scripts wait for this error
        whole = Choice(((targets[0][0], None),), (), recently)
        if next(scripts(server, whole), None) is None:
            raise Refused("slurm_load_jobs error: Invalid job id specified")
    is_mine = reading.includes_me([] if "me" in arguments else arguments.items("user"))
    return jobs.filtered(
        server, (job for job in found if is_mine and job.state in states), arguments
    )
