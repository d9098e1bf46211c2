"""The report's hours, against what the simulated nodes really did."""

import pytest
from pytest import approx

from pilot.model.errors import Refused
from pilot.protocol import wire
from pilot.protocol.report import Question
from pilot.server.api.report import answers
from pilot.server.store.records import Outcome
from tests.server.helpers import queues, restart, retry, runs, states
from tests.server.reporting import measure, report, uses


@pytest.fixture
def use(monkeypatch):
    return measure(monkeypatch)


def seconds(row, key="used", unit="core_hours"):
    return row[unit][key] * 3600


def really(world, since=0):
    """Core-seconds."""
    return sum(
        each.run.cpus * max((each.ended or world.now) - max(each.started, since), 0)
        for each in world.referee.executions
    )


def assert_groupings_agree(world, **question):
    for by in ("queue", "campaign", "job"):
        found = report(world, by=by, **question)
        for unit in ("core_hours", "gpu_hours"):
            for key in ("used", "measured", "busy"):
                rows = [row[unit][key] or 0 for row in found["rows"] if row["kind"] != "part"]
                assert sum(rows) == approx(found["total"][unit][key] or 0, abs=1e-5)


def test_paid_used_and_busy(site, use):
    world, user = site(queues(q="gpus: 2"))
    use["a"] = uses(cpus=0.5, gpu=0.25, gpu_mem=1)
    user.submit(100, tasks=2, cpus=2, gpus=1, name="a", campaign="c")
    user.wait()
    found = report(world, with_allocations=True)
    (row,) = found["rows"]
    assert row["core_hours"]["paid"] == approx(4 * row["node_hours"]["paid"])
    assert [seconds(row, key) for key in ("used", "measured", "busy")] == approx([400, 400, 100])
    assert [seconds(row, key, "gpu_hours") for key in ("used", "busy")] == approx([200, 50])
    older = world.server.call("report")
    assert {key: found[key] for key in older} == older
    assert_groupings_agree(world)


def test_every_attempt_costs_once(site):
    world, user = site(nodes=2)
    retried = user.submit(20, code=lambda run: int(run.attempt < 3), tasks=3, retries=2)
    failed = user.submit(10, code=1, tasks=4, cpus=2)
    canceled = user.submit(1000, tasks=2)
    world.run_for(200)
    world.server.call("cancel", [(str(canceled), None)])
    world.server.call("hold", [str(failed)], True)
    retry(world, failed)
    world.run_for(10)
    assert seconds(report(world)["total"]) == approx(really(world), abs=7)
    world.server.call("hold", [str(failed)], False)
    retry(world, canceled)
    world.run_for(15)
    found = report(world, by="job", with_page=True)
    assert seconds(found["total"]) == approx(really(world), abs=7)
    assert found["tasks"] == world.server.call("status")["tasks"]
    assert seconds(report(world, retried)["total"]) == approx(180)
    reruns = {each["reason"]: each["attempts"] for each in found["page"]["reruns"]}
    assert reruns["canceled"] == 2
    assert_groupings_agree(world)


def test_pages_of_a_large_job_miss_no_attempt(site, monkeypatch):
    monkeypatch.setattr("pilot.server.jobs.attempts._PAGE", 3)
    world, user = site(nodes=2)
    user.submit(10, code=lambda run: int(run.attempt <= run.task % 4), tasks=30, retries=2)
    for _ in range(6):
        world.run_for(17)
        assert seconds(report(world)["total"]) == approx(really(world), abs=2)


def test_failures_in_doubt_cost_also_when_they_are_canceled(site):
    world, user = site(nodes=2, cpus=1)
    job = user.submit(2, code=lambda run: int(run.task == 5), tasks=400)
    tasks = world.server.state.lookup.unended[job].tasks
    world.run_until(lambda: any(task.doubt for task in tasks.values()))
    before = seconds(report(world)["total"])
    assert before == approx(really(world), abs=0.5)
    world.server.call("cancel", [(str(job), None)])
    assert seconds(report(world)["total"]) == approx(before)


