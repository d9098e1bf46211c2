"""Bulk work goes in slices. Here those are tiny, so that all else can fall between them."""

from collections import Counter
from types import SimpleNamespace

import pytest

from pilot.client.submission import Submission
from pilot.model.errors import Refused, ServerUnavailable
from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.model.script import Script
from pilot.protocol import rpc, wire
from pilot.protocol.folder import Folder
from pilot.server.api import handlers

PLAIN = Template(Request(), "/", b"HOME=/")


def specs(count, chained=False, template=lambda n: 0):
    return [
        JobSpec(template(n), ("true",), "bulk", after=(-n,) if chained and n else ())
        for n in range(count)
    ]


def submit(world, count, chained=False, template=PLAIN):
    world.scripts["bulk"] = lambda _: (1, 0)
    return world.server.call("submit", str(world.server.writes), [template], specs(count, chained))


def begin(world, method, *arguments):
    """Returns the list that will get the answer."""
    answers = []
    world.server.send_call(method, arguments, lambda answer: answers.append(answer))
    return answers


def step_until(world, condition):
    for _ in range(5000):
        if condition():
            return
        world.run_for(0.004)
    pytest.fail("never happened")


def states(world):
    return +Counter(world.server.call("status")["jobs"])


def rows(world, *tables):
    query = world.server.database.execute
    return [query(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]


@pytest.mark.parametrize(
    "call", [("retry", "all"), ("forget", ["all"]), ("cancel", [("all", None)])], ids=lambda c: c[0]
)
def test_others_are_answered_between_its_slices(site, call):
    world, user = site()
    submit(world, 60)
    if call[0] != "cancel":
        world.server.call("cancel", [("all", None)])
    answers = begin(world, *call)
    assert user.submit() == 61 and not answers
    world.run_for(5)
    assert answers == [60]


def test_a_refusal_at_the_last_job_changes_none(site):
    world, user = site("queues: {cpu: {backend: slurm, cpus: 4, walltime: 1h}}")
    world.server.call("pause_queue", "cpu")
    submit(world, 30)
    user.submit(cpus=99, check=False)
    with pytest.raises(Refused, match="Job 31 was not changed"):
        world.server.call("modify", "all", None, 5, 60.0)
    assert {job["priority"] for job in world.server.call("jobs", ["all"], (), 0)["rows"]} == {0}


def test_no_job_starts_in_the_room_that_its_own_cancel_frees(site):
    world, user = site(nodes=1, cpus=1)
    user.submit(seconds=999)
    submit(world, 200)
    user.submit(seconds=999, priority=1)
    world.server.call("cancel", [("1", None)])
    world.run_for(20)
    begin(world, "cancel", [("all", None)])
    world.run_for(20)
    assert {each.run.job for each in world.referee.executions} == {1, 202}


def test_a_failure_reaches_the_end_of_a_chain_through_a_crash_and_a_forget(site):
    world, _ = site()
    submit(world, 60, chained=True)
    begin(world, "cancel", [("1", None)])
    forgotten = begin(world, "forget", ["all"])
    step_until(world, lambda: len(world.server.state.lookup.unended) < 40)
    assert not forgotten
    world.server.crash(downtime=0.1)
    world.add_node(cpus=4)
    world.run_for(10)
    assert set(states(world)) == {"canceled"} and not world.referee.executions


def test_the_cancel_of_function_calls_goes_on_after_a_crash(site):
    world, user = site()
    job = user.submit_calls(50)
    assert not begin(world, "cancel", [(str(job), None)])
    assert "being canceled" in world.server.call("why", str(job), None)["summary"]
    world.server.crash(downtime=0.1)
    world.add_node(cpus=4)
    user.wait()
    assert states(world) == {"canceled": 1} and not world.referee.executions


def test_a_retry_that_a_full_disk_cuts_short_says_so_and_is_not_repeated(site):
    world, _ = site()
    submit(world, 30)
    world.server.call("cancel", [("all", None)])
    answers = begin(world, "retry", "all")
    step_until(world, lambda: world.server.state.lookup.unended)
    world.server.planned_mishaps[world.server.writes + 1] = "full"
    world.run_for(10)
    assert isinstance(answers[0], ServerUnavailable) and "cut short" in str(answers[0])
    assert set(states(world)) == {"waiting", "canceled"}


def ids(world, *states):
    return [job["id"] for job in world.server.call("jobs", ["all"], states, 0)["rows"]]


def fill_disk(world):
    world.server.planned_mishaps[world.server.writes + 1] = "full"
    world.run_for(10)


@pytest.mark.parametrize("selector", ["last", "2"])
def test_a_forget_that_begins_again_takes_no_other_job_and_misses_none(site, selector):
    world, user = site()
    user.submit(), user.submit(entries=("line",) * 5000)
    world.run_for(1)
    world.server.call("cancel", [("all", None)])
    answers = begin(world, "forget", [selector])
    step_until(world, lambda: rows(world, "jobs") == [1])
    assert not answers
    fill_disk(world)
    assert answers == [1] and ids(world) == [1]


@pytest.mark.parametrize("selectors", [["all"], ["1-99"], ["1-29", "last"], ["1-30", "31-40"]])
def test_a_cancel_that_begins_again_spares_later_jobs(site, selectors):
    world, user = site()
    submit(world, 30)
    begin(world, "cancel", [(each, None) for each in selectors])
    step_until(world, lambda: len(world.server.state.lookup.unended) < 30)
    later = user.submit()
    fill_disk(world)
    assert ids(world, "waiting") == [later]


def test_a_modify_that_a_full_disk_cuts_short_says_so(site):
    world, _ = site()
    submit(world, 30)
    answers = begin(world, "modify", "all", None, 5, None)
    step_until(world, lambda: world.server.state.lookup.unended[1].template.value.priority)
    fill_disk(world)
    assert isinstance(answers[0], ServerUnavailable) and "partly done" in str(answers[0])


def test_only_a_repeated_forget_passes_over_an_id_that_is_gone(site):
    world, _ = site()
    submit(world, 30)
    world.server.call("cancel", [("all", None)])
    begin(world, "forget", ["1", "2-30"])
    step_until(world, lambda: rows(world, "jobs") < [30])
    world.server.crash(downtime=0.1)
    world.run_for(1)
    with pytest.raises(Refused, match="forgotten"):
        world.server.call("forget", ["1", "2-30"])
    with pytest.raises(Refused, match="does not exist"):
        world.server.call("forget", ["1", "31"], True)
    world.server.call("forget", ["1", "2-30"], True)
    assert not ids(world)


def test_a_client_of_the_first_release_is_answered_as_its_job_is_forgotten(site):
    world, user = site()
    user.submit(), user.submit(entries=("line",) * 5000)
    world.run_for(1)
    world.server.call("cancel", [("all", None)])
    machine = world.server.machine
    machine.received(b"old", wire.encode(wire.RPC, 1, "forget", [["last"]]), world.now)
    assert (b"old", wire.encode(wire.REPLY, 1, 1)) in machine.end_turn(world.now).frames
    world.run_for(5)
    assert ids(world) == [1] and rows(world, "entries") == [0]


def test_retried_tasks_wait_without_objects_and_keep_their_attempts(site):
    world, user = site(nodes=1)
    job = user.submit(tasks=600, seconds=0.01, code=lambda run: run.task % 2 * (run.attempt == 1))
    user.wait()
    world.server.call("stop_workers", None)
    world.run_for(5)

    def shown():
        return Counter((task["state"], task["attempt"]) for task in user.tasks(job))

    assert world.server.call("retry", str(job)) == 300
    assert shown() == {("finished", 1): 300, ("waiting", 1): 300}
    assert not world.server.state.lookup.unended[job].tasks
    assert "failed" not in world.server.call("why", str(job), None)["summary"]
    assert world.server.call("cancel", [(str(job), 7), (str(job), 8)]) == 1
    assert world.server.call("cancel", [(str(job), None)]) == 299
    assert shown() == {("finished", 1): 300, ("canceled", 1): 300}
    assert world.server.call("retry", str(job)) == 300
    world.server.crash(downtime=0.1)
    world.add_node(cpus=4)
    user.wait()
    assert shown() == {("finished", 1): 300, ("finished", 2): 300}


def test_a_retry_takes_each_script_once(site):
    world, _ = site()
    submit(world, 3, template=PLAIN._replace(script=Script("job.sh", b"old", 1)))
    world.server.call("cancel", [("all", None)])
    assert [row[2] for row in world.server.call("stored_scripts", "all", True)] == [
        b"old",
        None,
        None,
    ]
    world.server.call("retry", "all", [(1, b"new"), (3, None)])
    world.server.call("cancel", [("all", None)])
    assert [row[2] for row in world.server.call("stored_scripts", "all")] == [
        b"new",
        b"old",
        b"new",
    ]


def test_a_watch_tells_of_a_job_that_ends_between_its_slices(site):
    world, _ = site()
    submit(world, 60)
    answers = begin(world, "watch", ["all"])
    world.server.call("cancel", [("1", None)])
    world.run_for(1)
    assert [row[1] for row in answers[0][:2]] == ["canceled", "waiting"]


@pytest.mark.parametrize("turns", range(0, 140, 10))
def test_a_large_submission_is_taken_whole_or_not_at_all(site, turns):
    world, _ = site()
    templates = [PLAIN._replace(cwd=f"/{n}") for n in range(60)]
    arguments = ("nonce", templates, specs(60, chained=True, template=lambda n: n))
    begin(world, "submit", *arguments)
    world.run_for(turns * 0.004)
    world.server.crash(downtime=0.1)
    world.run_for(1)
    assert states(world) in ({}, {"waiting": 60})
    assert world.server.call("submit", *arguments)["jobs"] == tuple(range(1, 61))
    assert rows(world, "jobs", "templates", "environments") == [60, 60, 1]


def test_submissions_and_a_forget_at_once_keep_their_ids_and_templates(site):
    world, _ = site()
    submit(world, 10)
    world.server.call("cancel", [("all", None)])
    templates = [PLAIN._replace(cwd=f"/{n}") for n in range(40)]
    begin(world, "forget", ["all"])
    both = [begin(world, "submit", nonce, templates, specs(40, template=int)) for nonce in "ab"]
    world.run_for(5)
    assert sorted(job for (answer,) in both for job in answer["jobs"]) == list(range(11, 91))
    assert rows(world, "jobs", "templates", "environments") == [80, 40, 1]


def test_a_template_must_name_an_environment_that_was_sent(site):
    world, _ = site()
    for chosen in ([1], [-1], []):
        with pytest.raises(Refused, match="names an environment"):
            world.server.call("submit_sharing", "nonce", [PLAIN], specs(1), [b"A=1"], chosen)


def test_the_rows_of_a_forgotten_job_go_even_if_the_server_crashes(site):
    world, user = site(nodes=1)
    job = user.submit(entries=("line",) * 50, seconds=0.01)
    user.wait()
    begin(world, "forget", [str(job)])
    step_until(world, lambda: rows(world, "outcomes") < [40])
    world.server.crash(downtime=0.1)
    world.run_for(5)
    assert not any(rows(world, "outcomes", "entries", "templates", "environments", "forgotten"))


def test_old_jobs_are_forgotten_by_their_end(site):
    world, user = site("server: {keep: 100s}", nodes=1)
    user.submit(), user.submit(seconds=80), user.submit(seconds=999)
    world.run_for(95)
    assert states(world) == {"finished": 2, "running": 1}
    world.run_for(25)
    assert [job["id"] for job in world.server.call("jobs", ["all"], (), 0)["rows"]] == [2, 3]
    world.run_for(80)
    assert states(world) == {"running": 1} and rows(world, "outcomes") == [0]


def test_an_older_server_gets_each_template_with_its_environment(site, tmp_path, monkeypatch):
    world, _ = site()
    monkeypatch.delitem(handlers.METHODS, "submit_sharing")
    monkeypatch.setenv("LARGE", "x" * 100_000)
    caller = SimpleNamespace(folder=Folder(tmp_path), starting_api=rpc.api(world.server.call))
    submission = Submission(caller)
    for priority in range(5):
        submission.add(["true"], {"priority": priority})
    assert submission.send()["jobs"] == (1, 2, 3, 4, 5)
    assert b"LARGE=x" in world.server.state.lookup.find(5).template.value.environment
