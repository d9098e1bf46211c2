"""Allocations from OpenPBS and PBS Professional, through qsub, qselect, qstat and qdel."""

import re
from collections.abc import Sequence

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
from autoalloc.backends.pbs import pbsdsh
from autoalloc.backends.pbs.qstat import UTC, read_listing
from autoalloc.backends.pbs.qsub import delivers, qsub_command, read_submission
from autoalloc.backends.script import NODE_SCRIPT, node_script, with_node_script

_NO_HISTORY = "not configured to maintain job history"
_ENDED_ALREADY = re.compile("Unknown Job Id|Job has finished|invalid for state of job")


class PbsBackend:
    def __init__(self, host: Host) -> None:
        self._host = host
        # Batch ids by token. qstat takes only ids, and without any it lists every user's jobs.
        self._batch_ids: dict[str, str] = {}
        self._has_history = True
        self._user: str | None = None

    async def submit(self, order: Order) -> Submission:
        try:
            place = await self._host.prepare(order)
            await self._host.write(order, NODE_SCRIPT, node_script(order, place))
            await pbsdsh.save_environment(self._host, place.folder)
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
            self._batch_ids[order.token] = submission.batch_id
        return submission

    async def check(self, order: Order) -> str | None:
        return None

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        for order in orders:
            if order.token not in self._batch_ids and (found := await self._find(order)):
                self._batch_ids[order.token] = found[-1]
        tokens = {order.token for order in orders}
        asked = [batch_id for token, batch_id in self._batch_ids.items() if token in tokens]
        if not asked:
            return []
        done = await self._with_history("qstat", "-f", *asked)
        return [listed for listed in read_listing(done, asked) if listed.token in tokens]

    async def cancel(self, order: Order, batch_id: str) -> None:
        # Find it by name, as PBS may have given the id to another job since.
        if found := await self._find(order, ended_too=False):
            done = await self._host.run(["qdel", *found])
            if done.code and not _ENDED_ALREADY.search(done.stderr):
                raise BackendError(done.message)

    async def logs(self, order: Order) -> str:
        return await read_node_logs(self._host, order)

    async def discard(self, order: Order) -> None:
        self._batch_ids.pop(order.token, None)
        await self._host.remove(order)

    async def close(self) -> None:
        await self._host.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        place = self._host.place(order)
        scripts = with_node_script(_script(order, place), node_script(order, place))
        return qsub_command(order, place), scripts

    async def _find(self, order: Order, *, ended_too: bool = True) -> Sequence[str]:
        """The ids of this user's jobs that carry the order's token."""
        if self._user is None:
            done = await self._host.run(["id", "-un"])
            if done.code:
                raise BackendError(done.message)
            self._user = done.stdout.strip()
        server = (order.queue.partition or "").partition("@")[2]
        options = ["-u", self._user, "-N", order.token, *(["-q", f"@{server}"] if server else [])]
        if ended_too:
            done = await self._with_history("qselect", *options)
        else:
            done = await self._host.run(["qselect", *options])
        if done.code:
            raise BackendError(done.message)
        return re.findall(r"^\d+\S*$", done.stdout, re.MULTILINE)

    async def _with_history(self, command: str, *arguments: str) -> Completed:
        """Runs the command with -x, which includes ended jobs, if the site keeps a history.

        Where it keeps none, the command succeeds with -x, but hides even the running jobs.
        """
        if self._has_history:
            done = await self._host.run([command, "-x", *arguments], env=UTC)
            if _NO_HISTORY not in done.stderr:
                return done
            self._has_history = False
        return await self._host.run([command, *arguments], env=UTC)


def _script(order: Order, place: Place) -> str:
    return pbsdsh.launch_script(order, place.folder, keeps_log=not delivers(place))
