"""Allocations from OpenPBS and PBS Professional, through qsub, qselect, qstat and qdel."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from autoalloc.backends.base import (
    Accepted,
    BackendError,
    Listed,
    Order,
    Rejected,
    Submission,
    Unknown,
)
from autoalloc.backends.host import Completed, Host, Place, Unanswered
from autoalloc.backends.logs import read_node_logs
from autoalloc.backends.pbs import limits, pbsdsh, qstat, waiting
from autoalloc.backends.pbs.qsub import delivers, qsub_command, read_submission
from autoalloc.backends.pbs.records import Record, read_records
from autoalloc.backends.pbs.request import request_of
from autoalloc.backends.pbs.site import Site, last_line, questions, read_site
from autoalloc.backends.script import NODE_SCRIPT, node_script, with_node_script

_NO_HISTORY = "not configured to maintain job history"
_ENDED_ALREADY = re.compile("Unknown Job Id|Job has finished|invalid for state of job")
_ABOUT_SIZE = re.compile("on resource|rejected by all|violates queue")
_DOWN = re.compile("down|state-unknown|stale", re.IGNORECASE)
_DATE = "date"  # a file that keeps an order's date for later servers
_SITE_AGE = 600.0  # for so long, listings rely on what the site last said of its queues and nodes


@dataclass
class _Job:
    batch_id: str
    submitted: float | None  # None if an earlier release did that
    is_recent: bool = False  # this server submitted it, so the history cannot have lost it
    last: Listed | None = None
    may_be_dropped: bool = True  # until it is seen beyond the routing queues, or pq deletes it


class PbsBackend:
    def __init__(self, host: Host) -> None:
        self._host = host
        # By token. qstat takes only ids, and without any it lists every user's jobs.
        self._jobs: dict[str, _Job] = {}
        self._sites: dict[str, tuple[float, Site | None]] = {}  # by server, with when it was asked
        self._zone_offset = 0.0
        self._has_history = True
        self._user: str | None = None

    async def submit(self, order: Order) -> Submission:
        try:
            place = await self._host.prepare(order)
            await self._host.write(order, NODE_SCRIPT, node_script(order, place))
            await pbsdsh.save_environment(self._host, place.folder)
            await self._host.write(order, _DATE, str(int(time.time())))
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        try:
            done = await self._host.run(qsub_command(order, place), stdin=_script(order, place))
        except Unanswered as error:
            return Unknown(str(error))
        except BackendError as error:
            return Rejected(str(error), permanent=False)
        submission = read_submission(done)
        if isinstance(submission, Accepted):
            self._jobs[order.token] = _Job(submission.batch_id, time.time(), is_recent=True)
        elif isinstance(submission, Rejected) and _ABOUT_SIZE.search(submission.message):
            return await self._explained(order, submission)
        return submission

    async def check(self, order: Order) -> str | None:
        request = request_of(order)
        return limits.obstacle(await self._ask_site(request.server), request)

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        for order in orders:
            if order.token not in self._jobs and (found := await self._find(order)):
                date = last_line(await self._host.read(order, _DATE))
                self._jobs[order.token] = _Job(found[-1], int(date) if date.isdecimal() else None)
        known = [(order, job) for order in orders if (job := self._jobs.get(order.token))]
        if not known:
            return []
        asked = [job.batch_id for _, job in known]
        records = qstat.read_jobs(await self._with_history("qstat", "-f", *asked), asked)
        by_token = {record["Job_Name"]: (batch_id, record) for batch_id, record in records.items()}
        running = {
            order.token: by_token[order.token][1]
            for order, _ in known
            if order.token in by_token and by_token[order.token][1]["job_state"] == "R"
        }
        listing = []
        for order, job in known:
            if order.token in by_token:
                entry = await self._listed(order, job, *by_token[order.token], running)
                job.last = entry
                listing.append(entry)
            elif unlisted := await self._unlisted(order, job):
                listing.append(unlisted)
        return listing

    async def cancel(self, order: Order, batch_id: str) -> None:
        # Find it by name, as PBS may have given the id to another job since.
        if found := await self._find(order, ended_too=False):
            if job := self._jobs.get(order.token):
                job.may_be_dropped = False
            done = await self._host.run(["qdel", *found])
            if done.code and not _ENDED_ALREADY.search(done.stderr):
                raise BackendError(done.message)

    async def logs(self, order: Order) -> str:
        return await read_node_logs(self._host, order)

    async def discard(self, order: Order) -> None:
        self._jobs.pop(order.token, None)
        await self._host.remove(order)

    async def close(self) -> None:
        await self._host.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        place = self._host.place(order)
        scripts = with_node_script(_script(order, place), node_script(order, place))
        return qsub_command(order, place), scripts

    async def _explained(self, order: Order, rejected: Rejected) -> Rejected:
        """Names the limit. PBS has the same words for a quota that is full and one too small."""
        request = request_of(order)
        site = await self._site(request.server, fresh=True)
        judge = limits.refusal if rejected.permanent else limits.exceeded_quota
        why = site and judge(site, request)
        return Rejected(f"{rejected.message} ({why})", permanent=True) if why else rejected

    async def _listed(
        self, order: Order, job: _Job, batch_id: str, record: Record, running: Mapping[str, Record]
    ) -> Listed:
        if job.submitted is not None:
            self._zone_offset = qstat.zone_offset(record, job.submitted)
        job.may_be_dropped &= "etime" not in record
        entry = qstat.listed(batch_id, record, self._zone_offset)
        if entry.rejected:
            return replace(entry, reason=await self._refusal(order, job) or entry.reason)
        if entry.state == "ended" and entry.interrupted:
            return await self._with_lost_nodes(order, entry, record)
        if not waiting.lacks_room(record):
            return entry
        request, queue = request_of(order), record.get("queue", "")
        request = request._replace(project=record.get("project", request.project))  # a hook's
        site = await self._site(request.server)
        if site and (why := limits.shortfall(site, request, queue)):
            return replace(entry, hopeless=True, reason=f"{entry.reason} ({why})")
        hosts = limits.hosts_for(site, request, queue) if site and site.nodes else None
        tokens = (t for t, other in running.items() if waiting.is_held_up(record, other, hosts))
        return entry if entry.hopeless else replace(entry, held_up_by=tuple(tokens))

    async def _unlisted(self, order: Order, job: _Job) -> Listed | None:
        """What became of a job that qstat does not know. Some sites' qstat is a cache, and lags."""
        if found := await self._find(order, ended_too=False):
            job.batch_id = found[-1]
            return job.last or Listed(order.token, job.batch_id, "pending")
        if not job.may_be_dropped or await pbsdsh.has_started(self._host, order):
            return None
        # A routing queue drops a job after qsub has printed its id, and even history forgets it.
        why = await self._refusal(order, job)
        return Listed(order.token, job.batch_id, "ended", why, rejected=True) if why else None

    async def _refusal(self, order: Order, job: _Job) -> str | None:
        """Why the order's routing queue has dropped it, if that is what must have happened."""
        request = request_of(order)
        site = await self._site(request.server, fresh=True)
        if not (site and site.is_route(limits.first_queue(site, request))):
            return None
        return limits.refusal(site, request) or (
            qstat.UNROUTED if self._has_history and job.is_recent else None
        )

    async def _with_lost_nodes(self, order: Order, entry: Listed, record: Record) -> Listed:
        """PBS waits minutes for a node, so a job that lost one mostly ends by someone's qdel."""
        if not (hosts := qstat.hosts_of(record)):
            return entry
        server = request_of(order).server
        try:
            done = await self._host.run(["pbsnodes", *(["-s", server] if server else []), *hosts])
        except BackendError:
            return entry
        nodes = read_records(done.stdout, "")
        lost = [host for host, node in nodes.items() if _DOWN.search(node.get("state", ""))]
        return replace(entry, reason=f"PBS lost {', '.join(lost)}") if lost else entry

    async def _ask_site(self, server: str) -> Site:
        first, *others = questions(server)
        done = await self._host.run(first)
        if done.code:
            raise BackendError(done.message)
        return read_site([done.stdout, *[(await self._host.run(argv)).stdout for argv in others]])

    async def _site(self, server: str, *, fresh: bool = False) -> Site | None:
        """None if it does not answer: what it would add is no reason to fail."""
        asked, site = self._sites.get(server, (-_SITE_AGE, None))
        if fresh or time.monotonic() - asked >= _SITE_AGE:
            try:
                site = await self._ask_site(server)
            except BackendError:
                site = None
            self._sites[server] = time.monotonic(), site
        return site

    async def _find(self, order: Order, *, ended_too: bool = True) -> Sequence[str]:
        """The ids of this user's jobs that carry the order's token."""
        if self._user is None:
            done = await self._host.run(["id", "-un"])
            if done.code:
                raise BackendError(done.message)
            self._user = last_line(done.stdout)
        server = request_of(order).server
        options = ["-u", self._user, "-N", order.token, *(["-q", f"@{server}"] if server else [])]
        if ended_too:
            done = await self._with_history("qselect", *options)
        else:
            done = await self._host.run(["qselect", *options])
        if done.code:
            raise BackendError(done.message)
        return re.findall(r"^\d+(?:\.\S+)?$", done.stdout, re.MULTILINE)

    async def _with_history(self, command: str, *arguments: str) -> Completed:
        """Runs the command with -x, which includes ended jobs, if the site keeps a history.

        Where it keeps none, the command succeeds with -x, but hides even the running jobs.
        """
        if self._has_history:
            done = await self._host.run([command, "-x", *arguments], env=qstat.UTC)
            if _NO_HISTORY not in done.stderr:
                return done
            self._has_history = False
        return await self._host.run([command, *arguments], env=qstat.UTC)


def _script(order: Order, place: Place) -> str:
    return pbsdsh.launch_script(order, place.folder, keeps_log=not delivers(place))
