"""Programs that end in odd ways, or are run again."""

import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from tests.client.functions import pass_gate
from tests.support import until


def start(shared, text, *arguments):
    Path("driver.py").write_text(textwrap.dedent(text))
    command = [sys.executable, "driver.py", *map(str, arguments)]
    return subprocess.Popen(command, env=shared.env, stdout=subprocess.PIPE, text=True)


def run(shared, text, *arguments):
    driver = start(shared, text, *arguments)
    printed = driver.communicate()[0]
    assert driver.returncode == 0
    return printed


GRAPH = """
    import os, random, sys, time, pilot

    def note(name):
        with open("ran", "a") as file:
            print(name, file=file)

    def draw(table):
        note("draw")
        return random.random() + len(table)

    def gated(numbers):
        note("gated")
        while not os.path.exists("gate"):
            time.sleep(0.02)
        return sum(numbers)

    def shaky():
        note("shaky")
        return os.stat("gate").st_size

    def last(total, size):
        note("last")
        return total + size

    with pilot.Client() as pq, pq.executor(key=os.getcwd()) as pool:
        table = pq.put({"a", "b", "c"})
        draws = [pool.submit(draw, table) for _ in range(3)]
        total = pool.options(gpus=1).submit(gated, draws)
        size = pool.submit(shaky)
        end = pool.submit(last, total, size)
        size.exception()
        print(total.task, *(each.result() for each in draws), flush=True)
        print(total.result(), flush=True)
        print(end.result())
"""


def test_a_killed_driver_runs_again_and_pays_only_for_the_rest(client, shared, gate):
    def ran():
        return Counter(Path("ran").read_text().split())

    first = start(shared, GRAPH)
    task, *draws = first.stdout.readline().split()
    until(lambda: ran()["gated"])
    first.kill()
    first.communicate()
    job = client.job(task.partition(".")[0])

    second = start(
        shared, "\n    # moved\n" + GRAPH.replace("size.exception()", "open('gate', 'w')")
    )
    assert second.stdout.readline().split() == [task, *draws] and len(set(draws)) == 3
    total = float(second.stdout.readline())
    second.communicate()
    assert total == sum(map(float, draws)) == job.result(task)

    assert float(run(shared, GRAPH).split()[-1]) == total
    assert [ran()[name] for name in ("draw", "gated", "last")] == [3, 1, 1]
    before = ran()
    run(shared, GRAPH.replace("sum(numbers)", "max(numbers)").replace("range(3)", "range(4)"))
    assert ran() - before == {"draw": 1, "gated": 1, "last": 1}


def test_what_can_change_a_result_makes_a_call_another(client, tmp_path):
    def task(key="one", function=abs, **options):
        with client.executor(key=f"{tmp_path} {key}", **options) as pool:
            return pool.submit(function, -1).task

    first = task()
    assert task(mem="1G", time="1h", priority=3, name="other", retries=2) == first
    others = [task("two"), task(function=str), task(env={"A": 1}), task(cwd="/")]
    assert len({first, *others, task(initializer=dict), task(each_rank=True)}) == 7


def test_a_child_is_run_again_with_its_parent(client, shared, tmp_path):
    def graph():
        with client.executor(key=str(tmp_path)) as pool:
            parent = pool.submit(os.urandom, 8)
            child = pool.options(priority=1).submit(bytes.hex, parent)
        assert child.result() == parent.result().hex()
        return parent.task, child.task

    first = graph()
    shared("forget", first[0].partition(".")[0])
    second = graph()
    assert set(first).isdisjoint(second) and graph() == second


def test_the_order_in_which_a_call_names_its_parents_need_not_be_the_same(client, tmp_path):
    def task(names):
        with client.executor(key=str(tmp_path)) as pool:
            parents = {"a": pool.submit(abs, -1), "b": pool.submit(abs, -2)}
            child = pool.submit(dict, **{name: parents[name] for name in names})
        assert child.result() == {"a": 1, "b": 2}
        return child.task

    assert task("ab") == task("ba")


def test_a_forked_child_shares_no_key_and_waits_for_no_future_of_its_parent(shared):
    text = """
        import os, pilot
        pool = pilot.Client().executor(key=os.getcwd(), tags="absent", no_check=True)
        stuck = pool.submit(abs, -1)
        if not os.fork():
            for attempt in stuck.result, lambda: pool.submit(abs, -1):
                try:
                    attempt()
                except (RuntimeError, pilot.Refused) as error:
                    print(error)
        else:
            os.wait()
            stuck.cancel()
    """
    pending, keyed = run(shared, text).splitlines()
    assert "only the parent gets its result" in pending and "a key of its own" in keyed


