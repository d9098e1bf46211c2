"""A bug in the server costs only the job that triggers it. Each test plants one."""

import pytest

from pilot.model.errors import ServerUnavailable
from pilot.protocol import messages as m
from pilot.server.api import subscriptions
from pilot.server.entities.job import Job
from pilot.server.execution import frames, sessions
from pilot.server.execution.dispatch import RunDispatcher
from pilot.server.execution.outcomes import Outcomes
from pilot.server.execution.sessions import Sessions
from pilot.server.jobs.lifecycle import Lifecycle
from pilot.server.jobs.reviving import Reviver
from pilot.server.placement import placer
from pilot.server.queueing.routing import Router
from pilot.server.supply import demand
from tests.server.test_buying import queues

POISON = 3  # the CPUs of the job that triggers the bug


@pytest.fixture
def plant(monkeypatch):
    """Makes a function raise when `trigger` holds for its arguments. Returns the errors seen."""

    def plant(world, owner, name, trigger):
        real, errors = getattr(owner, name), []

        def faulty(*arguments, **keywords):
            if trigger(*arguments, *keywords.values()):
                raise KeyError("planted")
            return real(*arguments, **keywords)

        def describe(error):
            if error.args != ("planted",):
                raise error
            errors.append(error)
            return "a fault"

        monkeypatch.setattr(owner, name, faulty)
        world.server.describe_failure = describe
        world.referee.has_lost_workers = True
        return errors

    return plant


def state_of(world, job):
    return world.server.call("jobs", [str(job)], (), 0)["rows"][0]["state"]


