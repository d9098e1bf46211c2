"""What lasts from one call into the next, and which calls share a process."""

import os
import random
import shutil
import sys
import textwrap
from pathlib import Path
from random import choice, seed

import numpy as np
import pytest
from numpy.random import rand

from pilot import CallFailed
from tests.client.functions import pass_gate
from tests.support import has_ended, until


@pytest.fixture
def pool(client):
    """Its calls take the whole worker, so they all run in one process."""
    with client.executor(cpus=4) as pool:
        yield pool


def test_only_the_user_s_own_generators_are_copied(pool):
    own, own_of_numpy = random.Random(1), np.random.RandomState(1)

    def draw(given):
        return choice(range(2**60)), rand(), given.random(), own_of_numpy.rand()

    def seeded():
        seed(5)
        np.random.seed(5)
        return choice(range(2**60)), random.random(), rand()

    first = pool.submit(draw, own).result()
    pool.restart()
    second = pool.submit(draw, own).result()
    assert first[0] != second[0] and first[1] != second[1]
    returned = pool.submit(lambda: lambda: (choice(range(2**60)), rand()))
    drawn = [pool.submit(lambda draw: draw(), returned).result() for _ in range(2)]
    assert len({*drawn[0], *drawn[1]}) == 4
    assert first[2:] == second[2:] == (own.random(), own_of_numpy.rand())
    expected = random.Random(5)
    assert pool.submit(seeded).result() == (
        *(expected.choice(range(2**60)), expected.random(), np.random.RandomState(5).rand()),
    )


def test_calls_begin_where_the_initializer_left_off(client, tmp_path):
    def prepare():
        os.chdir("chosen")
        os.umask(0o027)
        random.seed(5)

    def wander():
        found = os.getcwd(), os.umask(0o777), os.listdir(), os.environ.get("TRACE")
        os.chdir("/")
        os.environ["TRACE"] = "left"
        return found

    (chosen := tmp_path / "chosen").mkdir()
    with client.executor(cpus=4, initializer=prepare) as pool:
        assert pool.submit(choice, range(2**60)).result() == random.Random(5).choice(range(2**60))
        assert pool.submit(wander).result() == (str(chosen), 0o027, [], None)
        shutil.rmtree(chosen)
        with pytest.raises(CallFailed, match=f"Cannot enter the folder {chosen}"):
            pool.submit(wander).result()
        (chosen / "anew").mkdir(parents=True)
        assert pool.submit(wander).result() == (str(chosen), 0o027, ["anew"], "left")


def test_sets_of_options_share_a_process_unless_it_would_differ(client, shared, pool, gate):
    def tell(word, path=None):
        print(word)
        if path:
            pass_gate(path)
        return os.getpid(), f"{os.environ['PQ_JOB_ID']}.{os.environ['PQ_TASK_ID']}"

    first = pool.submit(tell, "first")
    pid, _ = first.result()
    second = pool.options(priority=3, retries=1, time="1h", stdout="own").submit(
        tell, "second", gate.path
    )
    until(gate.path.with_suffix(".reached").exists)
    ids = shared("exec", second.task, "--", "sh", "-c", "echo $PQ_JOB_ID.$PQ_TASK_ID").stdout
    gate.open()
    assert second.result() == (pid, second.task) == (pid, ids.strip()) != first.result()
    assert Path("own").read_text() == "second\n"
    assert shared("logs", first.task).stdout == "first\n"

    assert pool.options(env={"A": "1"}).submit(os.getpid).result() != pid
    with client.executor(cpus=4) as other:
        assert other.submit(os.getpid).result() != pid
    assert not has_ended(pid)
    pool.restart()
    assert pool.submit(os.getpid).result() != pid
    until(lambda: has_ended(pid), timeout=30, what="the end of the earlier process")


