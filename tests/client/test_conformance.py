"""What `concurrent.futures` promises. The standard pool passes the same tests."""

import asyncio
import concurrent.futures as cf
import multiprocessing
import operator
import sys
import traceback

import pytest

from tests.client.functions import echo, fail, mark, pass_gate, unpicklable
from tests.support import until


@pytest.fixture(params=["standard", "pq"])
def pool(request, gate):
    """Runs one call at a time."""
    if request.param == "pq":
        pool = request.getfixturevalue("client").executor(cpus=4)
    else:
        pool = cf.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    yield pool
    gate.open()
    pool.shutdown()


def blocked(pool, gate):
    future = pool.submit(pass_gate, gate.path, "passed")
    until(gate.path.with_suffix(".reached").exists)
    return future


def backlog(pool, folder):
    """Enough calls that the last ones are certainly not held ready."""
    return [pool.submit(mark, folder / f"ran-{number}") for number in range(40)]


def test_values_come_back(pool):
    assert isinstance(pool, cf.Executor)
    future = pool.submit(echo, 1, [b"two"], fn=3, self=None)
    assert isinstance(future, cf.Future)
    assert future.result() == ((1, [b"two"]), {"fn": 3, "self": None})
    assert future.done() and future.exception() is None
    assert not (future.running() or future.cancel() or future.cancelled())


@pytest.mark.parametrize("error", [KeyError("absent"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_comes_back_with_its_traceback(pool, error):
    raised = pool.submit(fail, error).exception()
    assert (type(raised), raised.args) == (type(error), error.args)
    assert "in fail\n    raise error" in "".join(traceback.format_exception(raised))
    assert pool.submit(abs, -1).result() == 1


def test_what_cannot_be_pickled_fails_its_own_future(pool):
    for future in (pool.submit(echo, unpicklable()), pool.submit(unpicklable)):
        with pytest.raises(TypeError, match="pickle"):
            future.result()
    assert pool.submit(abs, -1).result() == 1


def test_map(pool):
    for chunksize in (1, 3, 50):
        found = pool.map(pow, range(10), [2] * 20, chunksize=chunksize)
        assert list(found) == [number**2 for number in range(10)]
    assert list(pool.map(abs, [])) == []
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_map_raises_where_the_call_failed(pool):
    results = pool.map(operator.floordiv, [6, 6, 6], [2, 0, 3])
    assert next(results) == 3
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_submits_before_it_is_read(pool, tmp_path):
    paths = [tmp_path / "one", tmp_path / "two"]
    pool.map(mark, paths)
    pool.shutdown()
    assert all(path.exists() for path in paths)


def test_timeouts_leave_the_call_running(pool, gate):
    future = blocked(pool, gate)
    with pytest.raises(cf.TimeoutError):
        future.result(timeout=0.01)
    with pytest.raises(cf.TimeoutError):
        next(pool.map(abs, [1], timeout=0.01))
    assert cf.wait([future], timeout=0.01).not_done == {future}
    gate.open()
    assert future.result() == "passed"


def test_only_a_call_that_waits_can_be_canceled(pool, gate, tmp_path):
    running = blocked(pool, gate)
    *others, last = backlog(pool, tmp_path)
    told = []
    last.add_done_callback(told.append)
    assert running.running() and not running.cancel()
    assert not last.running()
    assert last.cancel() and last.cancel() and last.cancelled() and last.done()
    with pytest.raises(cf.CancelledError):
        last.result()
    gate.open()
    assert set(cf.as_completed([running, *others, last])) == {running, *others, last}
    assert told == [last]
    assert (tmp_path / "ran-38").exists() and not (tmp_path / "ran-39").exists()


def test_wait_returns_at_the_first_exception(pool, gate):
    failing = pool.submit(fail, ValueError())
    slow = pool.submit(pass_gate, gate.path)
    assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION) == ({failing}, {slow})


def test_a_callback_may_submit(pool, gate):
    second = []
    blocked(pool, gate).add_done_callback(lambda f: second.append(pool.submit(len, f.result())))
    gate.open()
    assert until(lambda: second)[0].result() == len("passed")


def test_with_waits_and_then_takes_no_more(pool):
    with pool:
        futures = [pool.submit(abs, -number) for number in range(5)]
    assert [future.result(timeout=0) for future in futures] == list(range(5))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_shutdown_can_cancel_what_waits(pool, gate, tmp_path):
    running = blocked(pool, gate)
    last = backlog(pool, tmp_path)[-1]
    pool.shutdown(wait=False, cancel_futures=True)
    until(last.cancelled)
    gate.open()
    assert running.result() == "passed"
    assert not (tmp_path / "ran-39").exists()


def test_threads_share_it(pool):
    with cf.ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda number: pool.submit(abs, -number).result(), range(100))
        assert list(found) == list(range(100))


def test_asyncio_can_use_it(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, sys.intern, "word")

    assert asyncio.run(main()) == "word"
