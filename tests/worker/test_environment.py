"""What a task sees."""

import socket
import subprocess

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import JobShape
from pilot.worker.environment import mpi_variables
from pilot.worker.environment.hostfiles import HostFiles, Part
from pilot.worker.environment.setup_diff import apply_changes, find_changes
from pilot.worker.environment.variables import carried_over, encoded

HOST = socket.gethostname()


def seen(pq, *options, **submitter):
    printed = pq("run", *options, "env", "-0", env=submitter).stdout
    return dict(entry.split("=", 1) for entry in printed.split("\0")[:-1])


def picked(found, expected):
    return {name: found.get(name) for name in expected}


def test_a_plain_task(shared):
    found = seen(shared, "--env", "B=given", A="x\ny", B="own", DISPLAY=":0", SLURM_JOB_ID="5")
    expected = {
        **{"A": "x\ny", "B": "given", "PWD": str(shared.cwd), "OMP_NUM_THREADS": "1"},
        **{"PQ_JOB_ID": str(shared.task("last")["job"]), "PQ_TASK_ID": "0", "PQ_ATTEMPT": "1"},
        **{"PQ_WORKER_ID": "1", "PQ_NODES": HOST, "PQ_NODE_RANK": "0", "CUDA_VISIBLE_DEVICES": ""},
        **dict.fromkeys(("PQ_NUM_NODES", "PQ_CPUS", "PQ_NUM_RANKS"), "1"),
        **dict.fromkeys(("DISPLAY", "SLURM_JOB_ID", "PQ_HOSTFILE", "MASTER_PORT", "PQ_ENTRY")),
    }
    assert picked(found, expected) == expected


@pytest.mark.parametrize(
    ("options", "cpus", "ranks", "threads", "gpus"),
    [
        ("--cpus 4", 4, 1, 4, ""),
        ("--cpus 6 --ranks-per-node 2", 6, 2, 3, ""),
        ("--ranks-per-node 3", 3, 3, 1, ""),
        ("--gpus 2", 2, 2, 1, "0,1"),
        ("--gpus 0.5 --cpus 2", 2, 1, 2, "0"),
        ("--nodes 1 --cpus 3", 3, 3, 1, ""),
        ("--nodes 1", 8, 2, 4, "0,1"),
    ],
)
def test_ranks_share_the_cpus(shared, options, cpus, ranks, threads, gpus):
    found = seen(shared, *options.split())
    names = ("PQ_CPUS", "PQ_NUM_RANKS", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    assert [found[name] for name in names] == [str(cpus), str(ranks), str(threads), gpus]
    assert ("PQ_HOSTFILE" in found) == (ranks > 1)
    if gpus or "--nodes" in options:
        assert found["MASTER_ADDR"] == found["PET_MASTER_ADDR"] == HOST
        assert found["MASTER_PORT"] == found["PET_MASTER_PORT"]
        assert found["PET_NPROC_PER_NODE"] == str(ranks)


def test_the_user_s_thread_count_stays_and_a_clean_environment_is_small(shared):
    assert seen(shared, "--cpus", 4, OMP_NUM_THREADS="3")["OMP_NUM_THREADS"] == "3"
    found = seen(shared, "--clean-env", A="1")
    assert "A" not in found
    assert found["PATH"] == shared.env["PATH"]


def test_a_job_that_a_task_submits_gets_its_own_thread_count(shared):
    done = shared("run", "pq", "run", "--cpus", 4, "printenv", "OMP_NUM_THREADS", "PQ_CPUS")
    assert done.stdout == "4\n4\n"


def test_two_nodes_with_their_setup_and_host_files(pq):
    setup = "export PATH=/site/bin:$PATH A=setup B=setup"
    pq.start(f"queues: {{pair: {{backend: local, nodes: 2, cpus: 2, setup: '{setup}'}}}}")
    path = f"/mine:{pq.env['PATH']}"
    found = seen(pq, "--nodes", 2, "--env", "B=given", A="own", PATH=path)
    expected = {
        **{"A": "setup", "B": "given", "PATH": f"/site/bin:{path}", "PQ_ALLOC": "pair"},
        **{"PQ_NODES": f"{HOST},{HOST}", "PQ_NUM_NODES": "2", "PQ_NUM_RANKS": "4"},
    }
    assert picked(found, expected) == expected
    script = "cat $PQ_HOSTFILE $PQ_NODEFILE $PQ_SLOTFILE; cmp $0 $PQ_HOSTFILE"
    done = pq("run", "--nodes", 2, "sh", "-c", script, "{hostfile}")
    assert done.stdout.splitlines() == [HOST] * 6 + [f"{HOST} slots=2"] * 2


@pytest.mark.parametrize(
    ("before", "after", "own", "merged"),
    [
        ("/bin", "/new:/bin:/late", "/mine:/bin", "/new:/mine:/bin:/late"),
        ("/old:/bin", "/new:/bin", "/mine:/old:/bin", "/new:/mine:/bin"),
        (None, "/new", "/mine", "/new:/mine"),
        ("/old", None, "/mine", None),
    ],
)
def test_setup_s_changes_to_a_search_path_are_made_again(before, after, own, merged):
    states = [{"PATH": value} if value else {} for value in (before, after)]
    environment = {"PATH": own}
    apply_changes(find_changes(*states), environment)
    assert environment.get("PATH") == merged


def test_batch_variables_describe_the_task_alone():
    parts = [Part("a", 8, ("2", "3"), 2), Part("b", 8, ("0", "1"), 2), Part("c", 4, ("0",), 1)]
    expected = {
        **{"SLURM_JOB_NODELIST": "a,b,c", "SLURM_NNODES": "3", "SLURM_NTASKS": "5"},
        **{"SLURM_TASKS_PER_NODE": "2(x2),1", "SLURM_JOB_CPUS_PER_NODE": "8(x2),4"},
        **{"SLURM_NTASKS_PER_NODE": None, "SLURM_CPUS_PER_TASK": "4", "SLURM_JOB_GPUS": "0,1"},
        **{"SLURM_NODEID": "1", "SLURM_MEM_PER_NODE": "1024"},
    }
    shape = JobShape(parts, 1, 1 << 30, "/work", "/hosts")
    assert picked(BATCH_SYSTEMS["slurm"].job_variables(shape), expected) == expected
    expected = {"PBS_NODEFILE": "/hosts", "PBS_NP": "5", "NCPUS": "4", "PBS_O_WORKDIR": "/work"}
    shape = shape._replace(node_rank=2)
    assert picked(BATCH_SYSTEMS["pbs"].job_variables(shape), expected) == expected


def test_a_rank_gets_its_own_gpus_back_after_intel_mpi_has_overwritten_them():
    parts = [Part("a", 1, ("0",), 1), Part("b", 1, ("3",), 1)]
    common = mpi_variables.for_mpi(parts, HostFiles(*["/hosts"] * 5), "/agent", True) | {
        "NOTE": "kept"
    }
    first = encoded(common | {"CUDA_VISIBLE_DEVICES": "0", "TMPDIR": "/a"})
    second = encoded(common | {"CUDA_VISIBLE_DEVICES": "3", "TMPDIR": "/it's b"})
    tool = common["I_MPI_GTOOL"].removesuffix(":all")
    command = [tool, "printenv", "CUDA_VISIBLE_DEVICES", "TMPDIR", "NOTE"]
    printed = subprocess.check_output(command, env=carried_over(first, second, True) | first)
    assert printed == b"3\n/it's b\nkept\n"
