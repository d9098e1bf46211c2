"""scancel."""

import signal
from collections.abc import Sequence

from pilot.cli.as_slurm import arguments as reading
from pilot.cli.as_slurm import jobs
from pilot.cli.as_slurm.jobs import Job
from pilot.client.channel import Channel
from pilot.model.errors import Refused
from pilot.model.script import TO_ALL, TO_SHELL, TO_STEPS
from pilot.model.slurm_ids import is_slurm_id
from pilot.model.values import signal_number
from pilot.protocol.as_slurm import Choice
from pilot.protocol.folder import Folder
from pilot.worker.wrappers.calling import Call

_OPTIONS = """
    A:account= b:batch ctld f:full H:hurry M:clusters|cluster= me n:name|jobname= p:partition=
    Q:quiet q:qos= s:signal= t:state= u:user= v:verbose w:nodelist=
"""
_FILTERS = {"account", "me", "name", "partition", "qos", "state", "user", "nodelist"}
_VARIABLES = {
    f"SCANCEL_{name.upper()}": name
    for name in ("account", "batch", "full", "name", "partition", "qos", "state", "user")
}
_NOT_NOW = 228  # Slurm's exit code for a signal to a pending job


def main(call: Call) -> int:
    arguments = reading.read(call, _OPTIONS, _VARIABLES)
    words = jobs.split_ids(arguments.words)
    steps = {word.partition(".")[2] for word in words}
    if steps - {""} and steps != {"batch"}:
        step = next(word for word in words if "." in word)
        raise Refused(f"The step {step} is not supported. End its srun, or name the whole job.")
    targets = jobs.read_targets(word.partition(".")[0] for word in words)
    if not (targets or _FILTERS & arguments.options.keys()):
        raise Refused("No job identification provided")
    if empty := arguments.empty(*_FILTERS - {"me"}):  # which must not mean all jobs
        raise Refused(f"--{min(empty)} is empty.")
    number = _signal(arguments.last("signal") or "KILL")
    states = jobs.read_states(arguments.items("state") or jobs.UNENDED)
    names = arguments.options.get("name", [])  # which is no list here
    with Channel(Folder()) as channel:
        found = jobs.listed(channel.api, Choice(targets or None, tuple(names)))
        found = [job for job in found if job.script.name in names or not names]  # case counts here
        is_mine = reading.includes_me(arguments.items("user"))
        chosen = [job for job in found if is_mine and job.state in states]
        chosen = jobs.filtered(channel.api, chosen, arguments)
        missing = _missing(targets, found)
        for job_id in missing:
            if _tells_of(job_id, number, arguments):
                reading.complain(
                    call.name, f"error: Kill job error on job id {job_id}: {_why(job_id)}"
                )
        for job in chosen if "verbose" in arguments else ():
            action = "Terminating" if number == signal.SIGKILL else f"Signal {number} to"
            reading.complain(call.name, f"{action} job {job.id}")
        if number == signal.SIGKILL:
            _cancel(channel, chosen, whole=_whole_jobs(targets, chosen, arguments))
            return 0
        to = TO_SHELL if "batch" in arguments or steps == {"batch"} else TO_STEPS
        _send(channel, chosen, number, TO_ALL if "full" in arguments else to, bool(targets))
    return int(bool(missing))


def _signal(name: str) -> int:
    try:
        number = signal_number(name)
    except Refused:
        raise Refused(f"Unknown job signal: {name}") from None
    if number == signal.SIGSTOP:
        raise Refused("The signal STOP is not supported: pq cannot suspend a task.")
    return number


def _missing(targets: Sequence[tuple[int, int | None]], found: Sequence[Job]) -> list[int]:
    known = {job.ids.of_job for job in found} | {job.raw_id for job in found}
    merged = [job for job in found if job.is_merged]
    return [
        number
        for number in dict(targets)
        if number not in known and all(job.ids.position(number) is None for job in merged)
    ]


def _tells_of(job_id: int, number: int, arguments: reading.Arguments) -> bool:
    """Slurm is silent about a job that is gone. But this one may be the real Slurm's, and live."""
    is_worth_it = number != signal.SIGKILL or "verbose" in arguments or not is_slurm_id(job_id)
    return is_worth_it and "quiet" not in arguments


def _why(job_id: int) -> str:
    hint = "" if is_slurm_id(job_id) else " (this is pq's scancel, which leaves Slurm's jobs alone)"
    return f"Invalid job id specified{hint}"


def _whole_jobs(
    targets: Sequence[tuple[int, int | None]], chosen: Sequence[Job], arguments: reading.Arguments
) -> set[int]:
    """pq's ids of the jobs of which every task is meant, whatever has started since the listing."""
    if arguments.options.keys() & {"state", "nodelist", "partition"}:
        return set()
    named = set(targets)
    return {job.script.job for job in chosen if not named or (job.ids.of_job, None) in named}


def _cancel(channel: Channel, chosen: Sequence[Job], whole: set[int]) -> None:
    targets: list[tuple[str, int | None]] = [(str(job), None) for job in sorted(whole)]
    for job in chosen:
        if job.script.job not in whole:
            targets += ((str(job.script.job), task) for task in job.each_task())
    if targets:
        channel.api.cancel(targets)


def _send(channel: Channel, chosen: Sequence[Job], number: int, to: str, by_id: bool) -> None:
    running = [job for job in chosen if job.state == jobs.RUNNING]
    # It may be among those that it signals, and its caller waits for its exit code.
    signal.signal(number, signal.SIG_IGN)
    attempts = [(job.script.job, next(job.each_task()), job.tasks.attempt) for job in running]
    channel.single_try_api().signal(attempts, number, to)
    pending = (job for job in chosen if job.state == jobs.PENDING and not job.indexes)
    if by_id and (job := next(pending, None)):
        text = f"Kill job error on job id {job.id}: Job can not be altered now, try again later"
        raise reading.Misuse(text, _NOT_NOW)
