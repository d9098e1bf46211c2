"""A job as `scontrol show job` prints it."""

import os

from autoalloc.backends.system import clock
from pilot.cli.as_slurm import formats
from pilot.cli.as_slurm.formats import moment
from pilot.cli.as_slurm.jobs import Job
from pilot.hardware.account import user_name

_NULL = "(null)"


def record(job: Job) -> list[str]:
    """Its lines. Slurm's fields that mean nothing in pq are left out."""
    script, request, labels = job.script, job.request, job.script.labels
    array = f"ArrayJobId={job.ids.of_job} ArrayTaskId={job.index} " if job.indexes else ""
    throttle = f"ArrayTaskThrottle={script.max_parallel} " if array and script.max_parallel else ""
    resources = ",".join(f"{name}={amount}" for name, amount in job.resources().items())
    memory = f"Node={formats.size(request.mem)}"
    if script.mem_per_cpu:
        memory = f"CPU={formats.size(script.mem_per_cpu)}"
    lines = [
        f"JobId={job.raw_id} {array}{throttle}JobName={script.name}",
        f"UserId={user_name()}({os.getuid()}) GroupId={formats.group_name()}({os.getgid()})",
        f"Priority={job.priority} Nice={-script.priority} Account={labels.account or _NULL} "
        f"QOS={labels.qos or _NULL}",
        f"JobState={job.state} Reason={job.reason.replace(' ', '_')} "
        f"Dependency={script.dependency or _NULL}",
        f"Requeue={int(script.may_requeue)} Restarts={job.restarts} BatchFlag=1 Reboot=0 "
        f"ExitCode={job.exit_code}",
        f"RunTime={clock(job.elapsed)} TimeLimit={clock(request.time)} "
        f"TimeMin={clock(request.min_time) if request.min_time else 'N/A'}",
        f"SubmitTime={moment(script.submitted)} EligibleTime={moment(job.eligible)}",
        f"StartTime={moment(job.start)} EndTime={moment(job.end)} Deadline=N/A",
        f"Partition={job.partition}",
        f"NodeList={job.node_list}",
        job.has_started and f"BatchHost={job.first_node}",
        f"NumNodes={request.nodes} NumCPUs={job.cpus} NumTasks={script.ranks} "
        f"CPUs/Task={script.cpus_per_rank}",
        f"ReqTRES={resources}",
        f"AllocTRES={resources if job.has_started else _NULL}",
        f"MinCPUsNode={script.cpus_per_rank} MinMemory{memory} MinTmpDiskNode=0",
        f"Command={job.command or _NULL}",
        f"WorkDir={script.cwd}",
        labels.comment and f"Comment={labels.comment} ",
        f"StdErr={job.stream(2)}",
        f"StdIn={job.stream(0)}",
        f"StdOut={job.stream(1)}",
        job.gpus_per_node and f"TresPerNode=gres/gpu:{job.gpus_per_node}",
    ]
    return [str(line) for line in lines if line]
