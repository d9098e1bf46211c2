"""Simulated workers with pools, and a referee that holds each task to its pool."""

from types import SimpleNamespace

from pilot.hardware.cpus import Core
from pilot.worker.node.cores import FreeCores, thread_ids
from pilot.worker.node.detect import NodeResources
from pilot.worker.node.options import PoolOptions, WorkerOptions
from pilot.worker.node.pools import divide
from tests.simulation.referee import Referee
from tests.simulation.user import User, world_with


def pooled_site(queue_file="queues: {}", seed=0):
    world = world_with(queue_file, seed)
    world.referee = PoolReferee(world)
    return world, User(world)


def add_pooled_node(world, pools, cpus=8, gpus=8, **profile):
    """`pools` has each pool's GPU ids and CPU ids, where None is all."""
    ids, cores = tuple(map(str, range(gpus))), [Core(n // 4, (n,)) for n in range(cpus)]
    given = tuple(
        PoolOptions(name, own_cpus and tuple(own_cpus), own_gpus and tuple(map(str, own_gpus)))
        for name, (own_gpus, own_cpus) in pools.items()
    )
    division = divide(WorkerOptions(pools=given), NodeResources(cpus, cores, ids, None, 64))
    offered = {"cpus": cpus, "gpus": ids, "mem": 64, "allocs": tuple(pools)}
    node = world.add_node(**offered | profile, pools=division.pools, zones=division.zones)
    node.given = {pool.name: pool for pool in given}
    node.cores, node.pinned = FreeCores(cores, division.cpu_ids, division.pools), {}
    return node


class PoolReferee(Referee):
    """It goes by the pools as the user wrote them, and has the worker's own code pick cores."""

    def _check_fit(self, execution):
        node, run, request = execution.node, execution.run, execution.template.request
        if not node.profile.pools:
            super()._check_fit(execution)
            return
        assert run.pool in (request.allocs or [None]), "a task ran in a pool that it did not name"
        assert run.node_rank or run.alloc == run.pool
        pool = node.given.get(run.pool, PoolOptions(""))
        gpus = node.profile.gpus if pool.gpu_ids is None else tuple(pool.gpu_ids)
        cpus = pool.cpu_ids or range(node.profile.cpus)
        assert set(run.gpus) <= set(gpus), "a task got another pool's GPU"
        assert not request.all_gpus or set(run.gpus) == set(gpus)
        for ended in [each for each in node.pinned if each.ended]:
            node.cores.give_back(node.pinned.pop(ended))
        cores = node.pinned[execution] = node.cores.take(run.cpus, (), run.zones)
        execution.cpu_ids = thread_ids(cores)
        assert len(cores) == run.cpus, "its cores were given out twice"
        assert set(execution.cpu_ids) <= set(cpus), "a task got another pool's CPU"
        part = node.profile._replace(cpus=len(cpus), gpus=gpus)
        as_a_node = SimpleNamespace(**vars(node) | {"profile": part})
        super()._check_fit(SimpleNamespace(**vars(execution) | {"node": as_a_node}))
