"""A worker whose devices are divided into pools."""

import pytest

from pilot.model.matching import Pool
from pilot.protocol import messages as m
from pilot.protocol.schema import Malformed
from pilot.server.execution.frames import check_frame
from pilot.worker.machine import Start, WorkerMachine
from tests.server.helpers import queues, starts, why
from tests.simulation.pools import add_pooled_node, pooled_site

ALL = (None, None)
CARDS = {"alice": ((0, 1), None), "bob": ((2, 3, 4), None), "shared": ALL}
HALVES = {"alice": ((0, 1), range(4)), "bob": ((2, 3), range(4, 8)), "shared": ALL}
ALICE, BOB, SHARED = ({"allocs": (name,)} for name in CARDS)


def lab(pools=CARDS, queue_file="queues: {}", nodes=1, **profile):
    world, user = pooled_site(queue_file)
    for _ in range(nodes):
        add_pooled_node(world, pools, **profile)
    world.run_for(0.1)
    return world, user


def runs(world, job):
    return [each for each in world.referee.executions if each.run.job == job]


def cards(world, job):
    return ["".join(each.run.gpus) for each in runs(world, job)]


def test_an_owner_waits_for_her_own_cards_while_others_are_free():
    world, user = lab()
    job = user.submit(seconds=10, tasks=3, gpus=1, **ALICE)
    world.run_for(1)
    assert cards(world, job) == ["0", "1"]
    assert "pool alice has 6 of 8 CPUs and 0 of 2 GPUs free" in why(world, job)
    user.wait()


def test_shared_takes_the_cards_of_nobody_first_and_then_any_that_are_free():
    world, user = lab()
    user.submit(seconds=10, gpus=1, **ALICE)
    first, second = (user.submit(seconds=10, gpus=n, **SHARED) for n in (2, 4))
    world.run_for(1)
    assert cards(world, first) + cards(world, second) == ["56", "1237"]


def test_shares_fill_one_card_of_the_pool_before_the_next():
    world, user = lab()
    other = user.submit(seconds=10, gpus=0.5, **ALICE)
    job = user.submit(seconds=10, tasks=3, gpus=0.5, **BOB)
    world.run_for(1)
    assert cards(world, other) + cards(world, job) == ["0", "2", "2", "3"]


def test_shared_takes_its_cores_from_the_owner_of_its_card():
    world, user = lab(HALVES, gpus=4)
    user.submit(seconds=10, gpus=2, **ALICE)
    job = user.submit(seconds=10, gpus=1, cpus=3, **SHARED)
    world.run_for(1)
    assert [(each.run.gpus, each.cpu_ids) for each in runs(world, job)] == [(("2",), [4, 5, 6])]


def test_whole_nodes_are_the_pool_s_part_of_each():
    world, user = lab(HALVES, nodes=2)
    whole = {"seconds": 10, "nodes": 2, "all_cpus": True, "all_gpus": True}
    hers, his = user.submit(**whole, **ALICE), user.submit(**whole, **BOB)
    world.run_for(1)
    assert cards(world, hers) + cards(world, his) == ["01", "01", "23", "23"]
    assert [each.cpu_ids for each in runs(world, his)] == [[4, 5, 6, 7]] * 2
    user.wait()


def test_of_several_pools_a_task_takes_the_first_with_room_and_never_a_mix():
    world, user = lab()
    job = user.submit(seconds=10, tasks=4, gpus=1, allocs=("bob", "alice"))
    pair = user.submit(gpus=4, allocs=("bob", "alice"))
    world.run_for(30)
    assert [task["alloc"] for task in user.tasks(job)] == ["bob", "bob", "bob", "alice"]
    assert "has 3 GPUs in pool bob (4 needed); has 2 GPUs in pool alice" in why(world, pair)


def test_a_request_beyond_its_pool_is_refused_where_there_are_queues():
    _, user = lab(HALVES, queues(cpu=""))
    assert user.submit(cpus=5, **ALICE) is None
    assert "has 4 CPUs in pool alice (5 needed)" in user.refusals[0]


@pytest.mark.parametrize("backfill", [False, True])
def test_unpinned_tasks_need_backfill_and_belong_to_no_pool(backfill):
    world, user = lab(backfill=backfill)
    job = user.submit(gpus=1)
    world.run_for(5)
    assert [(e.run.gpus, e.run.alloc) for e in runs(world, job)] == [(("5",), None)] * backfill
    assert backfill or "takes only tasks pinned to alice, bob, shared" in why(world, job)


def test_no_owner_starves_even_while_another_has_waited_longer():
    world, user = lab(gpus=5)
    user.submit(seconds=500, tasks=3, gpus=2, **ALICE)
    user.submit(seconds=lambda run: 2 + run.task, tasks=3, gpus=1, **BOB)
    began, large = world.now, user.submit(seconds=5, gpus=3, **BOB)
    small = user.submit(seconds=7, tasks=100, gpus=0.5, **SHARED)
    world.run_for(3)
    assert f"kept for job {large}" in why(world, small)
    world.run_for(10)
    assert starts(world, large)[0] - began < 4.1
    assert starts(world, small)


