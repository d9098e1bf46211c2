"""Executors' jobs: open until their lease ends, with calls that wait for each other."""

import pytest

from pilot.model.errors import Refused
from pilot.model.job import Interpreter
from pilot.model.matching import Request
from pilot.protocol.calls import Packed


def call(*parents, identity=b""):
    return Packed(b"call", (), parents, identity).to_bytes()


def open_job(world, user, lease="a1", first=None, shares_limits=False, **options):
    world.server.call("take_leases", [lease])
    world.server.value_folders.add(lease)
    python = Interpreter("python", "3.11", (), lease, "e1", shares_limits=shares_limits)
    return user.submit(interpreter=python, entries=(first or call(),), **options)


def add(world, job, first, *calls):
    return list(world.server.call("add_calls", [(job, first, calls)]))


def view(world, job):
    (row,) = world.server.call("jobs", [str(job)], (), 0)["rows"]
    return row["state"], row["reason"]


def states(user, job):
    return [task["state"] for task in user.tasks(job)]


def restart(world, leases=()):
    world.server.crash(0.1)
    world.run_for(1)
    if leases:
        world.server.call("take_leases", leases)


def test_an_open_job_ends_once_and_only_then_releases_what_comes_after(site):
    world, user = site(nodes=1)
    job = open_job(world, user)
    after = user.submit(after=(job,))
    for number in 1, 2:
        world.run_for(500)
        assert (view(world, job), states(user, after)) == (("waiting", None), ["waiting"])
        assert "may add more" in world.server.call("why", str(job), None)["summary"]
        assert add(world, job, number, call()) == add(world, job, number, call()) == []
        restart(world, ["a1"])
    world.server.call("end_leases", ["a1"], True)
    world.run_for(10)
    assert (states(user, job), states(user, after)) == (["finished"] * 3, ["finished"])
    events = world.server.call("events", 0, False)["rows"]
    assert [each["job"] for each in events if each["event"] == "job_ended"] == [job, after]


@pytest.mark.parametrize("how", ["its connection breaks", "it never finds the next server"])
def test_the_job_of_a_program_that_is_gone_runs_its_calls_but_cannot_finish(site, how):
    world, user = site(nodes=1)
    job = open_job(world, user, seconds=200)
    after = user.submit(after=(job,))
    if "breaks" in how:
        world.server.machine.subscriptions.drop(b"client")
    else:
        restart(world)
    world.run_for(300)
    assert (view(world, job), states(user, job)) == (("canceled", "hangup"), ["finished"])
    assert states(user, after) == ["canceled"]
    assert "Calls may be missing" in world.server.call("why", str(job), None)["summary"]
    assert add(world, job, 1, call()) == [job] and add(world, job, 0, call()) == []


def test_calls_wait_for_their_parents_in_any_job_across_restarts(site):
    world, user = site(nodes=1)
    slow = open_job(world, user, seconds=lambda run: 50 if run.task == 7 else 1)
    add(world, slow, 1, *[call()] * 7)
    parents = [(slow, task) for task in range(8)]
    other = open_job(world, user, "b2", call(*parents, (slow, 0)))
    add(world, other, 1, call((other, 0)), call(), call((slow, 0)))
    world.run_for(10)
    restart(world, ["a1", "b2"])
    assert states(user, other) == ["waiting", "waiting", "finished", "finished"]
    assert f"task {slow}.7 (running)" in world.server.call("why", str(other), 0)["summary"]
    (shown,) = world.server.call("show", str(other), 1)["parents"]
    assert (shown["job"], shown["task"], shown["state"]) == (other, 0, "waiting")
    world.run_for(60)
    root, (first, second, *_) = user.tasks(slow)[7], user.tasks(other)
    assert root["ended"] <= first["started"] and first["ended"] <= second["started"]


@pytest.mark.parametrize("fate", ["failed", "was canceled"])
def test_a_failure_reaches_all_that_follows_and_names_its_root(site, fate):
    world, user = site(nodes=1)
    job = open_job(world, user, seconds=5, code=lambda run: int(run.task == 0))
    add(
        world, job, 1, call(), *(call((job, 1), (job, n - 1 if n > 2 else 0)) for n in range(2, 40))
    )
    if fate != "failed":
        world.server.call("cancel", [(str(job), 0)])
    world.run_for(20)
    add(world, job, 40, call((job, 39)), call((job, 1)))
    world.run_for(20)
    assert states(user, job)[1:] == ["finished", *["canceled"] * 39, "finished"]
    ((_, _, reason, _, value),) = world.server.call("call_results", [(job, 40)])
    assert (reason, Packed.read(value).parents) == ("dependency", ((job, 0),))
    assert f"call {job}.0, which {fate}" in world.server.call("why", str(job), 40)["summary"]


def test_a_call_may_take_only_the_results_of_earlier_calls(site):
    world, user = site(nodes=1)
    command, job = user.submit(), open_job(world, user)
    for parent in (job, 1), (job, 2), (job, -1), (command, 0), (99, 0):
        with pytest.raises(Refused, match="which is no call"):
            add(world, job, 1, call(parent), call())
    with pytest.raises(Refused, match="malformed"):
        add(world, job, 1, b"\xc1")
    assert len(user.tasks(job)) == 1


def test_a_cancel_closes_the_job_and_a_batch_is_then_taken_nowhere(site):
    world, user = site(nodes=1)
    idle, other = open_job(world, user), open_job(world, user, "b2")
    world.run_for(5)
    world.server.call("cancel", [(str(idle), None)])
    assert view(world, idle) == ("canceled", "user")
    assert world.server.call("add_calls", [(other, 1, [call()]), (idle, 1, [call()])]) == (idle,)
    assert len(user.tasks(other)) == 1


