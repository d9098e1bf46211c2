"""What the server does with workers' samples."""

import pytest

from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.server.entities.samples import report_interval
from pilot.server.execution.outcomes import joint_report
from tests.server.helpers import queues


def report(world, node, cpu_time=30.0, gpu=0.5, packed=None):
    measured = m.Measured(2.0, None if gpu is None else 10.0, 7, 80)
    rows = [m.Sample(run, cpu_time, 9, m.Present(1.5, 8, gpu, 6), measured) for run in node.running]
    use = m.Use(m.Present(1.5, 8, gpu, 6), packed or wire.pack(rows))
    node.machine.tell_use(lambda _: use, world.now)
    world.run_for(2)


@pytest.fixture
def pair(site):
    world, user = site(queues(server="worker_timeout: 30s"), nodes=2, group="g", gpus=("0",))
    job = user.submit(seconds=500, nodes=2, gpus=1)
    world.run_for(5)
    return world, user, job


def test_use_is_summed_over_nodes_and_unknown_until_each_has_told(pair):
    world, user, job = pair
    report(world, world.nodes[0])
    (task,) = user.tasks(job)
    assert (task["cpu_time"], set(task["use"].values())) == (None, {None})
    report(world, world.nodes[1], gpu=None)
    (task,) = user.tasks(job)
    assert task["use"] == {"cpus": 3.0, "mem": 16, "gpu": None, "gpu_mem": 12}
    assert (task["cpu_time"], task["peak_mem"], task["gpu_time"]) == (60.0, 9, None)


def test_present_values_grow_stale_and_totals_stay(pair):
    world, user, job = pair
    for node in world.nodes:
        report(world, node)
    world.run_for(10)
    (task,) = user.tasks(job)
    assert (set(task["use"].values()), task["cpu_time"], task["gpu_time"]) == ({None}, 60.0, 20.0)
    assert world.server.call("workers", False)[0]["use"]["cpus"] is None


def test_unreadable_samples_are_unknown(pair):
    world, user, job = pair
    for node, packed in zip(world.nodes, (b"\xc1", wire.pack([("x",)])), strict=True):
        report(world, node, packed=packed)
    assert set(user.tasks(job)[0]["use"].values()) == {None}


@pytest.mark.parametrize(("was_sampled", "cpu_time"), [(True, 30.0), (False, None)])
def test_a_lost_attempt_keeps_its_last_sample(site, was_sampled, cpu_time):
    world, user = site(queues(server="worker_timeout: 30s"), nodes=1)
    job = user.submit(seconds=500)
    world.run_for(5)
    if was_sampled:
        report(world, world.nodes[0])
    world.nodes[0].die()
    world.run_for(60)
    (attempt,) = world.server.call("show", str(job), None)["attempts"]
    assert (attempt["reason"], attempt["cpu_time"]) == ("worker_lost", cpu_time)


def test_many_workers_report_less_often_and_are_seldom_told_so():
    interval, changes = 0.0, 0
    for workers in [*range(2000), *[1000, 1001] * 50, *range(2000, -1, -1)]:
        before, interval = interval, report_interval(workers, interval)
        changes += interval != before
        assert interval == 15 or workers / interval < 40
    assert changes < 20 and interval < 1.5


def test_workers_hear_of_a_new_pace(site):
    world, _ = site(nodes=60)
    world.run_for(5)
    machine, asked = world.nodes[0].machine, []
    for tenth in range(100):
        machine.tell_use(asked.append, world.now + tenth / 10)
    assert len(asked) == 5


@pytest.mark.parametrize(
    ("first", "other", "cpu_time"),
    [
        ({"exit_code": 1}, {}, 10.0),
        ({"exit_code": 0}, {"is_made_up": True}, 10.0),
        ({"exit_code": 1}, {"is_made_up": True}, 13.0),
        ({"is_made_up": True}, {}, 13.0),
    ],
    ids=["told", "lost after it had told", "the other lost", "the first lost"],
)
def test_another_node_s_cpu_time_counts_once(pair, first, other, cpu_time):
    world, _, job = pair
    run = world.server.state.lookup.unended[job].tasks[0].run
    ends = m.Ended(run.id, cpu_time=10.0, **first), m.Ended(run.id, m.KILLED, cpu_time=3.0, **other)
    run.reports = {slot.worker.id: end for slot, end in zip(run.slots, ends, strict=True)}
    assert joint_report(run).cpu_time == cpu_time
