import signal

from tests.engines.helpers import check_example, copy_example, finish, run, start, write
from tests.support import until


def test_the_example_on_slurm(cluster):
    copy_example(cluster, "parsl")
    check_example(cluster, run(cluster, "python", "workflow.py")[0], models=2)


def test_resources_failures_and_retries_are_each_app_s_own(pq):
    pq.start()
    pq.worker("--cpus", 4, "--gpus", 2, "--mem", "4G")
    write(pq, "beside.py", "import parsl\n@parsl.python_app\ndef double(x): return 2 * x")
    script = """
        import ctypes, os, parsl, pilot, pytest, threading, time
        from beside import double
        from parsl.app.errors import BashExitFailure
        from parsl.executors.errors import InvalidResourceSpecification
        from pilot.integrations.parsl import PqExecutor

        @parsl.python_app
        def app(function, parsl_resource_specification):
            return function()

        def call(function, **resources):
            return app(function, parsl_resource_specification=resources).result()

        def given():
            return " ".join(os.environ[name] for name in ("PQ_CPUS", "CUDA_VISIBLE_DEVICES", "A"))

        def crash_once():
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                ctypes.string_at(0)
            return "again"

        @parsl.bash_app
        def shell(line, outputs=(), parsl_resource_specification={}):
            return line

        executor = PqExecutor(cpus=2, env={"A": "a"})
        with parsl.load(parsl.Config(executors=[executor], retries=1)):
            assert double(double(1)).result() == 4
            assert call(given) == "2  a"
            assert call(given, cores=3, gpus=2, memory=500) == "3 0,1 a"
            assert call(crash_once) == "again"
            with pytest.raises(ZeroDivisionError):
                call(lambda: 1 / 0)
            with pytest.raises(pilot.CallFailed, match="ran past its time"):
                call(lambda: time.sleep(999), time="1s")
            with pytest.raises(InvalidResourceSpecification, match="Did you mean 'gpus'"):
                call(given, gpu=1)
            with pytest.raises(InvalidResourceSpecification, match="mean the same"):
                call(given, cpus=1, cores=1)
            with pytest.raises(BashExitFailure):
                shell("exit 3").result()
            mpi = {"num_nodes": 1, "ranks_per_node": 2}
            line = "echo $PARSL_MPI_PREFIX $PQ_NUM_RANKS > made"
            made = shell(line, outputs=[parsl.File("made")], parsl_resource_specification=mpi)
            assert open(made.outputs[0].result()).read() == "mpiexec 2\\n"
    """
    run(pq, "python", write(pq, "apps.py", script))


def test_many_kinds_of_request_do_not_pile_up_threads(pq):
    pq.start()
    pq.worker("--cpus", 1)
    script = """
        import threading, pilot
        from pilot.integrations._executors import Executors
        executors = Executors(pilot.Client(), "many")
        for priority in range(20):
            assert executors.submit({"priority": priority}, int).result() == 0
        for thread in [t for t in threading.enumerate() if t.name == "pq-executor"][:-5]:
            thread.join()
        executors.close()
    """
    run(pq, "python", write(pq, "many.py", script))


def test_ctrl_c_stops_the_apps_and_no_other_job(pq):
    pq.start()
    pq.worker("--cpus", 2)
    other = pq.submit("sleep", 999)
    script = """
        import parsl, signal, time
        from pilot.integrations.parsl import PqExecutor
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @parsl.python_app
        def hang():
            open("began", "w").close()
            time.sleep(999)

        with parsl.load(parsl.Config(executors=[PqExecutor()])):
            [hang() for _ in range(3)][0].result()
    """
    child = start(pq, "python", write(pq, "hang.py", script))
    until((pq.cwd / "began").exists)
    child.send_signal(signal.SIGINT)
    finish(child, code=-signal.SIGINT)
    assert [job["state"] for job in pq.json("jobs", other, "last")] == ["running", "canceled"]
