"""Functions that run in every rank, without an MPI launcher. The cluster's tests have those."""

import ctypes
import os
import signal
import socket
import sys
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client as Dial

import psutil
import pytest

from pilot import CallFailed, Client
from tests.client.functions import meet, pass_gate, rank
from tests.support import Pq, has_ended, until

NO_MPI = {"PQ_MPI_LAUNCHER": "none"}


@pytest.fixture
def pool(client):
    with client.executor(each_rank=True, ranks_per_node=3, env=NO_MPI) as pool:
        yield pool


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers that a call may span."""
    driver = Pq(tmp_path_factory.mktemp("pair"))
    try:
        driver.start()
        for gpus in "0,1", "2,3":
            driver.worker("--cpus", 2, "--group", "pair", env={"CUDA_VISIBLE_DEVICES": gpus})
        yield driver
    finally:
        driver.close()


def pids_in(folder):
    until(lambda: len(list(folder.glob("*.pid"))) == 3, what="all ranks")
    return [int(path.stem) for path in folder.glob("*.pid")]


def test_ranks_on_two_nodes_get_all_values_and_return_a_list(pair):
    def prepare(text):
        os.environ["PREPARED"] = text[-3:]

    def work(table, parent):
        print("rank", rank(), "speaks")
        names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "PQ_NODE_RANK", "PREPARED")
        seen = " ".join(os.environ[name] for name in names)
        return seen, os.environ["CUDA_VISIBLE_DEVICES"], table[rank() :] + parent

    table = os.urandom(3_000_000)
    with Client(pair.dir) as client:
        options = {"initializer": prepare, "initargs": ("x" * 100_000 + "yes",), "env": NO_MPI}
        with client.executor(**options) as pool:
            parent = pool.submit(bytes, 100_000)
            future = pool.options(nodes=2, each_rank=True).submit(work, client.put(table), parent)
            seen, gpus, tables = zip(*future.result(), strict=True)
    assert seen == ("0 2 4 0 yes", "1 2 4 0 yes", "0 2 4 1 yes", "1 2 4 1 yes")
    assert gpus[0] == gpus[1] and gpus[2] == gpus[3] and set(gpus) == {"0,1", "2,3"}
    assert list(tables) == [table[n:] + bytes(100_000) for n in range(4)]
    lines = sorted(pair("logs", future.task).stdout.splitlines())
    assert lines == [f"rank {n} speaks" for n in range(4)]


def test_one_rank_is_a_list_of_one_with_a_port(client):
    with client.executor(each_rank=True, cpus=2) as pool:
        (seen,) = pool.submit(lambda: dict(os.environ)).result()
    assert (seen["WORLD_SIZE"], seen["OMP_NUM_THREADS"]) == ("1", "2")
    assert seen["MASTER_ADDR"] and int(seen["MASTER_PORT"])


def test_the_cause_is_reported_although_its_echo_comes_first(pool, tmp_path):
    def work():
        meet(tmp_path)
        if rank() == 0:
            (tmp_path / "echo").touch()
            raise RuntimeError("Connection closed by peer")
        if rank() == 1:
            return bytes(100_000)
        pass_gate(tmp_path / "echo")
        raise KeyError("x" * 70_000)

    error = pool.submit(work).exception()
    assert type(error) is KeyError and len(error.args[0]) == 70_000
    assert f"in rank 2 on {socket.gethostname()}\nTraceback" in str(error.__cause__)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: ctypes.string_at(0), "rank 1 on .* was killed by SIGSEGV"),
        (lambda: os._exit(0), "rank 1 on .* exited with code 0 before the function returned"),
        (lambda: sys.exit(0), "rank 1 on .* exited with SystemExit: 0 before the function"),
    ],
)
def test_a_rank_s_end_ends_the_others(pool, tmp_path, end, words):
    def work():
        meet(tmp_path)
        return end() if rank() == 1 else time.sleep(999)

    with pytest.raises(CallFailed, match=words):
        pool.submit(work).result()
    assert all(map(has_ended, pids_in(tmp_path)))


def test_a_stranger_is_turned_away_and_cancel_leaves_nothing(client, pool, tmp_path):
    future = pool.submit(lambda: meet(tmp_path) or time.sleep(999))
    pids = pids_in(tmp_path)
    coordinator = psutil.Process(pids[0]).parent().parent()
    (listening,) = (c for c in coordinator.net_connections() if c.status == psutil.CONN_LISTEN)
    assert listening.laddr.ip == "127.0.0.1"
    with socket.create_connection(listening.laddr) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
    with pytest.raises(AuthenticationError):
        Dial(tuple(listening.laddr), authkey=b"a guess")
    client.job(int(future.task.partition(".")[0])).cancel()
    until(lambda: future.cancelled() and all(map(has_ended, [*pids, coordinator.pid])))


def test_the_call_s_signal_reaches_every_rank(client, pool, tmp_path):
    def work():
        signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / f"warned{rank()}").touch())
        meet(tmp_path)
        return pass_gate(tmp_path / f"warned{rank()}", rank())

    future = pool.options(time="2h", signal="USR1@1h").submit(work)
    pids_in(tmp_path)
    client.job(int(future.task.partition(".")[0])).modify(time="1h1s")
    assert future.result(60) == [0, 1, 2]
