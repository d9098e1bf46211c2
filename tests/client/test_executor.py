"""What pq's executor does beyond the standard one."""

import concurrent.futures as cf
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from pilot import CallFailed, Client, Refused
from pilot.client import pickling
from tests.client.functions import pass_gate, process_and_gpus
from tests.support import until


def program(shared, text):
    Path("program.py").write_text(textwrap.dedent(text))
    return subprocess.Popen(
        [sys.executable, "program.py"], env=shared.env, stdout=subprocess.PIPE, text=True
    )


def test_a_script_can_send_whatever_it_defines_or_imports(shared):
    Path("beside.py").write_text("def triple(x): return 3 * x")
    script = """
        import dataclasses, pilot, beside
        OFFSET = 1
        @dataclasses.dataclass
        class Point:
            x: int
        def shift(point): return Point(point.x + OFFSET)
        def adder(n): return lambda x: x + n
        pool = pilot.Client().executor(cwd="/")
        print(pool.submit(shift, Point(1)).result() == Point(2))
        OFFSET = 5
        print(pool.submit(shift, Point(1)).result().x, pool.submit(adder(2), 2).result())
        pool.submit(beside.triple, 3).add_done_callback(lambda f: print(f.result()))
    """
    assert program(shared, script).communicate()[0] == "True\n6 4\n9\n"
    Path("beside.py").write_text("def triple(x): return 'edited'")
    assert program(shared, script).communicate()[0].endswith("edited\n")


def test_arguments_are_copied_at_submit_and_closures_for_each_call(client):
    seen = []

    def remember(items):
        seen.extend(items)
        return seen

    with client.executor(cpus=4) as pool:
        items = [1]
        futures = [pool.submit(remember, items) for _ in range(2)]
        items.append(2)
    assert [future.result() for future in futures] == [[1], [1]]


def test_processes_stay_warm_and_see_only_their_own_gpu(client, gate):
    def hold(path):
        return pass_gate(path, process_and_gpus())

    with client.executor(gpus=1) as pool:
        first = pool.submit(hold, gate.path)
        until(first.running)
        other = pool.submit(process_and_gpus).result()
        gate.open()
        assert {first.result()[1], other[1]} == {"0", "1"}
        assert set(pool.map(process_and_gpus, range(20))) <= {first.result(), other}
    with client.executor() as pool:
        assert pool.submit(process_and_gpus).result()[1] == ""
    assert client.submit(["true"], gpus=2).wait() == "finished"
    until(lambda: not psutil.pid_exists(other[0]), what="the idle process to give up its GPU")


def test_each_call_is_a_task_with_its_own_output(client):
    def speak(word):
        print(word)
        return os.environ["PQ_JOB_ID"], os.environ["PQ_TASK_ID"], os.environ["COLOUR"]

    with client.executor(cpus=4, env={"COLOUR": "red"}) as pool:
        found = list(pool.map(speak, ["zero", "one"]))
    job = client.job("last")
    assert found == [(str(job.id), "0", "red"), (str(job.id), "1", "red")]
    assert (job.name, job.state, job.logs(0), job.logs(1)) == (
        "speak",
        "finished",
        "zero\n",
        "one\n",
    )


@pytest.mark.parametrize(
    ("function", "options", "reason", "words"),
    [
        (lambda: ctypes.string_at(0), {}, "exit", "killed by SIGSEGV"),
        (lambda: ctypes.string_at(0), {"tmpdir": True}, "exit", "killed by SIGSEGV"),
        (lambda: os._exit(0), {}, "exit", "exited with code 0 before the function returned"),
        (lambda: os.write(3, b"\xff" * 99) and time.sleep(999), {}, "exit", "before the function"),
        (lambda: time.sleep(999), {"time": "3s"}, "timeout", "ran past its time"),
        (lambda: None, {"cwd": "absent"}, "launch", "absent"),
    ],
)
def test_a_broken_call_fails_alone(client, function, options, reason, words):
    with client.executor(**options) as pool:
        with pytest.raises(CallFailed, match=words) as failure:
            pool.submit(function).result()
        assert failure.value.reason == reason
        if reason != "launch":
            assert pool.submit(abs, -1).result() == 1


def test_a_call_past_its_memory_is_stopped(client):
    def hoard():
        held = b"x" * (200 << 20)
        time.sleep(len(held))

    with client.executor(mem="100M") as pool:
        assert pool.submit(hoard).exception().reason == "memory"
        assert pool.submit(abs, -1).result() == 1


def test_awkward_exceptions_come_back(client):
    class Picky(Exception):
        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    def picky():
        raise Picky(7, "no")

    def locked():
        raise ValueError("holds a lock", threading.Lock())

    with client.executor() as pool:
        first, second = pool.submit(picky).exception(), pool.submit(locked).exception()
    assert (type(first), str(first), first.code) == (Picky, "7: no", 7)
    assert type(second) is CallFailed and "ValueError: ('holds a lock'" in str(second)
    assert f'File "{__file__}"' in str(second.__cause__)
    assert 'in locked\n    raise ValueError("holds' in str(second.__cause__)


def test_a_call_may_use_an_executor_of_its_own(client):
    def square(number):
        with Client().executor() as inner:
            return inner.submit(pow, number, 2).result()

    with client.executor() as pool:
        assert pool.submit(square, 4).result() == 16


def test_tmpdir_is_private_to_each_call(client):
    with client.executor(tmpdir=True) as pool:
        folders = set(pool.map(os.getenv, ["TMPDIR"] * 2))
    assert len(folders) == 2 and not any(map(os.path.exists, folders))


@pytest.mark.parametrize("executable", [sys.executable, "/absent/python"])
def test_another_python_version_is_named(client, monkeypatch, executable):
    ours = pickling.this_interpreter()
    theirs = ours._replace(executable=executable, version="3.99")
    monkeypatch.setattr(pickling, "this_interpreter", lambda: theirs)
    words = f"version mismatch.* Python 3.99.* is Python {ours.version}"
    with client.executor() as pool, pytest.raises(CallFailed, match=words):
        pool.submit(abs, 1).result()


def test_a_node_without_the_submitters_python_uses_its_own(client, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    with client.executor() as pool:
        assert pool.submit(lambda: 7).result() == 7


def test_bad_options_are_refused_at_once(client):
    with pytest.raises(Refused, match="no option 'array'"):
        client.executor(array=range(3))
    with pytest.raises(Refused, match="Did you mean 'gpus'"):
        client.executor(gpu=1)


def test_canceling_the_job_cancels_the_futures(client, gate):
    with client.executor() as pool:
        future = pool.submit(pass_gate, gate.path)
        until(future.running)
        client.job("last").cancel()
        assert cf.wait([future]).done == {future} and future.cancelled()
        assert pool.submit(abs, -1).result() == 1


def test_it_goes_on_after_its_job_is_forgotten(client, shared):
    with client.executor() as pool:
        assert pool.submit(abs, -1).result() == 1
        shared("forget", "last")
        assert list(pool.map(abs, [-2, -3])) == [2, 3]


def test_ctrl_c_cancels_running_calls(client, shared):
    child = program(
        shared,
        """
        import pilot, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pilot.Client().executor() as pool:
            future = pool.submit(time.sleep, 999)
            print(flush=True)
            while not future.done():  # Python misses a signal that comes just before a long wait
                time.sleep(0.05)
        """,
    )
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    child.communicate()
    assert client.job("last").wait() == "canceled"