def test_a_run_that_comes_back_with_its_lost_worker_costs_once(site):
    world, user = site(queues("worker_timeout: 20s", q="nodes: 2, max_allocations: 1, cpus: 1"))
    user.submit(300, tasks=2)
    world.run_until(lambda: states(user, 1) == "rr")
    world.run_for(100)
    world.nodes[0].cut_until = world.now + 60
    world.run_until(lambda: "w" in states(user, 1))
    user.wait()
    assert len(runs(world, 1)) == 2
    (row,) = report(world)["rows"]
    assert seconds(row) == approx(600, abs=1)
    assert seconds(row, unit="node_hours") == approx(600, abs=1)


def test_a_lost_attempt_stays_at_its_time(site):
    world, user = site(queues("worker_timeout: 100s", q="pinned_only: true"), nodes=1)
    user.submit(1000)
    world.run_for(300)
    world.nodes[0].die()
    since = world.now
    world.run_for(200)
    assert seconds(report(world)["total"]) == approx(300, abs=30)
    assert seconds(report(world, since=since)["total"]) == 0


def test_a_worker_that_died_while_no_server_ran_costs_only_until_its_end(site):
    world, user = site(queues(q="pinned_only: true"))
    node = world.add_node(cpus=1, walltime=400)
    world.run_for(1)
    user.submit(1000, max_restarts=0)
    world.run_for(300)
    world.server.crash(downtime=2000)
    node.die()
    world.run_for(2500)
    total = report(world)["total"]
    assert [seconds(total, "paid"), seconds(total)] == approx([400, 400], abs=2)


def test_since_clips_what_straddles_it(site, use):
    world, user = site(queues(q="gpus: 1, max_allocations: 1"))
    use["long"] = uses(cpus=1)
    user.submit(10, tasks=2)
    user.submit(lambda run: (10, 400)[run.task], tasks=2, cpus=2, gpus=0.5, name="long")
    world.run_until(lambda: states(user, 2) == "fr")
    world.run_for(100)
    since = world.now
    user.wait()
    left = runs(world, 2)[-1].ended - since
    found = report(world, since=since, with_allocations=True)
    (row,), (queue,) = found["rows"], found["queues"]
    assert (found["jobs"]["finished"], found["tasks"]["finished"]) == (1, 1)
    assert [seconds(row), seconds(row, "busy")] == approx([2 * left, left], abs=0.1)
    assert seconds(queue, unit="gpu_hours") == approx(left / 2, abs=0.1)
    assert seconds(queue, unit="node_hours") == approx(left / 2, abs=0.5)
    (allocation,) = queue["allocations"]
    assert seconds(queue, "paid", "node_hours") == approx(allocation["ended"] - since)
    assert allocation["timeline"][0][0] == since
    assert report(world, ago=world.now - since)["rows"] == found["rows"]
    assert_groupings_agree(world, since=since)
    world.run_for(10)
    assert report(world, ago=1)["total"]["core_hours"]["paid"] == 0


def test_unknown_is_not_zero(site, use):
    world, user = site(nodes=1)
    use["known"], use["no driver"] = uses(cpus=0.5), uses(cpus=0.5)
    world.add_node(cpus=1, gpus=("0",))
    for name, gpus in (("known", 0), ("silent", 0), ("no driver", 1)):
        user.submit(100, name=name, gpus=gpus)
    user.wait()
    found = report(world, by="job")
    rows = {row["name"]: row for row in found["rows"]}
    assert rows["silent"]["core_hours"]["busy"] is None
    assert rows["no driver"]["gpu_hours"]["busy"] is None
    total = [seconds(found["total"], key) for key in ("used", "measured", "busy")]
    assert total == approx([300, 200, 100])