def test_a_program_that_dies_of_ctrl_c_leaves_no_job_that_says_finished(client, shared):
    text = """
        import pilot
        pool = pilot.Client().executor()
        print(pool.submit(abs, -1).task)
        raise KeyboardInterrupt
    """
    job = client.job(start(shared, text).communicate()[0].partition(".")[0])
    assert (job.state, job.result(0)) == ("canceled", 1)


def test_a_call_that_still_waits_gets_the_resources_of_the_new_run(client, tmp_path):
    earlier = client.executor(key=str(tmp_path), tags="absent", no_check=True)
    stuck = earlier.submit(abs, -1)
    with client.executor(key=str(tmp_path)) as pool:
        assert pool.submit(abs, -1).result() == 1
    earlier.shutdown()
    assert stuck.cancelled()


@pytest.mark.slow
def test_a_driver_that_vanishes_leaves_no_job_that_says_finished(client, shared):
    text = """
        import os, signal, sys, pilot
        pq = pilot.Client()
        pool, value = pq.executor(), pq.put(os.urandom(1 << 20))
        print(pool.submit(abs, -1).task)
        for number in range(100):
            pool.submit(abs, number)
        sys.stdout.flush()
        os._exit(0) if sys.argv[1] == "exit" else os.kill(os.getpid(), signal.SIGTERM)
    """
    values = shared.dir / "values"
    before = set(values.glob("*/*"))
    for task in [start(shared, text, how).communicate()[0] for how in ("exit", "signal")]:
        job = client.job(task.partition(".")[0])
        assert job.wait() == "canceled" and "Calls may be missing" in job.why()
        assert job.result(0) == 1
    left = lambda: [each for each in set(values.glob("*/*")) - before if size(each) > 1 << 19]  # noqa: E731
    until(lambda: not left(), what="the values that were put to be removed")


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_a_child_of_multiprocessing_waits_for_its_calls(client, shared):
    text = """
        import multiprocessing, pilot

        def child(pool):
            pool = pool or pilot.Client().executor(name="of-a-child")
            for number in range(100):
                pool.submit(abs, number)

        if __name__ == "__main__":
            inherited = pilot.Client().executor(name="of-a-child")
            for method, pool in ("fork", inherited), ("spawn", None):
                process = multiprocessing.get_context(method).Process(target=child, args=(pool,))
                process.start()
                process.join()
    """
    run(shared, text)
    jobs = client.jobs("name:of-a-child")
    assert [(job.state, len(job.tasks())) for job in jobs] == [("finished", 100)] * 2


def test_what_comes_after_an_executor_waits_for_all_of_its_jobs(client, shared, gate):
    with client.executor() as pool:
        first = pool.submit(abs, -1)
        first.result()
        job = client.job("last")
        after = client.submit(["true"], after=job)
        slow = pool.options(priority=1).submit(pass_gate, gate.path)
        pool.shutdown(wait=False)
        until(slow.running)
        assert (job.state, after.state) == ("waiting", "waiting")
        assert "open for more calls" in shared("jobs", job.id).stdout
        gate.open()
    assert job.state == after.wait() == "finished"


def test_an_interrupted_map_stops_its_running_calls(client, shared):
    text = """
        import pilot, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = pilot.Client().executor(name="interrupted", cpus=4)
        try:
            list(pool.map(time.sleep, [999] * 3))
        except KeyboardInterrupt:
            print(pool.submit(abs, -1).result())
    """
    last = client.submit(["true"])
    driver = start(shared, text)
    until(lambda: client.job("last").id > last.id and client.job("last").state == "running")
    driver.send_signal(signal.SIGINT)
    assert driver.communicate()[0] == "1\n"


def test_one_map_runs_one_version_of_a_reloaded_module(shared):
    text = """
        import importlib, pathlib, pilot
        pathlib.Path("model.py").write_text("def f(_): return 'old'")
        import model
        with pilot.Client().executor(cpus=4) as pool:
            print(pool.submit(model.f, 0).result())
            pathlib.Path("model.py").write_text("def f(_): return 'newer'")
            importlib.reload(model)
            print(*set(pool.map(model.f, range(3))))
    """
    assert run(shared, text) == "old\nnewer\n"


def test_what_calls_print_is_shown_before_their_results(shared):
    text = """
        import pilot
        with pilot.Client().executor(show_output=True) as pool:
            for each in pool, pool.options(priority=1):
                each.submit(print, "from a call").result()
                print("from the driver")
    """
    assert run(shared, text) == "from a call\nfrom the driver\n" * 2