def test_a_waiting_owner_idles_neither_the_cards_nor_the_cores_of_others():
    world, user = lab(cpus=5)
    user.submit(seconds=500, gpus=1, **ALICE)
    user.submit(gpus=2, cpus=4, mem=60, **ALICE)
    his = user.submit(seconds=50, tasks=2, gpus=1, mem=10, **BOB)
    anyone = user.submit(seconds=50, tasks=2, gpus=2, **SHARED)
    world.run_for(1)
    assert cards(world, his) + cards(world, anyone) == ["2", "3", "56", "47"]


def test_an_owner_gets_her_cores_back_from_a_stream_of_shared_tasks():
    world, user = lab(HALVES)
    user.submit(seconds=lambda run: 1 + run.task, tasks=8, **SHARED)
    began, hers = world.now, user.submit(cpus=4, **ALICE)
    user.submit(seconds=3.3, tasks=200, **SHARED)
    world.run_for(9)
    assert starts(world, hers)[0] - began < 4.1


def test_tasks_without_gpus_leave_cores_for_an_owner_s_idle_cards():
    world, user = lab(HALVES)
    user.submit(seconds=lambda run: 2 + run.task % 8 / 10, tasks=200, **SHARED)
    world.run_for(1)
    his = user.submit(seconds=50, tasks=2, gpus=1, **BOB)
    world.run_for(3)
    assert len(starts(world, his)) == 2
    assert len(world.nodes[0].running) == 8


def test_a_task_that_ends_in_time_slips_onto_a_kept_card():
    world, user = lab()
    user.submit(seconds=50, time=60.0, gpus=1, **ALICE)
    user.submit(gpus=2, **ALICE)
    too_long, short = (user.submit(seconds=5, time=t, gpus=1, **ALICE) for t in (70.0, 30.0))
    world.run_for(20)
    assert (cards(world, too_long), cards(world, short)) == ([], ["1"])


def test_one_pool_s_many_classes_do_not_hide_another_s_whole_node_task():
    world, user = lab(HALVES)
    for mem in range(1, 40):
        user.submit(seconds=500, gpus=2, mem=mem, **ALICE)
    his = user.submit(all_cpus=True, all_gpus=True, **BOB)
    world.run_for(1)
    assert cards(world, his) == ["23"]


def test_a_new_server_knows_which_pool_and_cores_each_task_has():
    world, user = lab(HALVES)
    user.submit(seconds=100, cpus=3, gpus=1, **ALICE)
    world.run_for(1)
    before = world.server.call("workers", False)[0]["pools"]
    assert [(pool["tasks"], pool["cpus_used"], pool["gpus_used"]) for pool in before.values()] == [
        *((1, 3, 1), (0, 0, 0), (0, 3, 1))
    ]
    world.server.crash()
    job = user.submit(cpus=2, **ALICE) or 2
    world.run_for(60)
    assert world.server.call("workers", False)[0]["pools"] == before
    assert not starts(world, job)
    user.wait()


def test_short_tasks_are_prefetched_within_their_pool():
    world, user = lab(HALVES)
    job = user.submit(seconds=0.002, tasks=300, gpus=1, **BOB)
    user.wait()
    assert set(cards(world, job)) == {"2", "3"}
    assert len({each.run.slot for each in runs(world, job)}) < 50


def test_a_worker_starts_nothing_for_a_server_that_would_ignore_its_pools():
    world, user = lab()
    user.submit(gpus=1, **BOB)
    user.wait()
    (execution,) = world.referee.executions
    machine = WorkerMachine(execution.node.profile, 0.0, None)
    machine.connected(0.0)
    define = m.Define(execution.run.template, execution.template, False)
    machine.received(m.Frame(1, 0, [m.Welcome(1, 1, 60.0), define, execution.run]), 0.0)
    assert not any(isinstance(effect, Start) for effect in machine.effects)
    assert m.Leaving("the server is older, and would ignore pools") in machine.take_frame(0.0)[2]


@pytest.mark.parametrize(
    ("pool", "zones"),
    [
        (Pool("a", (1,), (0,)), (2,)),
        (Pool("a", (0, 0), (0,)), (2,)),
        (Pool("a", (), (-1,)), (2,)),
        (Pool("a", (), ()), (2,)),
        (Pool("a", (), (0,)), (3,)),
        (Pool("b", (), (0,)), (2,)),
    ],
)
def test_pools_that_are_no_parts_of_the_worker_are_malformed(pool, zones):
    profile = m.Profile("u", "h", 1, 2, ("0",), allocs=("a",), pools=(pool,), zones=zones)
    with pytest.raises(Malformed, match="pools"):
        check_frame(m.Frame(1, 0, [m.Hello(profile, None, (), ())]))
