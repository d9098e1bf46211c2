"""Futures as arguments, options for each call, and results that outlive their program."""

import asyncio
import concurrent.futures as cf
import gc
import os
import shutil
import signal
import sys
import threading
import weakref

import psutil
import pytest

from pilot import AsyncClient, CallFailed, Client, Refused, ServerUnavailable, TimedOut
from pilot.client import call_sender, results
from pilot.client.channel import Channel
from tests.client.functions import echo, fail, pass_gate, process_and_gpus, unpicklable
from tests.support import until


def job_of(client, future):
    return client.job(future.task.partition(".")[0])


def test_a_future_stands_for_its_result_anywhere_in_a_call(client, gate):
    with client.executor() as pool, client.executor() as other:
        slow = pool.submit(pass_gate, gate.path, 5)
        parts = [pool.options(gpus=n % 2).submit(pow, slow, n) for n in range(4)]
        total = other.submit(
            lambda found, more: sum(found["parts"]) + more + slow, {"parts": parts}, more=slow
        )
        assert slow.task in job_of(client, parts[0]).why(int(parts[0].task.split(".")[1]))
        gate.open()
    assert total.result() == 1 + 5 + 25 + 125 + 5 + 5
    with client.executor() as pool:
        assert list(pool.map(abs, parts, chunksize=3)) == [1, 5, 25, 125]


def test_a_large_result_that_only_other_calls_need_never_reaches_the_driver(
    client, gate, monkeypatch
):
    read, value_of = [], results.value_of
    monkeypatch.setattr(results, "value_of", lambda *a: read.append(a[2].task) or value_of(*a))
    with client.executor() as pool:
        large = pool.submit(lambda path: pass_gate(path, bytes(1 << 20)), gate.path)
        size = pool.submit(len, large)
        gate.open()
    assert (size.result(), read) == (1 << 20, [1])
    assert large.result() == bytes(1 << 20) and large.result() is large.result()


def test_a_failed_parent_is_the_cause_of_all_that_follows(client):
    with client.executor() as pool:
        root = pool.submit(fail, KeyError("absent"))
        child = pool.options(priority=1).submit(abs, root)
        grandchild = pool.submit(echo, pool.submit(abs, -1), child)
        cf.wait([grandchild])
        late = pool.submit(abs, root)
    for future in child, grandchild, late:
        error = future.exception()
        assert (type(error), error.reason) == (CallFailed, "dependency")
        assert error.__cause__ is root.exception()
        assert f"result of call {root.task}, which failed: KeyError: 'absent'" in str(error)
    with pytest.raises(CallFailed) as elsewhere:
        job_of(client, grandchild).result(grandchild.task)
    assert repr(elsewhere.value.__cause__) == "KeyError('absent')"


def test_so_is_one_that_was_canceled_or_never_sent(client, gate):
    with client.executor() as pool:
        slow = pool.submit(pass_gate, gate.path)
        canceled = pool.submit(echo, slow)
        unsent = pool.submit(echo, unpicklable())
        first, second = (pool.submit(echo, pool.submit(echo, each)) for each in (canceled, unsent))
        assert canceled.cancel() and unsent.task is None
        assert type(first.exception().__cause__) is cf.CancelledError
        assert second.exception().__cause__ is unsent.exception()
        gate.open()


def test_each_call_has_its_options_and_keeps_the_executor_s(client, tmp_path):
    def look():
        return os.getcwd(), os.environ["A"], os.environ.get("B"), process_and_gpus()[1] != ""

    with client.executor(env={"A": "1"}) as pool:
        os.chdir("/")
        gpu = pool.options(gpus=1)
        futures = [each.submit(look) for each in (pool, gpu, gpu.options(env={"B": 2}), pool)]
    plain, here = (str(tmp_path), "1", None, False), str(tmp_path)
    expected = [plain, (here, "1", None, True), (here, "1", "2", True), plain]
    assert [future.result() for future in futures] == expected
    assert {job_of(client, future).state for future in futures} == {"finished"}
    with pytest.raises(RuntimeError, match="after shutdown"):
        gpu.submit(look)


