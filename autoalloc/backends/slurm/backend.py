"""Allocations from Slurm, through sbatch, squeue and scancel."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace

from autoalloc.backends.base import (
    Accepted,
    BackendError,
    Listed,
    Order,
    Rejected,
    Submission,
    Unknown,
)
from autoalloc.backends.host import Completed, Host, Unanswered
from autoalloc.backends.script import (
    LOG,
    NODE_SCRIPT,
    node_script,
    save_submitted_environment,
    with_node_script,
)
from autoalloc.backends.slurm.sbatch import batch_script, option_value, sbatch_command

# Errors after which the request may still have reached the controller.
_UNANSWERED = re.compile(
    r"timed out|Zero Bytes|Unexpected (missing socket|message)|Connection reset"
    r"|(send|receive|shutdown) failure|Insane message length",
    re.IGNORECASE,
)
# Limits that waiting does not lift: those on one job's size, and used-up budgets of minutes.
_NEVER_ALLOWED = r"PerJob|PerNode|QOSMin|(Assoc|QOS)Grp\w*(?<!Run)Minutes"
# Errors that go away by themselves, such as limits on the number of jobs.
_TEMPORARY = re.compile(
    r"Submit(Job)?s?\w*(Limit|PerAccount)|violates accounting/QOS policy|too many jobs"
    r"|Unable to contact|connect(ion)? failure|temporarily|standby mode|try again"
    r"|authentication|munge|configuration source|I/O error"
    r"|partition not available|node not available|nodes are busy",
    re.IGNORECASE,
)
# Reasons for pending that waiting does not cure. `PartitionDown` is none: maintenance ends.
_HOPELESS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|MaxMemPerLimit"
    rf"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|requeued.held|{_NEVER_ALLOWED}"
)

_PENDING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_SUSPENDED = {"SUSPENDED", "STOPPED"}
_INTERRUPTED = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "REVOKED"}
_ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", *_INTERRUPTED}

# Without --all, jobs in hidden partitions would look ended. The reason is free text, so it is last.
_FORMAT = "%j|%i|%T|%S|%e|%N|%r"
_SQUEUE = ("squeue", "--me", "--all", "--noheader", "--states=all", f"--format={_FORMAT}")
_LONGEST_ESTIMATE = 300 * 86400  # Slurm says "in a year", or later, when it has no idea


class SlurmBackend:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def submit(self, order: Order) -> Submission:
        try:
            place = await self._host.prepare(order)
            await self._host.write(order, NODE_SCRIPT, node_script(order, place))
            await save_submitted_environment(self._host, place.folder)
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        try:
            done = await self._host.run(
                sbatch_command(order, place), stdin=batch_script(order, place)
            )
        except Unanswered as error:
            return Unknown(str(error))
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        if done.code and order.excluded and "invalid node name" in done.stderr.lower():
            # At this site, host names are not Slurm's node names.
            return await self.submit(replace(order, excluded=()))
        return read_submission(done)

    async def check(self, order: Order) -> str | None:
        return None

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        tokens = {order.token for order in orders}
        found = []
        for cluster in {_cluster(order) for order in orders}:
            done = await self._host.run([*_SQUEUE, *cluster], env={"SLURM_TIME_FORMAT": "%s"})
            if done.code:
                raise BackendError(done.message)
            for line in done.stdout.splitlines():
                if line.partition("|")[0] in tokens:
                    found.append(read_listed(line, time.time()))
        return found

    async def cancel(self, order: Order, batch_id: str) -> None:
        # Cancel by name, as Slurm may have given the id to another job since.
        done = await self._host.run(["scancel", "--me", *_cluster(order), f"--name={order.token}"])
        if done.code and not re.search("Invalid job id|already complet", done.stderr):
            raise BackendError(done.message)

    async def logs(self, order: Order) -> str:
        return await self._host.read(order, LOG)

    async def discard(self, order: Order) -> None:
        await self._host.remove(order)

    async def close(self) -> None:
        await self._host.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        place = self._host.place(order)
        scripts = with_node_script(batch_script(order, place), node_script(order, place))
        return sbatch_command(order, place), scripts


def read_submission(done: Completed) -> Submission:
    if done.code == 0:
        # A site's wrapper may print more than the id.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", done.stdout, re.MULTILINE)
        return Accepted(ids[-1]) if ids else Unknown(f"sbatch printed no job id: {done.message}")
    killed = done.code < 0 or 128 < done.code < 255
    if killed or _UNANSWERED.search(done.stderr):
        return Unknown(done.message)
    temporary = _TEMPORARY.search(done.stderr) and not re.search(_NEVER_ALLOWED, done.stderr)
    return Rejected(done.message, permanent=not temporary)


def read_listed(line: str, now: float) -> Listed:
    try:
        token, batch_id, state, start, end, nodes, words = line.split("|", 6)
    except ValueError:
        raise BackendError(f"squeue printed an incomplete line: {line}") from None
    reason = None if words.strip() in ("", "None") else words.strip()
    started, ended = (float(stamp) if stamp.isdecimal() else None for stamp in (start, end))
    if state in _PENDING:
        estimate = started if started and started < now + _LONGEST_ESTIMATE else None
        hopeless = bool(_HOPELESS.search(words))
        return Listed(token, batch_id, "pending", reason, hopeless=hopeless, started=estimate)
    if state in _SUSPENDED:
        return Listed(token, batch_id, "suspended", started=started)
    if state not in _ENDED:
        # COMPLETING counts as running, as it does not tell yet how the job ended.
        return Listed(token, batch_id, "running", started=started)
    return Listed(
        token,
        batch_id,
        "ended",
        f"{state} ({reason})" if reason else state,
        interrupted=state in _INTERRUPTED,
        # A job that is cancelled while pending gets that moment as its start, but no nodes.
        started=None if started == ended and not nodes else started,
        ended=ended,
    )


def _cluster(order: Order) -> tuple[str, ...]:
    name = option_value(order.queue.extra_args, "-M", "--clusters", "--cluster")
    return (f"--clusters={name}",) if name else ()
