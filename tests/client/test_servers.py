"""The client with servers that start, restart and die."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from pilot import Client, Refused, ServerUnavailable, TimedOut
from pilot.client import channel, session
from pilot.client.channel import Channel, Lost
from pilot.protocol.folder import Folder
from tests.client.functions import pass_gate
from tests.support import until


def test_it_starts_a_server_and_loads_queues(pq, tmp_path):
    pq.write_queues("queues: {}")
    with Client() as client:
        queue = {"backend": "local", "cpus": 1, "tags": {"a"}, "walltime": timedelta(hours=1)}
        client.load_queues({"queues": {"née": queue}})
        assert client.submit(["true"], alloc="née", tags="a").wait() == "finished"
        (found,) = client.queues()
        assert (found.name, found.state, found.allocations[0].id) == ("née", "active", "née.1")
        with pytest.raises(Refused, match="GPU"):
            client.submit(["true"], gpus=1)
        with pytest.raises(Refused, match="GPU"):
            client.executor(gpus=1).submit(abs, 1)
        with pytest.raises(Refused, match="cpus"):
            client.load_queues({"queues": {"a": {"backend": "local", "cpsu": 1}}})
        (tmp_path / "more.yaml").write_text("queues: {more: {backend: local, cpus: 1}}")
        client.load_queues("more.yaml")
        assert "more" in [queue.name for queue in client.queues()]


@pytest.mark.parametrize("crash", [False, True])
def test_waits_and_futures_ride_out_a_restart(pq, gate, crash):
    pq.start()
    pq.worker("--cpus", 3)
    with Client() as client, client.executor() as pool, ThreadPoolExecutor() as threads:
        job = client.submit(gate.command)
        waiting = threads.submit(job.wait)
        held = pool.submit(pass_gate, gate.path, "held")
        until(held.running)
        if crash:
            os.kill(pq.json("server", "status")["pid"], signal.SIGKILL)
            until(lambda: pq("server", "status", code=None).returncode == 3)
            gate.open()
        restarting = pq.spawn("server", "start" if crash else "restart")
        results = []
        while restarting.poll() is None or not results:
            results.append(pool.submit(int, len(results)))
            results[-1].result()
        gate.open()
        assert (waiting.result(), held.result()) == ("finished", "held")
        assert [future.result() for future in results] == list(range(len(results)))
        assert len(client.job("last").tasks()) == len(results) + 1


def test_a_call_whose_answer_is_lost_is_not_doubled(pq, monkeypatch):
    pq.start()
    pq.worker("--cpus", 1)
    call_once, lost = Channel.call_once, []

    def lose_first_answers(channel, method, *arguments, **options):
        value = call_once(channel, method, *arguments, **options)
        if method in ("submit", "add_calls") and method not in lost:
            lost.append(method)
            pq("server", "restart")
            channel.close()
            raise Lost("as if the answer had not come")
        return value

    monkeypatch.setattr(Channel, "call_once", lose_first_answers)
    with Client() as client, client.executor() as pool:
        assert list(pool.map(abs, [-1, -2, -3])) == [1, 2, 3]
        (job,) = client.jobs()
        assert (len(job.tasks()), lost) == (3, ["submit", "add_calls"])


def lose_first_answer(monkeypatch, lost_method, meanwhile):
    call_once, pending = Channel.call_once, [meanwhile]

    def lose(self, method, *arguments, **options):
        value = call_once(self, method, *arguments, **options)
        if method == lost_method and pending:
            self.close()
            pending.pop()()
            raise Lost("as if the answer had not come")
        return value

    monkeypatch.setattr(Channel, "call_once", lose)


def test_an_edit_whose_answer_is_lost_takes_no_other_job(pq, monkeypatch):
    pq.start()
    with Client() as client, Channel(Folder()) as own:
        assert own.api.cancel([("all", None)]) == 0
        client.submit(["true"]), client.submit(["true"])
        lose_first_answer(monkeypatch, "cancel", lambda: client.submit(["true"]))
        own.api.cancel([("all", None)])
        assert [job.state for job in client.jobs()] == ["canceled", "canceled", "waiting"]
        own.api.cancel([("last", None)])
        lose_first_answer(monkeypatch, "forget", lambda: None)
        assert own.api.forget(["last"]) == 1
        assert [job.id for job in client.jobs()] == [1, 2]


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_edit_goes_on_with_the_next_server_or_says_that_it_was_cut_short(
    pq, monkeypatch, comes_back
):
    def kill_server():
        os.kill(pq.json("server", "status")["pid"], signal.SIGKILL)
        until(lambda: pq("server", "status", code=None).returncode == 3)
        if comes_back:
            pq.spawn("server", "start")

    pq.start()
    pq("submit", "true")
    lose_first_answer(monkeypatch, "modify", kill_server)
    with Channel(Folder()) as own:
        if comes_back:
            assert own.api.modify("all", None, 5, None) == 1
        else:
            monkeypatch.setattr(channel, "_SUCCESSOR_PATIENCE", 0.1)
            with pytest.raises(ServerUnavailable, match=r"partly done.*No server"):
                own.api.modify("all", None, 5, None)


def test_threads_that_submit_while_the_server_is_killed_make_each_job_once(pq):
    pq.start()
    pid = pq.json("server", "status")["pid"]
    with Client() as client, ThreadPoolExecutor(8) as threads:

        def submit(number):
            if number == 100:
                os.kill(pid, signal.SIGKILL)
            return client.submit(["true"], name=str(number))

        jobs = list(threads.map(submit, range(200)))
        assert {(job.id, job.name) for job in client.jobs()} == {(j.id, j.name) for j in jobs}
        assert len(set(jobs)) == 200


def test_without_a_server_only_submitting_starts_one(pq, monkeypatch):
    monkeypatch.setattr(session, "_PATIENCE", 0.0)
    pq.start()
    with Client() as client:
        job = client.submit(["true"])
        pq("server", "stop")
        with pytest.raises(ServerUnavailable, match="No server"):
            client.jobs()
        with pytest.raises(TimedOut, match="No server"):
            job.wait(timeout=0)
        assert client.submit(["true"]).id == job.id + 1
        job.cancel()
        assert job.wait() == "canceled"