def test_a_batch_that_comes_again_stays_taken_though_one_of_its_jobs_is_forgotten(site):
    world, user = site(nodes=1)
    gone, other = open_job(world, user), open_job(world, user, "b2")
    batch = [(gone, 1, [call()]), (other, 1, [call()])]
    assert not world.server.call("add_calls", batch)
    world.run_for(10)
    world.server.call("forget", [str(gone)])
    assert not world.server.call("add_calls", batch) and len(user.tasks(other)) == 2


def test_the_server_keeps_no_reader_of_an_ended_job_s_results(site):
    world, user = site(nodes=1)
    job = open_job(world, user)
    world.server.call("watch_calls", job, [0])
    world.server.call("end_leases", ["a1"], True)
    world.run_for(10)
    assert len(world.server.call("watch_calls", job, [0])) == 1
    assert not world.server.machine.subscriptions._callers


def test_max_fails_cancels_what_waits_and_leaves_the_job_open(site):
    world, user = site(nodes=1, cpus=1)
    job = open_job(world, user, max_fails=1, code=lambda run: int(run.task == 0))
    add(world, job, 1, *[call(), call((job, 1))] * 10)
    world.run_for(5)
    assert add(world, job, 21, call()) == []
    world.run_for(5)
    assert states(user, job) == ["failed", *["canceled"] * 20, "finished"]


def test_values_go_once_neither_a_lease_nor_a_job_has_them(site):
    world, user = site(nodes=1)
    folders, first = world.server.value_folders, open_job(world, user)
    second = open_job(world, user, "b2")
    world.server.call("take_leases", ["c3"])
    folders |= {"c3", "dead"}
    world.run_for(5)
    world.server.call("end_leases", ["a1"], True)
    world.server.call("cancel", [(str(second), None)])
    restart(world, ["b2", "c3"])
    world.run_for(1000)
    assert folders == {"a1", "b2", "c3"}
    user.insist("forget", [str(first), str(second)])
    world.run_for(1)
    assert folders == {"b2", "c3"}
    world.server.machine.subscriptions.drop(b"client")
    world.run_for(10)
    assert not folders


def test_no_lease_names_a_folder_elsewhere(site):
    world, user = site()
    for name in "..", "/", "", "a/b", "a1\n":
        with pytest.raises(Refused, match="malformed"):
            world.server.call("end_leases", [name], True)
    user.submit(interpreter=Interpreter("python", "3.11", (), ".."), entries=(call(),))
    assert "malformed" in user.refusals[0]


def test_results_that_are_still_needed_are_not_forgotten(site):
    world, user = site("queues: {}\nserver: {keep: 1m}", nodes=1)
    parent, later = open_job(world, user), user.submit(seconds=5)
    child = open_job(world, user, "b2", call((parent, 0)), seconds=500)
    world.server.call("end_leases", ["a1"], True)
    world.run_for(200)
    with pytest.raises(Refused, match=f"calls of job {child} take results of job {parent}"):
        world.server.call("forget", [str(parent)])
    assert world.server.call("forget", ["all"]) == 0
    assert world.server.state.lookup.is_gone(str(later))
    world.server.call("end_leases", ["b2"], True)
    world.run_for(500)
    orphan = open_job(world, user, "c3", call((parent, 0)))
    world.run_for(1)
    assert f"Job {parent}, whose result" in world.server.call("why", str(orphan), 0)["summary"]


def test_only_calls_that_returned_or_may_yet_are_found_again(site):
    def found(request=Request()):  # noqa: B008
        return [*world.server.call("find_calls", [b"0", b"1", b"2", b"3", b"4"], [request])]

    world, user = site(nodes=1)
    options = {"seconds": lambda run: 999 if run.task > 1 else 1, "code": lambda run: run.task}
    job = open_job(world, user, first=call(identity=b"0"), **options)
    add(world, job, 1, call(identity=b"1"), call((job, 0), identity=b"2"), call(identity=b"3"))
    world.run_for(5)
    world.server.call("cancel", [(str(job), 3)])
    restart(world)
    assert found() == [(job, 0, (), False), None, (job, 2, ((job, 0),), False), None, None]
    assert [row and row[3] for row in found(Request(cpus=2))[:3]] == [False, None, True]
    world.server.call("cancel", [(str(job), None)])
    user.insist("forget", [str(job)])
    world.run_for(5)
    assert found() == [None] * 5
    assert not world.server.database.execute("SELECT * FROM call_identities").fetchall()


@pytest.mark.parametrize("limit", ["max_parallel", "max_per_node"])
def test_an_executor_s_limit_counts_over_all_of_its_jobs(site, limit):
    world, user = site(nodes=1, cpus=8)
    options = {limit: 2, "shares_limits": True, "seconds": 0.3}
    jobs = [open_job(world, user, f"a{n}", priority=n, **options) for n in range(6)]
    restart(world)
    world.run_for(5)
    spans = [(task["started"], task["ended"]) for job in jobs for task in user.tasks(job)]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 2


def test_a_shared_limit_buys_only_for_what_may_start(site):
    world, user = site("queues: {cpu: {backend: slurm, cpus: 1, walltime: 1h, max_pending: 9}}")
    for n in range(6):
        open_job(world, user, f"a{n}", priority=n, max_parallel=2, shares_limits=True, seconds=900)
    world.run_for(300)
    assert len(world.batch.live()) == 2
