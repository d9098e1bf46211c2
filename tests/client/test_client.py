import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import pilot
from pilot import AsyncClient, Client, PilotError, Refused, TimedOut
from tests.support import REPOSITORY, until


def test_importing_pilot_loads_only_its_version():
    code = "import sys; old = set(sys.modules); import pilot; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(loaded) == ["pilot", "pilot.version"]
    assert all(getattr(pilot, name).__name__ == name for name in pilot.__all__)


def test_a_job_from_submit_to_its_record(client, shared, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    words = ["sh", "-c", 'echo "$WHO $N $0"; echo oops >&2', Path("/a path")]
    job = client.submit(words, env={"N": 1.5}, time=timedelta(minutes=1), name="greet")
    assert job.wait(timeout=float("inf")) == job.state == "finished"
    assert (job.logs(), job.logs(stderr=True)) == ("me 1.5 /a path\n", "oops\n")
    (task,) = job.tasks()
    (worker,) = client.workers()
    assert (task.job, task.exit_code, task.attempt, task.nodes) == (job.id, 0, 1, [worker.host])
    assert task.started <= task.ended <= datetime.now(timezone.utc) + timedelta(seconds=1)
    assert (worker.cpus, worker.gpus, worker.mem) == (4, 2, 4 << 30)
    with Client(shared.dir) as other:
        assert {other.job(job.id), other.job("last"), pickle.loads(pickle.dumps(job))} == {job}
        assert other.job(job.id).name == "greet"


def test_failure_why_and_retry(client, gate):
    job = client.submit(["test", "{task}", "=", 0, "-o", "-e", gate.path], array=range(3))
    assert job.wait() == "failed"
    assert [(task.task, task.reason) for task in job.tasks("failed")] == [(1, "exit"), (2, "exit")]
    assert "exit" in job.why(1)
    gate.open()
    assert job.retry() == 2
    assert job.wait() == "finished"


def test_a_timeout_leaves_the_job_and_still_sees_an_ended_one(client, gate):
    job = client.submit(gate.command)
    with pytest.raises(TimedOut, match=f"Job {job.id} has not ended") as error:
        job.wait(timeout=timedelta(milliseconds=10))
    assert isinstance(error.value, TimeoutError)
    until(lambda: job.state == "running")
    assert job.cancel() == 1
    assert job.wait() == "canceled"
    assert client.job(job.id).wait(timeout=0) == "canceled"


def test_entries_may_be_given_directly(client):
    job = client.submit(["echo", "{entry}"], from_json=[{"a": "é"}, 2])
    job.wait()
    assert [job.logs(task) for task in (0, 1)] == ['{"a": "é"}\n', "2\n"]


def test_a_huge_range_is_never_listed(client):
    job = client.submit(["true"], array=range(20_000_000), tags="absent", no_check=True)
    assert job.cancel(19_999_999) == 1
    assert job.cancel() == 19_999_999


def test_a_key_returns_the_first_job(client, tmp_path):
    job = client.submit(["true"], key=str(tmp_path))
    assert client.submit(["true"], key=str(tmp_path)) == job
    assert client.job(job.id).key == str(tmp_path)
    with pytest.raises(Refused, match="key"):
        client.submit(["false"], key=str(tmp_path))


def test_a_graph_runs_in_order(client):
    def step(word, **options):
        return {"command": ["sh", "-c", f"echo {word} >> order"], **options}

    first = step("first", after=client.submit(["true"]))
    broken = {"command": ["false"], "after": first}
    skipped = step("skipped", after=[first, broken])
    jobs = client.submit_many([first, broken, skipped, step("last", after_any=[broken, skipped])])
    assert set(client.as_completed([*jobs, jobs[0].id])) == set(jobs)
    assert [job.state for job in jobs] == ["finished", "failed", "canceled", "finished"]
    assert Path("order").read_text() == "first\nlast\n"
    assert client.jobs(jobs, state=["failed", "canceled"]) == jobs[1:3]
    assert client.jobs([]) == client.submit_many([]) == list(client.as_completed([])) == []


def test_a_refused_graph_leaves_nothing(client):
    before = client.jobs()
    with pytest.raises(Refused, match="999999"):
        client.submit_many([["true"], {"command": ["true"], "after": 999999}])
    assert client.jobs() == before


def test_as_completed_yields_what_ends_first(client, gate):
    slow, quick = client.submit_many([gate.command, ["true"]])
    ended = client.as_completed([slow, quick])
    assert next(ended) == quick
    gate.open()
    assert list(ended) == [slow]


def test_unknown_things_are_refused(client, shared):
    job = client.submit(["true"])
    job.wait()
    with pytest.raises(Refused, match="Did you mean 'failed'"):
        job.tasks("faild")
    shared("forget", job.id)
    for ask in (job.wait, job.tasks, lambda: client.job(job.id)):
        with pytest.raises(Refused, match=str(job.id)):
            ask()
    with pytest.raises(Refused, match=str(job.id)):
        client.as_completed([job.id])


def test_events_are_listed_and_followed(client):
    old = client.submit(["true"])
    assert old.id in {event.get("job") for event in client.events()}
    events = client.events(follow=True)
    assert isinstance(next(events)["time"], datetime)
    new = client.submit(["true"])
    assert next(event for event in events if event.get("job") == new.id)["time"].tzinfo


def test_threads_share_a_client(client):
    def run(number):
        job = client.submit(["echo", number])
        return job.wait(), job.logs()

    with ThreadPoolExecutor(24) as threads:
        assert list(threads.map(run, range(48))) == [("finished", f"{n}\n") for n in range(48)]


def test_closing_ends_the_waits_of_other_threads(client, gate):
    quick, slow = client.submit_many([["true"], gate.command])
    ended = client.as_completed([quick, slow])
    assert next(ended) == quick
    client.close()
    with pytest.raises(PilotError, match="closed"):
        next(ended)


def test_both_sides_of_a_fork_go_on(shared):
    code = """if True:
        import os, pilot, sys
        pq = pilot.Client()
        pool = pq.executor()
        def work():
            return pq.submit(["true"]).wait(), pool.submit(abs, -1).result()
        work()
        if child := os.fork():
            os.waitpid(child, 0)
        print(*work())
    """
    found = subprocess.check_output([sys.executable, "-c", code], env=shared.env, text=True)
    assert found == "finished 1\n" * 2


def test_a_task_reaches_the_server_that_runs_it(client):
    code = "import pilot; j = pilot.Client().submit(['echo', 'inner']); j.wait(); print(j.logs())"
    job = client.submit([sys.executable, "-c", code])
    assert job.wait() == "finished"
    assert job.logs() == "inner\n\n"
    assert client.job("last").id == job.id + 1


def test_the_async_client_has_the_same_members():
    for blocking, awaited in ((Client, AsyncClient), (pilot.Job, pilot.AsyncJob)):
        public = [{name for name in dir(kind) if name[0] != "_"} for kind in (blocking, awaited)]
        assert public[0] == public[1]


def test_the_async_client(client, shared, gate):
    async def main():
        async with AsyncClient(shared.dir) as pq:
            slow, quick = await pq.submit_many([gate.command, ["echo", "hi"]])
            # More waits than asyncio has threads.
            waits = [asyncio.create_task(slow.wait()) for _ in range(100)]
            with pytest.raises(TimedOut):
                await slow.wait(timeout=0.01)
            waits.pop().cancel()
            last = await pq.submit(["true"], after=[slow, quick])
            ended = []
            async for job in pq.as_completed([last, slow.id, quick]):
                ended.append(job)
                gate.open()
            assert ended == [quick, slow, last]
            assert set(await asyncio.gather(*waits)) == {"finished"}
            again = await pq.job(quick.id)
            assert (await again.state, await again.logs()) == ("finished", "hi\n")
            assert await pq.jobs(ended) == [slow, quick, last]
            assert last.id in [event.get("job") async for event in pq.events()]
            assert client.job(last.id).wait() == "finished"  # as in a notebook, inside a loop

    asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "ending"),
    [("graph", "sum: 100\n"), ("functions", "about 3.14\n"), ("with_asyncio", "16 81 256\n")],
)
def test_the_examples_run(shared, name, ending):
    example = REPOSITORY / "examples" / "python" / f"{name}.py"
    found = subprocess.check_output([sys.executable, example], env=shared.env, text=True)
    assert found.endswith(ending)
