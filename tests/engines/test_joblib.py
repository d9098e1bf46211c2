import signal

from tests.engines.helpers import BAD_ENDS, copy_example, finish, script, start, write
from tests.support import until

LOOPS = """
import itertools, joblib, multiprocessing, os, pilot, pytest, time, warnings
import pilot.integrations.joblib
from joblib import Parallel, delayed, parallel_config
from pathlib import Path

client = pilot.Client()

def until(condition):
    while not condition():
        time.sleep(0.05)

def meet(name, number, count):
    Path(f"{name}.{number}").touch()
    until(lambda: len(list(Path().glob(f"{name}.*"))) >= count)
    return os.getpid()

def count(state):
    return sum(len(job.tasks(state)) for job in client.jobs())

def each(function, items, **options):
    return Parallel(**options)(map(delayed(function), items))
"""


def test_the_example_and_scikit_learn_agree_with_a_local_run(pq):
    pq.start()
    pq.worker("--cpus", 2)
    copy_example(pq, "joblib")
    program = """
        import pilot, runpy
        from sklearn.base import clone
        from sklearn.model_selection import cross_val_score

        ran = runpy.run_path("search.py")
        assert [job.state for job in pilot.Client().as_completed(pilot.Client().jobs())] == [
            "finished"
        ]
        local = clone(ran["search"]).fit(*ran["digits"])
        scores = "mean_test_score"
        assert list(local.cv_results_[scores]) == list(ran["search"].cv_results_[scores])
        assert list(cross_val_score(local.best_estimator_, *ran["digits"])) == list(ran["scores"])
    """
    script(pq, program)
    assert pq.json("jobs")[0]["tasks"]["finished"] >= 2


def test_n_jobs_threads_and_nesting(pq):
    pq.start()
    pq.worker("--cpus", 6)
    program = """
        def nested(_):
            inner = each(lambda _: os.getpid(), range(3), n_jobs=-1)
            return set(inner) == {os.getpid()}, joblib.effective_n_jobs(-1) <= 2

        def on_pq_again(_):
            import pilot.integrations.joblib
            with parallel_config(backend="pq"):
                return each(os.getenv, ["PQ_JOB_ID"]) != [os.getenv("PQ_JOB_ID")]

        os.environ["LOKY_MAX_CPU_COUNT"] = "1"
        with parallel_config(backend="pq"):
            first = each(lambda n: meet("a", n, 6), range(6), n_jobs=-1)
            assert set(each(lambda n: meet("b", n, 6), range(6))) == set(first)
            assert [job.state for job in client.jobs()] != ["finished"]
        assert client.job(1).wait(60) == "finished"

        with parallel_config(backend="pq"):
            waiting = each(lambda n: meet("c", n, 5), range(4), n_jobs=2, return_as="generator")
            until(lambda: (count("running"), count("waiting")) == (2, 2))
            for n in range(5, 10):
                Path(f"c.{n}").touch()
            assert len(set(waiting)) == 2
            assert each(lambda _: os.getpid(), [0], n_jobs=1) == [os.getpid()]
            shared = []
            each(shared.append, range(3), n_jobs=-1, require="sharedmem")
            assert sorted(shared) == [0, 1, 2]
            assert each(on_pq_again, [0]) == [True]
            child = multiprocessing.get_context("fork").Process(target=each, args=(abs, [1]))
            child.start()
            child.join()
            assert child.exitcode == 0
            assert each(abs, range(-5000, 0)) == list(range(5000, 0, -1))

        names = "PQ_CPUS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"
        with parallel_config(backend="pq", cpus=2):
            assert each(os.getenv, names, n_jobs=1) == ["2", "2", None]
            assert each(nested, [0]) == [(True, True)]
        with parallel_config(backend="pq", cpus=3, inner_max_num_threads=1):
            assert each(os.getenv, names) == ["3", "1", "1"]
        assert each(os.getenv, ["PQ_CPUS"], backend="pq", cpus=4) == ["4"]
    """
    script(pq, LOOPS, program)