def test_hand_started_workers_live_and_gone(site):
    world, user = site(queues(gpu="max_allocations: 1"))
    user.submit(50, allocs=("gpu",))
    user.wait()
    gone = world.add_node(cpus=2, allocs=("gpu",))
    world.add_node(cpus=4, allocs=("a", "b"))
    world.add_node(cpus=1)
    world.run_for(1)
    for name in ("gpu", "a", "b"):
        user.submit(30, allocs=(name,))
    world.run_for(99)
    gone.terminate()
    world.run_for(50)
    restart(world)
    world.run_for(45)
    found = report(world)
    rows = {(row["kind"], row["name"]): row for row in found["rows"]}
    assert {key: round(seconds(row)) for key, row in rows.items()} == {
        ("queue", "gpu"): 50,
        ("workers", None): 0,
        ("workers", "a,b"): 60,
        ("part", "a"): 30,
        ("part", "b"): 30,
        ("workers", "gpu"): 30,
    }
    paid = [seconds(rows["workers", name], "paid") for name in (None, "a,b", "gpu")]
    assert paid == approx([200, 800, 200], abs=3)
    assert [queue["name"] for queue in found["queues"]] == ["gpu"]
    assert [row["name"] for row in report(world, ago=20)["rows"]] == ["gpu", None, "a,b"]


def test_a_queues_hours_survive_forgetting(site, use):
    world, user = site(queues("keep: 15m", q="gpus: 1"))
    use["a"] = uses(cpus=0.5, gpu=0.5, gpu_mem=1)
    user.submit(100, tasks=5, gpus=0.5, name="a", code=lambda run: int(run.attempt == 1), retries=1)
    user.submit(70, name="a2")
    user.wait()
    before = report(world)["rows"][0]
    world.server.call("forget", ["1"])
    restart(world)
    assert [row["kind"] for row in report(world, by="job")["rows"]] == ["job", "forgotten"]
    assert_groupings_agree(world)
    world.run_for(1000)
    found = report(world)
    assert not any(found["jobs"].values())
    for unit in ("node_hours", "core_hours", "gpu_hours"):
        assert found["rows"][0][unit] == approx(before[unit])
    assert ["Forgotten" in note for note in found["notes"]] == [True]
    assert seconds(report(world, ago=100)["total"]) == 0


def test_a_job_that_is_forgotten_during_a_report_counts_once(site):
    world, user = site(nodes=1)
    for _ in range(8):
        user.submit(10, tasks=2)
    user.wait()
    for delay in range(1, 9):
        found = []
        world.server.send_call("full_report", (Question(),), found.append)
        world.run_for(0.008 * delay)
        world.server.call("forget", [str(delay)])
        world.run_until(lambda found=found: found)
        assert seconds(found[0]["total"]) == approx(160)


def test_a_canceled_tasks_last_seconds_are_named(site):
    world, user = site(queues(q="gpus: 1"))
    user.submit(1000, gpus=1)
    world.run_until(lambda: states(user, 1) == "r")
    world.nodes[0].cut_until = world.now + 5
    world.server.call("cancel", [("1", None)])
    user.wait()
    assert [row["kind"] for row in report(world, by="job")["rows"]] == ["job", "no_job"]
    assert_groupings_agree(world)


def test_what_an_older_release_stored(site):
    world, user = site(nodes=1)
    user.submit(100, all_cpus=True)
    user.wait()
    world.nodes[0].terminate()
    world.run_for(5)
    for table, fields in (("outcomes", Outcome._fields.index("request")), ("workers", 10)):
        cut = lambda body, fields=fields: wire.pack(wire.unpack(body)[:fields])  # noqa: E731
        world.server.database.create_function("cut", 1, cut)
        world.server.database.execute(f"UPDATE {table} SET body = cut(body)")
    found = report(world, with_page=True)
    assert seconds(found["total"]) == approx(400)
    assert found["total"]["core_hours"]["paid"] is None
    assert "1 worker left" in found["notes"][0]
    assert report(world, ago=2)["notes"] == ()


def test_the_cheapest_of_many_jobs_are_summed(site, monkeypatch):
    monkeypatch.setattr(answers, "_MOST_ROWS", 2)
    world, user = site(nodes=1)
    for length in (10, 40, 20, 30):
        user.submit(length, campaign=f"c{length}")
    user.wait()
    rows = report(world, by="job")["rows"]
    assert [row["job"] and row["job"]["id"] for row in rows] == [2, 4, None]
    assert (rows[2]["name"], seconds(rows[2])) == ("2 more jobs", approx(30))
    assert_groupings_agree(world)
    assert report(world, 1)["total"]["core_hours"]["paid"] is None
    with pytest.raises(Refused, match="does not exist"):
        report(world, 9)