def test_sets_of_options_take_no_threads_or_descriptors(client):
    def held():
        return threading.active_count(), psutil.Process().num_fds()

    with client.executor(cpus=4) as pool:
        assert pool.submit(abs, -1).result() == 1
        before = held()
        futures = [pool.options(priority=n).submit(abs, -n) for n in range(40)]
        assert [future.result() for future in futures] == list(range(40))
        assert all(now <= earlier + 8 for now, earlier in zip(held(), before, strict=True))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_workers": 4}, "Use 'max_parallel'"),
        ({"initializer": 3}, "cannot be called"),
        ({"initializer": print, "initargs": "ab"}, "not a tuple"),
        ({"each_rank": "no"}, "neither True nor False"),
        ({"show_output": True, "stdout": "none"}, "none"),
        ({"initialiser": print}, "Did you mean 'initializer'"),
    ],
)
def test_bad_options_of_an_executor(client, options, words):
    with pytest.raises(Refused, match=words):
        client.executor(**options)


def test_options_refuses_what_is_not_for_one_call(client):
    for options, words in ({"key": "a"}, "whole executor"), ({"after": 1}, "`submit` only"):
        with pytest.raises(Refused, match=words):
            client.executor().options(**options)


def test_an_initializer_runs_once_in_each_process_and_restart_gives_new_ones(client):
    def load(step):
        sys.loads = getattr(sys, "loads", 0) + step

    def look(_=None):
        return os.getpid(), sys.loads

    with client.executor(cpus=4, initializer=load, initargs=(7,)) as pool:
        (before,) = set(pool.map(look, range(3)))
        pool.restart()
        after = pool.submit(look).result()
    assert before[0] != after[0] and before[1] == after[1] == 7


def test_a_result_can_be_read_by_its_name(client, gate):
    with client.executor() as pool:
        slow, bad = pool.submit(pass_gate, gate.path, "late"), pool.submit(fail, OSError(5))
        job = job_of(client, slow)
        with pytest.raises(TimedOut, match=slow.task):
            job.result(0, timeout=0)
        with pytest.raises(OSError, match="5"):
            job.result(bad.task)
        for task, words in (None, "Name one"), (2, "no task 2"), ("999.0", "task"):
            with pytest.raises(Refused, match=words):
                job.result(task)

        async def read():
            async with AsyncClient(client._session.folder.path) as other:
                reading = asyncio.create_task((await other.job(job.id)).result(0))
                gate.open()
                return await reading

        assert asyncio.run(read()) == job.result(0) == "late"
    with pytest.raises(Refused, match="runs a command"):
        client.submit(["true"]).result()


def test_a_callback_that_exits_ends_nothing_else(client, gate):
    with client.executor() as pool:
        first, seen = pool.submit(pass_gate, gate.path), []
        first.add_done_callback(lambda _: sys.exit(1))
        first.add_done_callback(seen.append)
        gate.open()
        until(lambda: seen)
        assert pool.submit(abs, -1).result() == 1


def test_a_callback_that_would_wait_forever_is_told_so(client, gate):
    with client.executor(cpus=4) as pool:
        first, second = pool.submit(pass_gate, gate.path), pool.submit(abs, -1)
        outcome = cf.Future()

        def wait(_):
            with pytest.raises(RuntimeError, match="A callback cannot wait"):
                second.result()
            outcome.set_result("told")

        first.add_done_callback(wait)
        gate.open()
        assert (outcome.result(), second.result()) == ("told", 1)


def test_an_exception_that_is_false_is_raised(client):
    class NoProblems(Exception):
        def __len__(self):
            return 0

    with client.executor() as pool, pytest.raises(NoProblems):
        pool.submit(fail, NoProblems()).result()


