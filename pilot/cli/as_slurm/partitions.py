"""pq's queues as Slurm's partitions, whose nodes are the workers that live now."""

from collections.abc import Collection
from typing import NamedTuple

from pilot.cli.as_slurm.formats import host_order
from pilot.model.job import CLUSTER
from pilot.model.matching import Offer
from pilot.protocol.rpc import Api
from pilot.protocol.views import WorkerView


class Partition(NamedTuple):
    name: str
    offer: Offer  # of one node, and of the largest allocation
    workers: list[WorkerView]
    is_default: bool
    is_up: bool = True
    walltime: float | None = None
    gpu_type: str | None = None
    buys_from: str | None = None  # a partition of the real cluster

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.buys_from in names


def partitions(server: Api) -> list[Partition]:
    """Each queue, and each other `--alloc` name of a worker. There is always a default one."""
    workers = sorted(server.workers(False), key=lambda worker: host_order(worker["host"]))
    recipes = {each["name"]: each for each in server.recipes()}
    paused = {queue["name"] for queue in server.queues(False) if queue["state"] != "active"}
    names = [*recipes, *(name for worker in workers for name in worker["allocs"] or [CLUSTER])]
    default, found = server.settings().get("default_queue") or CLUSTER, []
    for name in dict.fromkeys([*names, default]):
        own = [worker for worker in workers if name in (worker["allocs"] or [CLUSTER])]
        partition = Partition(name, Offer(None, nodes=len(own)), own, name == default)
        if recipe := recipes.get(name):
            partition = partition._replace(
                offer=Offer(*recipe["offer"]),
                is_up=name not in paused,
                walltime=recipe["walltime"],
                gpu_type=recipe["gpu_type"],
                buys_from=recipe["partition"],
            )
        found.append(partition)
    return found