PLACES = {
    "placing": (placer, "may_start", lambda each, *_: each.request.cpus == POISON),
    "sending": (RunDispatcher, "send", lambda _, run, __: run.request.cpus == POISON),
    "queueing": (Lifecycle, "start", lambda _, run, __: run.request.cpus == POISON),
    "settling": (Outcomes, "settle", lambda _, run, *__: run.request.cpus == POISON),
    "planning": (demand, "mismatches", lambda request, _: request.cpus == POISON),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_job_is_set_aside_and_all_else_goes_on(site, plant, place):
    world, user = site(queues(cpu="cpus: 8"))
    errors = plant(world, *PLACES[place])
    running = user.submit(seconds=100)
    bad, good = user.submit(cpus=POISON, tasks=5), user.submit(tasks=20)
    world.server.call("watch", [str(bad)])
    world.run_until(lambda: state_of(world, good) == "finished", limit=90)

    assert "KeyError: 'planted'" in world.server.call("why", str(bad), None)["summary"]
    assert f"Job {bad} is set aside" in world.server.call("status")["warnings"][0]
    assert "pq server restart" in world.server.pushes[-1][1][0][7]
    world.server.call("cancel", [(str(bad), None)])
    user.wait()
    assert {task["state"] for task in user.tasks(bad)} == {"canceled"}
    assert user.task(running)["attempt"] == 1 and 1 <= len(errors) <= 4


def test_a_job_that_triggers_it_in_the_turn_of_its_submission_is_accepted(site, plant, monkeypatch):
    world, user = site(nodes=1)
    plant(world, *PLACES["placing"])
    bad = user.submit(cpus=POISON)
    world.run_for(5)
    assert state_of(world, bad) == "waiting"
    monkeypatch.undo()
    world.server.crash()  # the next server has the fix
    user.wait()
    assert state_of(world, bad) == "finished"


def test_a_server_starts_although_a_stored_job_triggers_it(site, plant):
    world, user = site(nodes=1)
    bad, good = user.submit(cpus=POISON, tasks=2, seconds=50), user.submit(seconds=50)
    world.run_for(1)
    plant(world, Router, "routes", lambda _, request: request.cpus == POISON)
    world.server.crash(downtime=1)
    world.run_for(60)
    assert (state_of(world, bad), user.task(good)["attempt"]) == ("waiting", 1)
    assert state_of(world, good) == "finished"
    assert world.server.call("cancel", [(str(bad), None)]) == 2
    user.wait()


def test_many_jobs_that_trigger_it_alike_are_set_aside_together(site, plant):
    world, user = site()
    errors = plant(world, *PLACES["placing"])
    for _ in range(100):
        user.submit(cpus=POISON)
    good = user.submit()
    world.add_node(cpus=4)
    world.run_for(5)
    assert state_of(world, good) == "finished" and len(errors) < 10


def test_cancel_gets_through_when_it_wakes_a_job_that_triggers_it(site, plant):
    world, user = site()
    parent = user.submit()
    child = user.submit(cpus=POISON, after_any=(parent,))
    plant(world, Router, "routes", lambda _, request: request.cpus == POISON)
    assert world.server.call("cancel", [(str(parent), None)]) == 1
    assert "set aside" in world.server.call("why", str(child), None)["summary"]


def test_a_request_that_fails_anyway_leaves_its_job_alone(site, plant):
    world, user = site(nodes=1)
    job = user.submit(tasks=8, seconds=10, code=lambda run: int(run.task == 0))
    world.run_for(15)
    plant(world, Reviver, "all_at_once", lambda *_: True)
    with pytest.raises(ServerUnavailable, match="a fault"):
        world.server.call("retry", str(job))
    assert not world.server.call("status")["warnings"]
    user.wait()
    assert {task["attempt"] for task in user.tasks(job)} == {1}


def test_a_bug_in_buying_that_no_job_explains_holds_up_nothing_else(site, plant):
    world, user = site(queues(cpu=""), nodes=1)
    errors = plant(world, world.server.state.allocator.__class__, "tick", lambda *_: True)
    job, other = user.submit(tasks=40), user.submit(seconds=999, after=(1,))
    world.run_for(200)
    assert state_of(world, job) == "finished" and len(errors) < 12
    assert "the buying of allocations" in world.server.call("status")["warnings"][0]
    assert world.server.call("cancel", [(str(other), None)]) == 1


def test_a_worker_that_triggers_it_holds_up_no_other(site, plant):
    world, user = site(nodes=1)
    errors = plant(world, Sessions, "_admit", lambda *_: True)
    world.add_node(cpus=4)
    job = user.submit(tasks=40)
    world.run_for(30)
    assert state_of(world, job) == "finished" and len(errors) < 10


def test_a_bug_in_one_task_s_end_spares_the_job_s_other_running_tasks(site, plant):
    world, user = site(nodes=1)
    plant(world, Outcomes, "settle", lambda _, run, *__: run.task.id == 0)
    job = user.submit(tasks=4, seconds=lambda run: 50 if run.task else 1, max_restarts=0)
    user.wait()
    ends = [(task["state"], task["reason"]) for task in user.tasks(job)]
    assert ends == [("canceled", "bug"), *[("finished", None)] * 3]
    assert "a bug in pq" in world.server.call("why", str(job), 0)["summary"]


def test_a_bug_in_storing_one_job_stops_no_other(site, plant, monkeypatch):
    world, user = site(nodes=1)
    bad = user.submit(tasks=9, seconds=5, max_parallel=2)
    world.run_for(1)
    plant(world, Job, "progress", lambda job: job.id == bad)
    good, other = user.submit(tasks=50), user.submit(seconds=999, after=(2,))
    world.run_for(60)
    assert state_of(world, good) == "finished"
    assert "running tasks were killed" in world.server.call("why", str(bad), None)["summary"]
    with pytest.raises(ServerUnavailable, match=f"Canceling job {bad} triggers a bug"):
        world.server.call("cancel", [("all", None)])
    assert state_of(world, other) == "canceled"

    world.nodes[0].die()
    world.run_for(200)
    monkeypatch.undo()
    world.server.crash()
    world.add_node(cpus=4)
    world.run_until(lambda: world.server.answers and state_of(world, bad) == "finished", limit=200)


def test_a_bug_in_encoding_one_job_s_run_is_put_down_to_that_job(site, plant):
    world, user = site(nodes=1)

    def has_poison(frame, _):
        return any(type(each) is m.Run and each.job == 2 for each in frame.messages)

    for module in sessions, frames:
        plant(world, module, "encoded", has_poison)
    good, bad = user.submit(tasks=2, seconds=10), user.submit(tasks=9)
    later = user.submit(tasks=9)
    world.run_for(30)
    assert [state_of(world, job) for job in (good, bad, later)] == [
        "finished",
        "waiting",
        "finished",
    ]


def test_a_bug_in_a_push_harms_no_task(site, plant):
    world, user = site(nodes=1)
    errors = plant(world, subscriptions, "progress", lambda *_: True)
    job = user.submit(tasks=20)
    world.server.call("watch", [str(job)])
    world.run_for(3)
    assert world.server.call("ping")["dropped"]  # at which a client asks again
    user.wait()
    assert state_of(world, job) == "finished" and len(errors) == 1