def test_ctrl_c_while_a_batch_is_made_mixes_up_no_results(client, monkeypatch):
    append, interrupted = call_sender.CallSender._append, threading.Event()

    def interrupt(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    def append_late(*arguments):
        while not interrupted.wait(0.02):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return append(*arguments)

    before = signal.signal(signal.SIGUSR1, interrupt)
    with client.executor() as pool:
        pool.submit(abs, 0).result()
        monkeypatch.setattr(call_sender.CallSender, "_append", append_late)
        with monkeypatch.context() as patch:  # the executor's thread leaves the sending to this one
            patch.setattr(call_sender.CallSender, "has_unsent", False)
            futures = [pool.submit(abs, -number) for number in range(3)]
            with pytest.raises(KeyboardInterrupt):
                futures[0].task  # noqa: B018
        futures.append(pool.submit(abs, -3))
        assert [future.result() for future in futures] == [0, 1, 2, 3]
    signal.signal(signal.SIGUSR1, before)


def test_a_finalizer_may_give_up_calls_while_its_thread_holds_a_lock(client):
    with client.executor() as pool, cf.ThreadPoolExecutor(1) as other:
        stuck = pool.options(tags="absent", no_check=True).submit(abs, -1)
        calls, dispatcher = pool.map(abs, [-1, stuck]), pool._shared.dispatcher
        assert next(calls) == 1
        other.submit(dispatcher._sender.sending.acquire).result()
        with dispatcher._lock:
            calls.close()
            stuck.cancel()
        other.submit(dispatcher._sender.sending.release)
    assert stuck.cancelled()
    assert [task.reason for task in client.job("last").tasks("canceled")] == ["user"]


def test_cancel_futures_outlasts_a_missing_server(client, monkeypatch):
    call, missed = Channel.call, []

    def miss_once(channel, method, *arguments, **options):
        if method == "withdraw" and not missed:
            missed.append(method)
            raise ServerUnavailable("as if it were away")
        return call(channel, method, *arguments, **options)

    monkeypatch.setattr(Channel, "call", miss_once)
    pool = client.executor(tags="absent", no_check=True)
    stuck = pool.submit(abs, -1)
    pool.shutdown(cancel_futures=True)
    assert missed and stuck.cancelled()


def test_the_futures_of_ended_executors_hold_no_descriptors(client):
    def future():
        with client.executor(tags="absent", no_check=True) as pool:
            (found := pool.submit(abs, -1)).cancel()
        return found

    futures, before = [future()], psutil.Process().num_fds()
    futures += [future() for _ in range(10)]
    until(lambda: psutil.Process().num_fds() < before + 10, what="descriptors to be closed")


def test_the_client_keeps_nothing_of_calls_that_outrun_the_workers(client, gate, monkeypatch):
    monkeypatch.setattr(call_sender, "_MOST_CALLS", 50)
    with client.executor(cpus=4) as pool:
        pool.submit(pass_gate, gate.path)
        sender, told = pool._shared.dispatcher._sender, []
        pool.submit(abs, -1).add_done_callback(lambda future: told.append(future.result()))
        futures = weakref.WeakSet()
        for number in range(500):
            futures.add(pool.submit(abs, number))
            assert len(sender.unsent()) <= 50
        until(lambda: gc.collect() >= 0 and not futures, what="the futures to be dropped")
        gate.open()
    assert told == [1] and len(client.job("last").tasks("finished")) == 502


def test_options_that_nothing_can_meet_and_futures_of_other_servers_are_refused(client, pq):
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    with client.executor() as pool, Client(pq.dir).executor() as other:
        for _ in range(2):
            with pytest.raises(Refused, match="is refused"):
                other.options(cpus=99).submit(abs, -1)
        with pytest.raises(Refused, match="Pass its result"):
            pool.submit(abs, other.submit(abs, -1)).result()


def test_a_new_folder_in_the_same_place_gives_no_other_program_s_results(pq):
    def start_afresh():
        pq.start()
        return Client(pq.dir).executor(no_check=True)

    pool = start_afresh()
    old = pool.submit(abs, -1)
    pq.kill_server()
    shutil.rmtree(pq.dir)
    new = start_afresh()
    assert new.submit(abs, -2).task == "1.0"
    assert "deleted or replaced" in str(old.exception())
    assert "an earlier server" in str(new.submit(abs, old).exception())
    new.shutdown(cancel_futures=True)
