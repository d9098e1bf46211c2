import signal

import pytest

from tests.engines.helpers import (
    BAD_ENDS,
    check_example,
    copy_example,
    finish,
    run,
    script,
    start,
    write,
)
from tests.support import until

APPS = """
import os, parsl, pilot, pytest, time
from pathlib import Path
from parsl.executors.errors import InvalidResourceSpecification
from pilot.integrations.parsl import PqExecutor

@parsl.python_app
def app(function, parsl_resource_specification):
    return function()

@parsl.bash_app
def shell(line, parsl_resource_specification, stdout=("said", "w")):
    return line

def begin(function, **keys):
    return app(function, parsl_resource_specification=keys)

def call(function, **keys):
    return begin(function, **keys).result()

def said(line, **keys):
    shell(line, parsl_resource_specification=keys).result()
    return sorted(Path("said").read_text().splitlines())

def load(retries=0, **options):
    return parsl.load(parsl.Config(executors=[PqExecutor(**options)], retries=retries))

def until(condition):
    while not condition():
        time.sleep(0.05)
"""


def test_the_example_and_the_mpi_prefixes_on_slurm(cluster):
    copy_example(cluster, "parsl")
    check_example(cluster, run(cluster, "python", "workflow.py")[0], models=2)
    program = """
        with load(alloc="mpi", mpi_launcher="srun"):
            for prefix in "MPI", "SRUN", "MPIEXEC":
                hosts = said(f"$PARSL_{prefix}_PREFIX hostname", num_nodes=2, num_ranks=3)
                assert len(hosts) == 3 and len(set(hosts)) == 2, (prefix, hosts)
            line = "$PARSL_MPI_PREFIX printenv PARSL_NUM_RANKS"
            found = said(line, num_nodes=2, ranks_per_node=1, launcher_options="--label")
            assert found == ["0: 2", "1: 2"], found
    """
    script(cluster, APPS, program)


def test_resources_failures_and_retries_are_each_app_s_own(pq):
    pq.start()
    pq.worker("--cpus", 4, "--gpus", 2, "--mem", "4G")
    write(pq, "beside.py", "import parsl\n@parsl.python_app\ndef double(x): return 2 * x")
    program = """
        import ctypes
        from beside import double
        from parsl.app.errors import BashExitFailure

        def given():
            return " ".join(os.environ[name] for name in ("PQ_CPUS", "CUDA_VISIBLE_DEVICES", "A"))

        def crash_once():
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                ctypes.string_at(0)
            return "again"

        @parsl.bash_app
        def make(line, outputs=(), parsl_resource_specification={}):
            return line

        with load(retries=1, cpus=2, env={"A": "a"}):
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
                make("exit 3").result()
            mpi = {"num_nodes": 1, "ranks_per_node": 2}
            line = "echo $PARSL_MPI_PREFIX $PQ_NUM_RANKS > made"
            made = make(line, outputs=[parsl.File("made")], parsl_resource_specification=mpi)
            assert open(made.outputs[0].result()).read() == "mpiexec 2\\n"
    """
    script(pq, APPS, program)


