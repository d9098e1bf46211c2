"""scontrol."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence

from autoalloc.backends.system import clock, host_list
from pilot.cli.as_slurm import arguments as reading
from pilot.cli.as_slurm import formats, jobs
from pilot.cli.as_slurm.job_record import record
from pilot.cli.as_slurm.jobs import Job
from pilot.cli.as_slurm.partitions import Partition, partitions
from pilot.model.changes import NO_CHANGES
from pilot.model.errors import Refused
from pilot.model.job import CLUSTER, FINISHED, GRACE
from pilot.model.script import SERIALS
from pilot.model.slurm_ids import SLURM_VERSION
from pilot.protocol.as_slurm import Choice
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import Api
from pilot.worker.wrappers.calling import Call

_OPTIONS = "a:all d:details hide local M:clusters|cluster= o:oneliner Q:quiet v:verbose"
_COMMANDS = "show job, show partition, show config, show hostnames, hold, release and requeue"
_UNKNOWN = "Invalid job id specified"
_PAUSE = 0.1
_RANGES = re.compile(r"\[\d+(-\d+)?(,\d+(-\d+)?)*\]")


def main(call: Call) -> int:
    arguments = reading.read(call, _OPTIONS)
    command, *words = arguments.words or [""]
    command, entity = command.lower(), "".join(words[:1]).lower().replace("=", " ").split()
    if command == "show" and entity and entity[0].startswith("host"):
        return _show_hosts(entity[0], words[1:])
    if command == "requeue" and len(words) == 1 and _is_own(call, words[0]):
        call.end_task("requeue")  # which works even where the server is out of reach
        return 0
    from pilot.client.channel import Channel  # late, since scripts list their hosts often

    with Channel(Folder()) as channel:
        if command == "show" and entity:
            words = [*words[0].split("=")[1:], *words[1:]]
            records = _show(channel.api, channel.starting_api, entity[0], words)
            between, end = (" ", "\n") if "oneliner" in arguments else ("\n   ", "\n\n")
            print("".join(between.join(lines) + end for lines in records), end="")
            return 0
        if command == "ping":
            print(f"Slurmctld(primary) at {channel.api.ping()['host']} is UP")
            return 0
        if command not in _EDITS:
            asked = " ".join(arguments.words[:2]) or "reading commands from its input"
            raise Refused(f"{asked} is not supported. pq's scontrol has {_COMMANDS}.")
        if not words:
            raise Refused(f"too few arguments for keyword:{command}")
        results = [_edit(channel.api, command, word) for word in jobs.split_ids(words)]
    return int(not all(results))


def _is_own(call: Call, word: str) -> bool:
    """Whether the id is that of the calling task. An array's last one shares it with the array."""
    array, index = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    own = call.ids("SLURM_").own
    return bool(own) and word in (own, f"{array}_{index}")


def _show_hosts(entity: str, words: Sequence[str]) -> int:
    text = words[0] if words else os.environ.get("SLURM_JOB_NODELIST", "")
    ranges = re.findall(r"(\d+)-(\d+)(?=[\d,-]*\])", text)
    if re.search(r"[][]", _RANGES.sub("", text)) or any(int(a) > int(b) for a, b in ranges):
        raise Refused(f"Invalid hostlist: {text}")
    if not (names := host_list(text)):
        raise Refused("host list is empty")
    if "hostnames".startswith(entity):
        print(*names, sep="\n")
    elif entity == "hostlist" and not words[0].startswith("/"):
        print(formats.host_ranges(names))
    else:
        raise Refused(f"show {entity} {' '.join(words)} is not supported.")
    return 0


def _show(server: Api, starting: Api, entity: str, words: Sequence[str]) -> Iterable[list[str]]:
    """Prints what is no list of records. Engines ask about the cluster before they submit."""
    if len(words) > 1:
        raise Refused("too many arguments for keyword:show")
    if entity in ("job", "jobs", "jobid"):
        targets = jobs.read_targets(words) or None
        found = jobs.listed(server, Choice(targets, (), time.time() - jobs.MIN_JOB_AGE))
        if not found and targets:
            raise Refused(f"slurm_load_jobs error: {_UNKNOWN}")
        print("No jobs in the system\n" * (not found), end="")
        # The last task has the array's id, and takes the first record for its own.
        found.sort(key=lambda job: (job.script.job, job.raw_id != job.ids.of_job))
        return list(map(record, found))
    if len(entity) > 2 and ("partitions".startswith(entity) or entity == "partitionname"):
        chosen = [each for each in partitions(starting) if each.is_among(words) or not words]
        if not chosen:
            print(f"Partition {words[0]} not found")
            sys.exit(1)
        return list(map(_partition_record, chosen))
    if len(entity) > 2 and "configuration".startswith(entity):
        _show_config()
        return []
    raise Refused(f"show {entity} is not supported. pq's scontrol has {_COMMANDS}.")


