"""Allocations from Slurm, through sbatch, squeue and scancel."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from autoalloc.backends.base import BackendError, Listed, Order, Rejected, Submission, Unknown
from autoalloc.backends.host import Host, Unanswered
from autoalloc.backends.script import (
    LOG,
    NODE_SCRIPT,
    node_script,
    save_submitted_environment,
    with_node_script,
)
from autoalloc.backends.slurm import holdups, reasons, vetting
from autoalloc.backends.slurm.answers import last_words, read_refusal, read_submission
from autoalloc.backends.slurm.holdups import Job
from autoalloc.backends.slurm.listing import SQUEUE, read_listed, read_row
from autoalloc.backends.slurm.policy import Policy, read_policy
from autoalloc.backends.slurm.sbatch import batch_script, omissible, option_value, sbatch_command

Cluster = tuple[str, ...]  # the option that names it, if any

_NO_SUCH_NODES = re.compile(r"Requested (node|partition) configuration|More processors requested")
_POLICY_LIFETIME = 600.0
_PATIENCE = 15.0  # for a command that only adds to an answer


class SlurmBackend:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._policies: dict[Cluster, tuple[float, Policy]] = {}  # with when each expires

    async def submit(self, order: Order) -> Submission:
        try:
            place = await self._host.prepare(order)
            await self._host.write(order, NODE_SCRIPT, node_script(order, place))
            await save_submitted_environment(self._host, place.folder)
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        command = sbatch_command(order, place)
        try:
            done = await self._host.run(command, stdin=batch_script(order, place))
        except Unanswered as error:
            return Unknown(str(error))
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        if done.code and order.excluded and "invalid node name" in done.stderr.lower():
            # At this site, host names are not Slurm's node names.
            return await self.submit(replace(order, excluded=()))
        answer = read_submission(done, omissible(command, order.queue))
        if isinstance(answer, Rejected) and not answer.permanent and "QOS policy" in answer.message:
            # A limit of no jobs at all, which is how sites close an account, never lifts.
            policy = await self._recent_policy(_cluster(order))
            faults = [
                vetting.limit_fault(order, policy, terms)
                for terms in vetting.terms_of(order, policy)
            ]
            if all(faults) and not policy.gap:
                return Rejected(f"{answer.message}\nThe cause: {faults[0]}.", permanent=True)
        return answer

    async def check(self, order: Order) -> str | None:
        order = replace(order, excluded=())
        place = self._host.place(order)
        sbatch, *options = sbatch_command(order, place)
        script = batch_script(order, place)
        done = await self._host.run([sbatch, "--test-only", *options], stdin=script)
        if done.code:
            answer = read_refusal(done, omissible(options, order.queue))
            if isinstance(answer, Rejected) and answer.permanent and done.code > 0:
                return await self._with_cause(order, answer.message)
            if isinstance(answer, Unknown) or not answer.at_cap:
                raise BackendError(answer.message)
        policy = await read_policy(self._ask, _cluster(order))
        choices = vetting.terms_of(order, policy)
        chosen = re.search(r"Job \d+ to start at .* in partition (\S+)", done.stderr)
        if chosen and chosen[1] not in [terms.partition for terms in choices]:  # by a submit filter
            queue = replace(order.queue, extra_args=(*order.queue.extra_args, "-p", chosen[1]))
            choices = vetting.terms_of(replace(order, queue=queue), policy)
        faults = [vetting.fault(order, policy, terms) for terms in choices]
        if not all(faults):
            return None
        doubt = f" A QOS may lift that, which pq cannot tell: {policy.gap}" if policy.gap else ""
        return f"Slurm would never start it: {faults[0]}.{doubt}"

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        by_token = {order.token: order for order in orders}
        found: list[Listed] = []
        for cluster in {_cluster(order) for order in orders}:
            done = await self._host.run([*SQUEUE, *cluster], env={"SLURM_TIME_FORMAT": "%s"})
            if done.code:
                raise BackendError(last_words(done))
            lines = [x for x in done.stdout.splitlines() if x.partition("|")[0] in by_token]
            jobs = [Job(by_token[row.name], row) for row in map(read_row, lines)]
            found += await self._explain(jobs, cluster)
        return found

    async def cancel(self, order: Order, batch_id: str) -> None:
        # Cancel by name, as Slurm may have given the id to another job since.
        done = await self._host.run(["scancel", "--me", *_cluster(order), f"--name={order.token}"])
        if done.code and not re.search("Invalid job id|already complet", done.stderr):
            raise BackendError(last_words(done))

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

    async def _with_cause(self, order: Order, refusal: str) -> str:
        """Adds to a vague refusal of --test-only. Raises `BackendError` if that may pass."""
        if not _NO_SUCH_NODES.search(refusal):
            return refusal
        try:
            policy = await read_policy(self._ask, _cluster(order))
        except BackendError:
            return refusal
        choices = vetting.terms_of(order, policy)
        causes = [
            vetting.fault(order, policy, terms) or vetting.shortage(order, policy, terms)
            for terms in choices
        ]
        if all(causes):
            return f"{refusal}\npq found that {causes[0]}."
        # Unlike a submission, --test-only does not count on nodes that are down or drained.
        if away := max(vetting.out_of_service(order, policy, terms) for terms in choices):
            raise BackendError(f"{refusal}, perhaps only while {away} of its nodes cannot be used")
        return refusal

    async def _explain(self, jobs: Sequence[Job], cluster: Cluster) -> Sequence[Listed]:
        """Adds what a pending job's reason leaves open, with commands only where it matters."""
        running = [job for job in jobs if job.row.state == "RUNNING"]
        pending = [job for job in jobs if job.row.state == "PENDING"]
        found = {job.row.batch_id: read_listed(job.row, time.time()) for job in jobs}

        def name(job: Job, others: Sequence[Job]) -> None:
            tokens = tuple(other.row.name for other in others)
            found[job.row.batch_id] = replace(found[job.row.batch_id], held_up_by=tokens)

        for job in (job for job in pending if reasons.is_cap(job.row.reason)):
            policy = await self._recent_policy(cluster)
            faults = [
                vetting.limit_fault(job.order, policy, terms) for terms in holdups.terms_in(job.row)
            ]
            # With a part of the rules unknown, only the limit that Slurm itself names is certain.
            named = f"{reasons.cap_kind(job.row.reason)} " if policy.gap else ""
            if all(fault and named in fault for fault in faults):
                why = f"{job.row.reason}: {faults[0]}"
                found[job.row.batch_id] = replace(
                    found[job.row.batch_id], reason=why, hopeless=True
                )
            else:
                name(job, holdups.sharing_its_cap(job, running, policy))
        blocked = [job for job in pending if reasons.is_about_busy_nodes(job.row.reason)]
        if blocked and running:
            with contextlib.suppress(BackendError):
                nodes = holdups.read_nodes(await self._ask([*holdups.SINFO, *cluster], _PATIENCE))
                waiting = await self._ask([*holdups.WAITING, *cluster], _PATIENCE)
                for job in blocked:
                    name(job, holdups.holding_its_nodes(job, running, nodes, waiting, found.keys()))
        return [*found.values()]

    async def _ask(self, argv: Sequence[str], timeout: float) -> str:
        done = await self._host.run(argv, timeout=timeout)
        if done.code:
            raise BackendError(last_words(done))
        return done.stdout

    async def _recent_policy(self, cluster: Cluster) -> Policy:
        """If the site does not answer, one that forbids nothing."""
        if cluster not in self._policies or time.monotonic() > self._policies[cluster][0]:
            policy = Policy({})
            with contextlib.suppress(BackendError):
                policy = await read_policy(self._ask, cluster, _PATIENCE)
            self._policies[cluster] = (time.monotonic() + _POLICY_LIFETIME, policy)
        return self._policies[cluster][1]


def _cluster(order: Order) -> Cluster:
    name = option_value(order.queue.extra_args, "-M", "--clusters", "--cluster")
    return (f"--clusters={name}",) if name else ()
