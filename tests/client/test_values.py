"""Large values between real clients, servers and workers, on both routes."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from pilot import CallFailed, Client, Refused
from pilot.client.call_sets import CallSets
from pilot.model.limits import MIB, RESULT_BYTES
from pilot.values import files, relay
from tests.client.functions import fail, pass_gate
from tests.support import Pq, until

UNSHARE = ("unshare", "-m" if os.geteuid() == 0 else "-rm")
SMALL_DISK = "24m"


def start_far_worker(pq, tag, cache):
    """It does not see the server's folder, and has a small disk. Returns its folder of values."""
    access, disk = pq.cwd / "access.json", pq.cwd / tag
    access.write_text(pq("server", "access").stdout)
    disk.mkdir()
    script = f'mount -t tmpfs none "$PQ_DIR" && mount -t tmpfs -o size={SMALL_DISK} none "$TMPDIR"'
    worker = pq.spawn_program(
        *(*UNSHARE, "sh", "-c", f'{script} && exec "$@"', "sh", "pq", "worker", "start"),
        *("--access", access, "--cpus", 2, "--tag", tag),
        env={"TMPDIR": str(disk), "PQ_VALUE_CACHE": cache},
    )
    until(lambda: any(tag in each["tags"] for each in pq.json("worker", "list")), what="the worker")
    return Path(f"/proc/{worker.pid}/root{disk}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A worker for each route. The near one sees the folder, though it has an access file."""
    pq, near = Pq(tmp_path_factory.mktemp("values")), tempfile.mkdtemp(dir="/dev/shm")
    try:
        pq.start()
        pq.scratch = {"near": Path(near), "far": start_far_worker(pq, "far", "5M")}
        options = ("--access", pq.cwd / "access.json", "--cpus", 2, "--tag", "near")
        pq.worker(*options, env={"TMPDIR": near, "PQ_VALUE_CACHE": "5M"})
        yield pq
    finally:
        pq.close()
        shutil.rmtree(near)


@pytest.fixture(params=["near", "far"])
def route(request):
    return request.param


@pytest.fixture
def pool(site, route):
    with Client(site.dir) as client, client.executor(tags=route) as pool:
        yield pool


def cached(site, route):
    return {path.name.partition(".")[0]: path for path in site.scratch[route].glob("*/values/*")}


def name_of(data):
    return files.identify("", [data]).digest.hex()


def stored(site, data):
    return list(site.dir.glob(f"values/*/{name_of(data)}"))


def test_arguments_results_and_exceptions_travel_beside_the_store(site, pool):
    data = os.urandom(2 * MIB + 1)
    assert list(pool.map(lambda data: data[::-1], [data] * 4)) == [data[::-1]] * 4
    assert pool.submit(fail, ValueError(data)).exception().args == (data,)
    assert len(stored(site, data)) == len(stored(site, data[::-1])) == 1
    assert sum(path.stat().st_size for path in site.dir.glob("store-*")) < 2 * MIB
    assert not list(site.dir.glob("values/*/.draft*"))


def test_a_node_fetches_a_value_once(site, route, pool):
    data = os.urandom(MIB)
    assert list(pool.map(lambda data, n: data[n], [data] * 8, range(8))) == list(data[:8])
    assert name_of(data) in cached(site, route)
    stored(site, data)[0].unlink()
    assert pool.submit(bytearray, bytearray(data)).result() == data


def test_the_cache_keeps_its_bound_and_what_is_in_use(site, route, pool, gate):
    held = os.urandom(2 * MIB)
    waiting = pool.submit(pass_gate, gate.path, held)
    until(gate.path.with_suffix(".reached").exists)
    for _ in range(4):
        assert pool.submit(len, os.urandom(2 * MIB)).result() == 2 * MIB
    copies = cached(site, route)
    assert name_of(held) in copies
    assert sum(path.stat().st_size for path in copies.values()) <= 5 * MIB
    assert pool.submit(len, beyond := os.urandom(6 * MIB)).result() == 6 * MIB
    assert route == "far" or name_of(beyond) not in cached(site, route)  # it is used where it lies
    gate.open()
    assert waiting.result() == held


def test_a_copy_that_a_cleaner_took_is_fetched_again(site, route, pool):
    data = bytearray(os.urandom(MIB))
    assert pool.submit(len, data).result() == MIB
    shutil.rmtree(cached(site, route)[name_of(data)].parent)
    assert pool.submit(bytes, data).result() == data


@pytest.mark.parametrize("left", [10, MIB])
def test_a_copy_that_was_damaged_in_the_cache_is_fetched_again(site, route, pool, left):
    data = bytearray(os.urandom(MIB))
    assert pool.submit(len, data).result() == MIB
    cached(site, route)[name_of(data)].write_bytes(bytes(left))
    assert pool.options(priority=1).submit(bytes, data).result() == data
    assert pool.submit(bytes, data).result() == data


@pytest.mark.parametrize(
    ("harm", "words"),
    [(Path.unlink, "No such file"), (lambda path: path.write_bytes(bytes(MIB)), "it is damaged")],
)
def test_a_missing_or_damaged_value_fails_its_call(site, route, harm, words):
    data = os.urandom(MIB)
    with Client(site.dir) as client, client.executor(tags=route, cpus=2) as pool:
        pool.submit(abs, 1).result()
        (job := client.job("last")).hold()
        future = pool.submit(len, data)
        harm(until(lambda: stored(site, data))[0])
        job.release()
        with pytest.raises(CallFailed, match=f"{name_of(data)} on .*: {words}"):
            future.result()
        assert pool.submit(abs, -1).result() == 1


def test_a_node_s_small_disk_is_named(site):
    with Client(site.dir) as client, client.executor(tags="far", max_restarts=0) as pool:
        with pytest.raises(CallFailed, match=r"holds only 24M.*TMPDIR"):
            pool.submit(len, bytes(25 * MIB)).result()
        with pytest.raises(CallFailed, match=r"store its result in .*: No space left"):
            pool.submit(bytes, 25 * MIB).result()
        until(lambda: not list(site.scratch["far"].glob("*/.draft*")), what="the draft's removal")


def test_a_call_s_peak_memory_is_its_own(client):
    def peaks(*calls):
        with client.executor(mem="200M") as pool:
            for call in calls:
                pool.submit(*call).result()
        return [task.peak_mem for task in client.job("last").tasks()]

    idle = (time.sleep, 0)
    first, large, later = peaks(idle, (len, bytes(40 * MIB)), idle)
    assert large > first + 35 * MIB and later < first + 10 * MIB


def test_a_result_without_a_lease_keeps_its_limit(client, monkeypatch):
    monkeypatch.setattr(CallSets, "_server_has_leases", lambda *_: False)
    with client.executor() as pool:
        assert pool.submit(bytes, MIB).result() == bytes(MIB)
        with pytest.raises(CallFailed, match=r"too large.* limit is 64M"):
            pool.submit(bytes, RESULT_BYTES).result()


def carry_out(root, transfer, before=lambda operation: None):
    """Each operation twice, as after a restart of the server."""
    answer = None
    try:
        while True:
            before(operation := transfer.send(answer))
            plain = operation._replace(value=tuple(operation.value))[:]
            relay.receive(root, plain)
            answer = relay.receive(root, plain)
    except StopIteration as stop:
        return stop.value


def test_an_upload_begins_again_if_the_server_has_lost_pieces(tmp_path):
    (path := tmp_path / "result").write_bytes(data := os.urandom(3 * MIB))
    root, losses = tmp_path / "values", [2 * MIB]

    def crash(operation):
        if operation.offset in losses:
            losses.clear()
            next(root.glob("lease/.draft-*")).write_bytes(b"")

    value = carry_out(str(root), relay.upload("lease", str(path), lambda _: None), crash)
    assert [each.read_bytes() for each in root.glob("lease/*")] == [data] and not losses
    assert value == files.identify("lease", [data])


@pytest.mark.parametrize(
    "operation",
    [
        None,
        ("read", ("..", bytes(32), 1)),
        ("read", ("a/b", bytes(32), 1)),
        ("read", ("a", b"short", 1)),
        ("read", ("a", bytes(32), 1), -1),
        ("write", ("a", bytes(32), 1), 0, "../x", b"x"),
        ("write", ("a", bytes(32), 1), 0, "x", b"too long"),
        ("burn", ("a", bytes(32), 1), 0, "x"),
    ],
)
def test_the_server_refuses_a_bad_operation(tmp_path, operation):
    with pytest.raises(Refused):
        relay.receive(str(tmp_path / "values"), operation)
    assert not list(tmp_path.iterdir())


def test_a_result_waits_for_the_next_server(pq, gate):
    pq.start()
    start_far_worker(pq, "far", "5M")
    data = os.urandom(3 * MIB)
    with Client(pq.dir) as client, client.executor() as pool:
        future = pool.submit(lambda path: pass_gate(path, data)[::-1], gate.path)
        until(gate.path.with_suffix(".reached").exists)
        pq.kill_server()
        gate.open()
        pq("server", "start")
        assert future.result() == data[::-1]
        assert client.job("last").tasks()[0].attempt == 1


def test_puts_and_parents_reach_a_node_on_either_route(site, route):
    data = os.urandom(MIB)
    with Client(site.dir) as client, client.executor(tags=route) as pool:
        put = client.put(bytearray(data))
        parents = [pool.submit(lambda data, n: data[n:], put, n) for n in range(3)]
        joined = pool.submit(lambda: b"".join([*parents, put]))
        assert joined.result() == data + data[1:] + data[2:] + data


def test_a_failed_initializer_fails_its_call_and_is_tried_in_a_fresh_process(client, tmp_path):
    def begin(path, data):
        with path.open("a") as file:
            print(os.getpid(), file=file)
        if len(path.read_text().split()) == 1:
            raise KeyError(len(data))

    given = (path := tmp_path / "pids", bytes(MIB))
    with client.executor(initializer=begin, initargs=given) as pool:
        assert pool.submit(os.getpid).exception().args == (MIB,)
        pid = pool.submit(os.getpid).result()
    first, second = map(int, path.read_text().split())
    assert first != second == pid
