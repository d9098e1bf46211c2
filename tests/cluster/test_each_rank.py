"""Functions that run in every rank, with real mpi4py on both MPIs."""

import sys
import textwrap
from pathlib import Path

import pytest

from tests.cluster import sshd
from tests.cluster.test_ssh import MODES, Workstation

# The module starts MPI wherever it is imported, which must be in the ranks alone.
SOLVER = """
    import os
    from mpi4py import MPI

    def solve(table, point):
        world = MPI.COMM_WORLD
        print("rank", world.rank, "speaks")
        total = world.allreduce(table[world.rank])
        where = os.uname().nodename, os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"]
        return MPI.get_vendor()[0], total, world.gather(point), where, table[world.rank :]
"""
START = """
    import dataclasses, os, sys, warnings
    import pilot, pytest

    # mpi4py's wheel has a build for each. Debian's libmpich has another name than the wheel's.
    OPEN_MPI = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
    MPICH = {"MPI4PY_LIBMPI": "libmpich.so.12", "LD_LIBRARY_PATH": sys.argv[1]}

    def size():
        from mpi4py import MPI
        return MPI.COMM_WORLD.size
"""
ON_SLURM = """
    import mpi4py
    mpi4py.rc.initialize = False
    import solver

    @dataclasses.dataclass
    class Point:
        x: int

    def fail_in_rank_3(how):
        from mpi4py import MPI
        MPI.COMM_WORLD.barrier()  # ranks that are still starting MPI would call Abort at a crash
        if MPI.COMM_WORLD.rank == 3:
            how(MPI.COMM_WORLD)
        MPI.COMM_WORLD.barrier()

    table = bytes(range(1, 251)) * 1000
    with pilot.Client() as pq, pq.executor(nodes=2, gpus=2, each_rank=True) as pool:
        for name, env in ("Open MPI", OPEN_MPI), ("MPICH", MPICH):
            ranks = pool.options(env=env)
            future = ranks.submit(solver.solve, table, Point(1))
            vendors, totals, points, places, tables = zip(*future.result())
            assert (vendors, totals) == ((name,) * 4, (1 + 2 + 3 + 4,) * 4)
            assert points == ([Point(1)] * 4, None, None, None)
            assert sorted(places) == [(h, n, "0,1") for h in ("gn1", "gn2") for n in "01"]
            assert list(tables) == [table[n:] for n in range(4)]
            job = pq.job(int(future.task.partition(".")[0]))
            assert sorted(job.logs(0).splitlines()) == [f"rank {n} speaks" for n in range(4)]

            error = ranks.submit(fail_in_rank_3, lambda _: 1 / 0).exception()
            assert type(error) is ZeroDivisionError and "in rank 3 on" in str(error.__cause__)
            with pytest.raises(pilot.CallFailed, match="rank 3 on gn. was killed by SIG"):
                ranks.submit(fail_in_rank_3, lambda _: os.kill(os.getpid(), 9)).result()

        unfit = pool.options(env=MPICH | {"PQ_MPI_LAUNCHER": "mpiexec.openmpi"})
        with pytest.raises(pilot.CallFailed, match="of 4 for rank 0 of 1, so mpiexec.openmpi"):
            unfit.submit(size).result()
"""
WORLD_OF_ONE = """
    def start_ranks():
        import subprocess
        return size(), subprocess.getoutput("mpiexec.mpich echo rank").split()

    with pilot.Client().executor(ranks_per_node=2, env=MPICH) as pool:
        with warnings.catch_warnings(record=True) as warned:
            assert pool.submit(start_ranks).result() == (1, ["rank", "rank"])
            assert not warned
            pool.restart()
            assert pool.submit(size).result() == 1
        assert ["each_rank=True" in str(each.message) for each in warned] == [True]
"""
OVER_SSH = """
    def work(table):
        return size(), os.uname().nodename, table[int(os.environ["RANK"]) :]

    table = os.urandom(3_000_000)
    with pilot.Client().executor(nodes=2, each_rank=True) as pool:
        for env in OPEN_MPI, MPICH:
            sizes, hosts, tables = zip(*pool.options(env=env).submit(work, table).result())
            assert (sizes, sorted(hosts)) == ((4,) * 4, ["cn1", "cn1", "cn2", "cn2"])
            assert list(tables) == [table[n:] for n in range(4)]
        plain = pool.options(env={"PQ_MPI_LAUNCHER": "none"})
        assert plain.submit(lambda table: table, table).result() == [table] * 4
        with pytest.raises(pilot.CallFailed, match="No MPI launcher started the ranks"):
            plain.submit(size).result()
"""


@pytest.fixture
def libraries(tmp_path):
    (folder := tmp_path / "lib").mkdir()
    (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return folder


def run(pq, *parts, libraries):
    pq.run_program(sys.executable, "-c", textwrap.dedent("".join(parts)), libraries, timeout=280)


@pytest.mark.slow
def test_mpi4py_gets_its_own_launcher_and_a_failure_names_its_rank(pq, libraries):
    queue = "backend: slurm, partition: gpu, nodes: 2, cpus: 2, gpus: 2, walltime: 30m"
    pq.start(f"server: {{poll_interval: 1s}}\nqueues: {{pair: {{{queue}, max_allocations: 1}}}}")
    (pq.cwd / "solver.py").write_text(textwrap.dedent(SOLVER))
    run(pq, START, ON_SLURM, WORLD_OF_ONE, libraries=libraries)


def test_ranks_need_no_shared_folder(lab, tmp_path, libraries):
    sshd.give_private_homes(lab, ["cn1", "cn2"])
    pq = Workstation(tmp_path, lab)
    pq.write_queues(f"queues: {{far: {MODES['ssh']}}}\nserver: {{poll_interval: 1s}}")
    run(pq, START, OVER_SSH, libraries=libraries)
