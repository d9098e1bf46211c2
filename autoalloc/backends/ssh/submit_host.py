"""A Slurm or PBS site that the server reaches through one of its login nodes."""

from collections.abc import Sequence

from autoalloc.backends.base import Backend, BackendError, Listed, Order, Rejected, Submission
from autoalloc.backends.ssh.remote_host import RemoteHost
from autoalloc.backends.ssh.transport import Denied


class ThroughLoginNode:
    """The batch system's own backend, and a tunnel for as long as any allocation is alive."""

    def __init__(self, batch: Backend, host: RemoteHost) -> None:
        self._batch = batch
        self._host = host
        self._listed: dict[str, Order] = {}
        self._missing: set[str] = set()  # not in the last successful listing
        self._gone: set[str] = set()
        self._canceled: dict[str, Order] = {}  # and not yet seen to have ended

    async def submit(self, order: Order) -> Submission:
        self._host.connection.forget_refusal()
        try:
            await self._host.prepare(order)
        except BackendError as error:
            self._host.release(order)
            return Rejected(str(error), permanent=isinstance(error, Denied))
        submission = await self._batch.submit(order)
        if isinstance(submission, Rejected):
            await self._host.retire(order)
        return submission

    async def check(self, order: Order) -> str | None:
        self._host.connection.forget_refusal()
        await self._host.introduce()
        return await self._batch.check(order)

    async def list(self, orders: Sequence[Order]) -> Sequence[Listed]:
        # Retire only orders that an earlier listing asked for: others may be being submitted now.
        earlier, self._listed = self._listed, {order.token: order for order in orders}
        await self._host.serve([order for order in orders if order.token not in earlier])
        for token in earlier.keys() - self._listed.keys() - self._gone:
            await self._retire(earlier[token])
        listing = await self._batch.list(orders)
        # Some sites do not list ended jobs, so one that is missing twice in a row has ended too.
        missing = self._listed.keys() - {listed.token for listed in listing}
        gone, self._missing = missing & self._missing, missing
        gone |= {listed.token for listed in listing if listed.state == "ended"}
        newly_gone, self._gone = gone - self._gone, gone
        for token in newly_gone & self._listed.keys():
            await self._retire(self._listed[token])
        return listing

    async def cancel(self, order: Order, batch_id: str) -> None:
        await self._batch.cancel(order, batch_id)
        self._canceled[order.token] = order

    async def logs(self, order: Order) -> str:
        await self._host.introduce()
        return await self._batch.logs(order)

    async def discard(self, order: Order) -> None:
        await self._batch.discard(order)

    async def close(self) -> None:
        for order in list(self._canceled.values()):
            await self._retire(order)
        await self._batch.close()

    def describe(self, order: Order) -> tuple[Sequence[str], str]:
        command, script = self._batch.describe(order)
        return [*self._host.connection.describe(), *command], script

    async def _retire(self, order: Order) -> None:
        self._canceled.pop(order.token, None)
        await self._host.retire(order)