POOLS = """
    import dataclasses, multiprocessing, pickle, sys, threading
    from concurrent.futures import ProcessPoolExecutor
    from random import random
    import pilot

    SCALE, GUARD = None, None

    @dataclasses.dataclass
    class Point:
        x: int

    def set_scale(scale):
        global SCALE
        SCALE = scale

    def scaled(point):
        return Point(point.x * SCALE)

    def guarded(x):
        with GUARD:
            return x

    def negated(x):
        return -x

    def drawn():
        return random()

    def store(points):
        points.append(Point(5))

    def among_children():
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(1) as pool:
            pool.apply(store, (points := manager.list(),))
            return points[0] == Point(5) and pool.apply(drawn) != drawn()

    def spread(method, given):
        context = multiprocessing.get_context(method)
        with context.Pool(1, set_scale, (2,)) as pool:
            found = pool.map(scaled, [Point(1), Point(2)]) + pool.map(given, [3])
        with ProcessPoolExecutor(1, context, set_scale, (3,)) as pool:
            found.append(pool.submit(scaled, Point(1)).result())
        return found == [Point(2), Point(4), -3, Point(3)]

    def with_a_lock(method):
        global GUARD
        GUARD = threading.Lock()
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.map(guarded, [1])

    def in_a_lasting_pool(function):
        sys.lasting = getattr(sys, "lasting", None) or multiprocessing.get_context("fork").Pool(1)
        return sys.lasting.apply(function, (4,))

    with pilot.Client().executor(cpus=4) as pool:
        for method in "fork", "spawn", "forkserver":
            assert pool.submit(spread, method, negated).result(), method
        assert pool.submit(among_children).result()
        assert pool.submit(with_a_lock, "fork").result() == [1]
        assert "guarded and the globals" in str(pool.submit(with_a_lock, "spawn").exception())
        assert pool.submit(in_a_lasting_pool, negated).result() == -4
        assert pool.submit(in_a_lasting_pool, Point).result() == Point(4)
        assert pool.submit(in_a_lasting_pool, lambda x: negated(x + 1)).result() == -5
        assert pool.submit(lambda: pickle.loads(pickle.dumps(Point(1)))).result() == Point(1)
        for SCALE in 1, 2, 1:
            by_name = lambda: pickle.loads(pickle.dumps(scaled))(Point(1)).x
            assert pool.submit(by_name).result() == SCALE
"""


def test_a_call_s_own_pools_take_the_script_s_functions_and_classes(shared):
    Path("program.py").write_text(textwrap.dedent(POOLS))
    shared.run_program(sys.executable, "program.py", cwd=".")


INITIALIZED = """
    import enum, threading, pilot

    class Holder:
        model = None

    class Kind(enum.Enum):
        PLAIN = 1

        def model(self):
            return MODEL

    MODEL, COUNT, CACHE, SETTINGS = None, 0, {}, {"rate": 1, "kind": Kind.PLAIN}

    def load():
        global MODEL, COUNT, UNDECLARED
        MODEL = Holder.model = UNDECLARED = SETTINGS["rate"]
        COUNT = 0
        CACHE["lock"] = threading.Lock()

    def look():
        return MODEL, Holder.model, UNDECLARED, list(CACHE), SETTINGS["rate"]

    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    def replace(model):
        global MODEL, COUNT
        MODEL = Holder.model = model
        COUNT += 1

    with pilot.Client().executor(cpus=4, initializer=load) as pool:
        assert pool.submit(look).result() == (1, 1, 1, ["lock"], 1)
        pool.submit(replace, 2).result()
        assert type(pool.submit(print, Holder(), Broken()).exception()) is ValueError
        assert pool.submit(look).result() == (2, 2, 1, ["lock"], 1)
        SETTINGS["rate"] = 3
        assert pool.submit(look).result() == (2, 2, 1, ["lock"], 3)
        assert pool.submit(lambda: (COUNT, Kind.PLAIN.model())).result() == (1, 2)
"""


def test_calls_see_what_the_initializer_has_set_in_the_script_s_globals(shared):
    shared.run_program(sys.executable, "-c", textwrap.dedent(INITIALIZED))