def test_failures_are_grouped_over_jobs_and_sampled(site, use, monkeypatch):
    monkeypatch.setattr("pilot.server.api.report.failures._MOST_EXAMINED", 10)
    world, user = site(nodes=1)
    use["a"] = use["a2"] = uses(says=lambda run: f"ValueError: no file in/{run.task}.dat\n")
    use["b"] = uses(says="KeyError: x\n")
    user.submit(5, code=lambda run: 2 if run.task == 7 else 1, tasks=30, name="a")
    user.submit(5, code=1, name="a2")
    user.submit(5, code=1, tasks=2, name="b")
    user.wait()
    groups = report(world, with_page=True)["page"]["failures"]
    assert [(each["tasks"], each["is_estimate"], each["jobs"]) for each in groups] == [
        (30, True, "jobs 1-2"),
        (2, False, "job 3"),
        (1, False, "job 1"),
    ]
    assert groups[0]["core_hours"] * 3600 == approx(150)
    assert (groups[1]["words"], groups[2]["example"]) == ("KeyError: x", "1.7")


def test_canceled_tasks_are_counted_by_reason(site):
    world, user = site(nodes=1)
    failed, stopped = user.submit(5, code=1), user.submit(100, tasks=9)
    user.submit(tasks=5, after=(failed,))
    world.run_for(10)
    world.server.call("cancel", [(str(stopped), None)])
    user.wait()
    assert report(world, with_page=True)["page"]["canceled"] == {"user": 9, "dependency": 5}
    world.run_for(5)
    assert report(world, with_page=True, ago=1)["page"]["canceled"] == {}


def test_where_time_went_and_the_timeline(site):
    world, user = site(queues(q="nodes: 2, max_allocations: 1"))
    user.submit(200, nodes=2, cpus=4, name="wide")
    user.submit(50, cpus=2, code=1, name="small")
    user.wait()
    found = report(world, with_page=True, with_allocations=True)
    (phases,), (allocation,) = found["page"]["phases"], found["queues"][0]["allocations"]
    waited = allocation["started"] - allocation["submitted"]
    assert (phases["queued"] * 3600, phases["usual_wait"]) == approx((2 * waited, waited))
    paid = phases["starting"] + phases["running"] + phases["idle"]
    assert paid == approx(allocation["node_hours"]["paid"])

    timeline = found["page"]["timeline"]
    assert timeline["series"] == ("wide (job 1)", "small (job 2)")
    step = (timeline["end"] - timeline["start"]) / timeline["steps"]
    lanes = timeline["charts"][0]["lanes"]
    areas = sorted(sum(values) * step for lane in lanes for _, values in lane["layers"])
    assert areas == approx([25, 200, 200], abs=1)
    assert sorted(len(lane["failures"]) for lane in lanes) == [0, 1]


def test_the_timeline_merges_many_nodes_and_jobs(site):
    world, user = site(nodes=40, cpus=1)
    for number in range(40):
        user.submit(1 + number / 10, name=f"n{number % 20}")
    user.wait()
    timeline = report(world, with_page=True)["page"]["timeline"]
    (chart,) = timeline["charts"]
    assert (len(chart["lanes"]), sum(lane["hosts"] for lane in chart["lanes"])) == (32, 40)
    assert (chart["lanes"][0]["first"], chart["lanes"][-1]["last"]) == ("n1", "n40")
    assert timeline["series"] == (*(f"n{n}" for n in range(12, 20)), None)


def test_a_lane_is_never_fuller_than_its_node(site):
    world, user = site(nodes=1, gpus=("0",))
    user.submit(20, gpus=1)
    user.submit(20, cpus=3)
    user.wait()
    ((lane,),) = (
        each["lanes"] for each in report(world, with_page=True)["page"]["timeline"]["charts"]
    )
    assert lane["held"][90] == 1
    assert sum(values[90] for _, values in lane["layers"]) == approx(1, abs=0.001)