def _partition_record(partition: Partition) -> list[str]:
    """Its totals are those of its workers, or of the largest allocation that it would buy."""
    offer, workers = partition.offer, partition.workers
    nodes = len(workers) or offer.nodes
    cpus = sum(each["cpus"] for each in workers) or (offer.cpus or 0) * nodes
    mem = sum(each["mem"] for each in workers) or (offer.mem or 0) * nodes
    gpus = sum(each["gpus"] for each in workers) or offer.gpus * nodes
    hosts = formats.host_ranges(dict.fromkeys(each["host"] for each in workers))
    return [
        f"PartitionName={partition.name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if partition.is_default else 'NO'} QoS=N/A",
        "DefaultTime=NONE DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
        f"MaxNodes={offer.nodes} MaxTime={clock(partition.walltime)} MinNodes=0 LLN=NO "
        f"MaxCPUsPerNode={offer.cpus or 'UNLIMITED'}",
        f"Nodes={hosts or '(null)'}",
        "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO",
        f"State={'UP' if partition.is_up else 'DOWN'} TotalCPUs={cpus} TotalNodes={nodes}",
        f"DefMemPerNode=UNLIMITED MaxMemPerNode={offer.mem >> 20 if offer.mem else 'UNLIMITED'}",
        f"TRES=cpu={cpus},mem={formats.size(mem)},node={nodes},billing={cpus}"
        + f",gres/gpu={gpus}" * bool(gpus),
    ]


def _show_config() -> None:
    settings = {
        "AccountingStorageType": "accounting_storage/slurmdbd",  # which tells that sacct works
        "ClusterName": CLUSTER,
        "JobRequeue": 1,
        "KillWait": f"{GRACE:.0f} sec",
        "MaxArraySize": SERIALS,
        "MinJobAge": f"{jobs.MIN_JOB_AGE} sec",
        "SLURM_VERSION": SLURM_VERSION,
    }
    print(f"Configuration data as of {formats.moment(time.time())}")
    print(*(f"{name:23} = {value}" for name, value in settings.items()), sep="\n")


def _edit(server: Api, command: str, word: str) -> bool:
    """Like Slurm, it goes on to the next id after an error."""
    try:
        targets = jobs.read_targets([word.lower().removeprefix("jobid=").removeprefix("job=")])
        if not (found := jobs.listed(server, Choice(targets, (), 0.0))):
            raise Refused(_UNKNOWN)
        is_whole = found[0].script.count == 1 or targets == ((found[0].ids.of_job, None),)
        _EDITS[command](server, found, is_whole)
    except Refused as error:
        print(f"{str(error).rstrip('.')} for job {word}", file=sys.stderr)
        return False
    return True


def _holder(is_on: bool) -> Callable[[Api, Sequence[Job], bool], None]:
    def hold(server: Api, found: Sequence[Job], is_whole: bool) -> None:
        if all(job.state not in (jobs.PENDING, jobs.RUNNING) for job in found):
            raise Refused("Job has already finished")
        if not is_whole:
            raise Refused("pq holds an array only as a whole, so that is not supported")
        server.hold([str(found[0].script.job)], is_on)

    return hold


def _requeue(server: Api, found: Sequence[Job], _is_whole: bool) -> None:
    script = found[0].script
    if not script.may_requeue:
        raise Refused("Requested operation is presently disabled")
    if all(job.state == jobs.PENDING for job in found):
        raise Refused("Job is pending execution")
    if any(job.tasks.state == FINISHED for job in found):
        raise Refused("pq never runs a completed task again, so that is not supported")
    ended = [job for job in found if job.tasks.ended is not None]
    if ended:
        tasks = [(str(script.job), task) for job in ended for task in job.each_task()]
        server.rerun(tasks, NO_CHANGES, None, ())
    running = [job for job in found if job.state == jobs.RUNNING]
    attempts = [(script.job, next(job.each_task()), job.tasks.attempt) for job in running]
    while server.requeue(attempts):
        time.sleep(_PAUSE)


_EDITS = {"hold": _holder(True), "uhold": _holder(True), "release": _holder(False)}
_EDITS["requeue"] = _requeue
