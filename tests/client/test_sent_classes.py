"""The script's classes, in calls, in results, and in the results of an earlier run."""

import sys
import textwrap

START = """
    import dataclasses, enum, sys
    import pilot

    SCALE = 1

    @dataclasses.dataclass
    class Point:
        x: int

        def scaled(self):
            return self.x * SCALE

    class Phase(enum.Enum):
        SOLID = 1

    def kind_with(size):
        class Sized:
            def size(self):
                return size

        return Sized

    def make():
        return Point(1), Phase.SOLID

    def look(*_):
        return Point(1).scaled()

    pq = pilot.Client()
"""
CHANGED_GLOBAL = """
    def fail():
        raise ValueError(Point(1))

    with pq.executor(max_parallel=1) as pool:
        parent, put = pool.submit(make), pq.put(Point(1))
        assert parent.result() == make()
        assert pool.submit(fail).exception().args == (Point(1),)
        for SCALE in 2, 3, 2, 3:
            assert look() == pool.submit(look).result() == SCALE
            assert pool.submit(look, parent, put).result() == SCALE
        assert pool.submit(lambda point: point.scaled(), put).result() == 1

        kinds = [kind_with(1), kind_with(1)]
        assert pool.submit(list, kinds).result() == kinds
"""
RUN_AGAIN = """
    sizes = [int(each) for each in sys.argv[1]]
    with pq.executor(key="classes") as pool:
        for SCALE in sizes:
            parent, sized = pool.submit(make), pool.submit(kind := kind_with(SCALE))
            assert parent.result() == make()
            assert type(sized.result()) is kind and sized.result().size() == SCALE
            assert pool.submit(lambda made, _: made == make(), parent, sizes).result()
            print(parent.task, sized.task)
"""
PUTS = """
    import importlib, pathlib

    def through_key(function, argument):
        with pq.executor(key="puts") as pool:
            return pool.submit(function, argument).result()

    for then in 1, 2:
        SCALE = then
        put, SCALE = pq.put(Point(1)), 5
        assert through_key(lambda point: point.scaled(), put) == then

    sys.path.insert(0, sys.argv[1])
    (path := pathlib.Path(sys.argv[1], "model.py")).write_text("class Model: size = 1")
    import model

    put = pq.put(model.Model())
    assert through_key(lambda it: it.size, put) == 1
    path.write_text("class Model: size = 22")
    importlib.reload(model)
    assert through_key(lambda it: it.size, put) == 22
"""
READ = """
    job, task = map(int, sys.argv[1].split("."))
    assert pq.job(job).result(task) == make()
"""


def run(pq, text, *arguments):
    program = textwrap.dedent(START + text)
    return pq.run_program(sys.executable, "-c", program, *arguments).stdout.splitlines()


def test_methods_see_the_globals_of_the_moment_whatever_copies_have_arrived(shared):
    run(shared, CHANGED_GLOBAL)


def test_a_put_counts_with_the_classes_that_its_calls_get(shared, tmp_path):
    run(shared, PUTS, tmp_path)


def test_an_earlier_run_s_results_are_instances_of_this_run_s_classes(shared):
    first = run(shared, RUN_AGAIN, "12")
    assert run(shared, RUN_AGAIN, "21") == first[::-1]
    run(shared, READ, first[0].split()[0])