def test_however_an_app_ends_it_fails_alone(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
        with load():
            healthy = begin(lambda: until(Path("go").exists) or "well")
            for function, words in BAD_ENDS:
                error = begin(function).exception()
                assert isinstance(error, Exception) and words in str(error), (words, error)
            Path("go").touch()
            assert healthy.result() == "well" and call(int) == 0
    """
    script(pq, APPS, BAD_ENDS, program)


def test_the_keys_of_parsl_s_executors_keep_their_meaning(pq):
    pq.start("queues: {two: {backend: local, nodes: 2, cpus: 4, gpus: 2, mem: 4G, walltime: 1h}}")
    program = """
        from parsl.executors.high_throughput.mpi_prefix_composer import validate_resource_spec

        def variables(*names):
            return lambda: " ".join(os.getenv(name, "-") for name in names)

        def hold(megabytes, seconds):
            return lambda: (b"x" * (megabytes << 20), time.sleep(seconds))[1]

        def note_rank():
            Path(f"rank{os.environ['RANK']}").touch()
            return os.environ["RANK"], os.environ["PQ_CPUS"], os.environ["PQ_NUM_NODES"]

        with load():
            # MPIExecutor
            shape = variables("PARSL_NUM_NODES", "PARSL_NUM_RANKS", "PARSL_RANKS_PER_NODE")
            for keys in {"num_nodes": 2, "num_ranks": 3}, {"num_nodes": "2", "ranks_per_node": "3"}:
                found = call(shape, **keys)
                validate_resource_spec(keys)  # adds the amount that is missing
                assert found == "{num_nodes} {num_ranks} {ranks_per_node}".format(**keys)
            assert call(shape, num_ranks=3) == "1 3 3"
            prefix = variables("PARSL_MPI_PREFIX")
            assert call(prefix, num_ranks=3, launcher_options="-v") == "mpiexec -n 3 -v"
            assert call(prefix, num_ranks=3, env={"PARSL_MPI_PREFIX": "mine"}) == "mine"

            # Work Queue and TaskVine
            keys = {"disk": 10, "running_time_min": 3000, "category": "a", "exec_mode": "regular"}
            assert call(variables("PARSL_DISK"), **keys) == "10"
            assert call(variables("PARSL_DISK"), running_time_min=3000) == "-"
            with pytest.raises(InvalidResourceSpecification, match="2h needed"):
                call(int, running_time_min=7200)
            with pytest.raises(OSError, match="MB free"):
                call(int, disk=10**12)
            call(hold(30, 1), memory=40)
            with pytest.raises(pilot.CallFailed, match="out of memory"):
                call(hold(300, 999), memory=40)
            assert call(int, memory=4096) == 0

            # Flux
            assert call(note_rank, num_tasks=4, num_nodes=2, cores_per_task=1) == ("0", "2", "2")
            assert len(list(Path().glob("rank?"))) == 4
            with pytest.raises(ZeroDivisionError):
                call(lambda: 1 / (int(os.environ["RANK"]) - 1), num_tasks=2)

            # RADICAL-Pilot and EnsembleLauncher
            given = variables("PQ_CPUS", "CUDA_VISIBLE_DEVICES", "A")
            keys = {"ranks": 1, "cores_per_rank": 3, "gpus_per_rank": 2, "environment": {"A": "a"}}
            assert call(given, **keys) == "3 0,1 a"
            for ranks in {"ranks_per_node": 2}, {"num_nodes": 2, "num_ranks": 4}:
                assert call(given, cores_per_rank=2, gpus_per_rank=1, **ranks) == "4 0,1 -"
            assert call(os.getcwd, ppn=1, nnodes=1, run_dir="/usr") == "/usr"
            with pytest.raises(pilot.CallFailed, match="ran past its time"):
                call(hold(0, 999), timeout=0.5)

            for keys, words in (
                ({"num_nodes": 1, "ranks_per_node": 2, "num_ranks": 3}, "need num_nodes=2"),
                ({"num_nodes": 2, "num_tasks": 3}, "multiple of 2"),
                ({"cores": 2, "cores_per_task": 2}, "overlap"),
                ({"ranks": 2}, "give num_tasks"),
                ({"cpu_affinity": [0]}, "pq chooses"),
                ({"pre_exec": ["module load x"]}, "`setup`"),
                ({"tags": {"colocate": "a"}}, "together"),
                ({"user_endpoint_config": {}}, "Give alloc"),
                ({"memory": "1G"}, "not a number"),
                ({"disk": -1}, "not an amount"),
                ({"priority": float("nan")}, "not a number"),
            ):
                with pytest.raises(InvalidResourceSpecification, match=words):
                    call(int, **keys)
    """
    script(pq, APPS, program)


@pytest.mark.parametrize(
    ("parsl_priority", "order"),
    [
        (False, [10**9, 2, 1.5, 1, 0.25, 1e-9, None, -0.5, -1]),
        (True, [-1, -0.5, 0, 1e-9, 0.25, 1, 1.5, 10**9, 10**9 + 1, None]),
    ],
)
def test_apps_start_in_the_order_of_their_priorities(pq, parsl_priority, order):
    pq.start()
    pq.worker("--cpus", 1)
    program = f"""
        order, client = {order}, pilot.Client()
        with load(parsl_priority={parsl_priority}):
            first = begin(lambda: Path("began").touch() or until(Path("go").exists))
            until(Path("began").exists)
            # Whole numbers come first, so the first fraction finds them waiting.
            given = sorted(order, key=lambda priority: (type(priority) is float, str(priority)))
            apps = {{p: begin(time.time, priority=p) for p in given}}
            until(lambda: sum(len(job.tasks()) for job in client.jobs()) > len(order))
            Path("go").touch()
            found = sorted(apps, key=lambda priority: apps[priority].result())
            assert found == order, found
    """
    script(pq, APPS, program)


def test_with_a_key_only_apps_that_have_returned_are_reused(pq):
    pq.start()
    pq.worker("--cpus", 1)
    program = """
        def step(name):
            with open("ran", "a") as file:
                file.write(name)
            return name == "a" or Path("mended").read_text()

        with load(key="flow"):
            assert call(lambda: step("a"))
            print(type(begin(lambda: step("b")).exception()).__name__)
    """
    assert script(pq, APPS, program)[0].startswith("FileNotFoundError")
    write(pq, "mended", "yes")
    assert script(pq, APPS, program)[0].startswith("NoneType")
    assert (pq.cwd / "ran").read_text() == "abb"


def test_400_priorities_share_a_connection(pq):
    pq.start()
    pq.worker("--cpus", 2)
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with load(campaign="many"):
            apps = [begin(os.getpid, priority=priority) for priority in range(400)]
            assert len({one.result() for one in apps}) <= 2
    """
    script(pq, APPS, program)
    assert {job["state"] for job in pq.json("jobs", "@many")} == {"finished"}


def test_ctrl_c_stops_the_apps_and_no_other_job(pq):
    pq.start()
    pq.worker("--cpus", 2)
    other = pq.submit("sleep", 999)
    program = """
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
    child = start(pq, "python", write(pq, "hang.py", program))
    until((pq.cwd / "began").exists)
    child.send_signal(signal.SIGINT)
    finish(child, code=-signal.SIGINT)
    assert [job["state"] for job in pq.json("jobs", other, "last")] == ["running", "canceled"]