def test_errors_stop_their_own_loop_and_no_other(pq):
    pq.start()
    pq.worker("--cpus", 4)
    program = """
        warnings.simplefilter("ignore")
        with parallel_config(backend="pq"):
            other = each(lambda _: until(Path("go").exists), [0], return_as="generator")
            with Parallel() as parallel:
                for function, words in [*BAD_ENDS, (lambda: 1 / 0, "by zero")]:
                    with pytest.raises(Exception) as caught:
                        parallel([delayed(time.sleep)(999), delayed(function)()])
                    assert words in str(caught.value), (words, caught.value)
                    assert parallel([delayed(abs)(-1)]) == [1]
            with Parallel(n_jobs=4, pre_dispatch=1) as parallel:  # joblib then holds batches back
                with pytest.raises(ZeroDivisionError):
                    parallel(delayed(divmod)(1, n) for n in (1, 0, 1, 1, 1))
                assert parallel([delayed(abs)(-1)]) == [1]
            with pytest.raises(multiprocessing.TimeoutError):
                each(time.sleep, [999] * 9, timeout=0.5)
            with pytest.raises(TypeError, match="pickle"):
                each(id, [0] * 9 + [threading.Lock()], n_jobs=2)
            with pytest.raises(RuntimeError, match="SystemExit"):
                each(abs, (n if n < 20 else sys.exit(0) for n in range(99)), n_jobs=2)
            endless = each(abs, itertools.count(), n_jobs=2, return_as="generator_unordered")
            assert len(set(itertools.islice(endless, 50))) == 50
            endless.close()
            until(lambda: count(("waiting", "running")) == 1)
            Path("go").touch()
            assert list(other) == [None]

        for options, words in (({"gpu": 1}, "'gpus'"), ({"each_rank": True}, "one result")):
            with parallel_config(backend="pq", **options):
                with pytest.raises(pilot.Refused, match=words):
                    each(abs, range(9))
        with parallel_config(backend="pq", time="1s"):
            with pytest.raises(pilot.CallFailed, match="ran past its time"):
                each(time.sleep, [999])
    """
    script(pq, LOOPS, BAD_ENDS, program)


def test_with_a_key_equal_calls_all_run_also_after_a_pause(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
        pilot.integrations.joblib._IDLE_SECONDS = 0.01
        with parallel_config(backend="pq", key="draws"):
            first = each(os.urandom, [8, 8])
            time.sleep(0.5)
            print(*sorted({draw.hex() for draw in first + each(os.urandom, [8, 8])}))
    """
    draws = script(pq, LOOPS, program)[0]
    assert len(draws.splitlines()[0].split()) == 4
    assert script(pq, LOOPS, program)[0] == draws


def test_a_write_to_a_memmap_is_not_lost_in_silence(pq):
    pq.start()
    pq.worker("--cpus", 1)
    program = """
        import numpy

        def fill(array):
            array[:] = 1
            return array.sum()

        with parallel_config(backend="pq", key="maps"):
            for size in 4, 1 << 18:
                results = numpy.memmap("results", float, "w+", shape=size)
                assert each(numpy.sum, [results]) == [0]
                for array in results, results[2:]:
                    with pytest.raises(ValueError, match="copy of a memmap"):
                        each(fill, [array])
                with pytest.raises(ValueError, match="read-only"):
                    Parallel()([delayed(fill)(array=numpy.asarray(results))])
                assert each(fill, [numpy.memmap("results", float, "c")]) == [size]
    """
    script(pq, LOOPS, program)


def test_a_shared_array_is_stored_once(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
        import numpy
        table = numpy.random.default_rng(0).random(1 << 20)
        words = {str(n): n for n in range(300_000)}
        with parallel_config(backend="pq"):
            calls = (delayed(lambda t, w, n: t[n] + w[str(n)])(table, words, n) for n in range(20))
            assert Parallel(batch_size=1)(calls) == [table[n] + n for n in range(20)]
            files = [path for path in Path(os.environ["PQ_DIR"]).rglob("*") if path.is_file()]
            print(sum(path.stat().st_size for path in files if path.name != "reserve"))
    """
    assert int(script(pq, LOOPS, program)[0].split()[0]) < 30 << 20


def test_ctrl_c_cancels_the_loop(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
with parallel_config(backend="pq"):
    each(lambda n: meet("began", n, 99), range(5))
    """
    child = start(pq, "python", write(pq, "loop.py", LOOPS + program))
    until(
        lambda: (
            len(list(pq.cwd.glob("began.*"))) == 2 and pq.json("jobs")[0]["tasks"]["waiting"] == 3
        )
    )
    child.send_signal(signal.SIGINT)
    finish(child, code=-signal.SIGINT)
    assert pq.json("jobs")[0]["tasks"]["canceled"] == 5
