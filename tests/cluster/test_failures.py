"""`pq why` finds the cause behind what real launchers print."""

import subprocess

import pytest

from pilot.client.explanation import laid_out
from tests.cluster import mpi

PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1 && words[1][0] == 's') *(volatile int *)0 = 1;
    if (rank == 1) {
        puts("The mesh has no cells");
        fflush(stdout);
        usleep(300000); /* An abort may overtake the launcher's forwarding of this line. */
        MPI_Abort(MPI_COMM_WORLD, 3);
    }
    sleep(60); /* Whether this rank would notice the other's death first is a race. */
}
"""


@pytest.mark.slow
def test_a_rank_on_another_node_fails(pq):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 1")
    (pq.cwd / "fails.c").write_text(PROGRAM)
    for kind in ("openmpi", "mpich"):
        subprocess.run([f"mpicc.{kind}", "fails.c", "-o", kind], cwd=pq.cwd, check=True)
    missed = []
    for launcher in mpi.LAUNCHERS:
        for how, cause in (("abort", "The mesh has no cells"), ("segfault", "Segmentation fault")):
            bounded = ("--kill-on-bad-exit",) * (launcher[0] == "srun")
            job = pq.submit("--nodes", 2, launcher[0], *bounded, *launcher[1:], how)
            pq("wait", job, code=1)
            answer = pq.json("why", job)
            if cause not in answer["summary"].splitlines()[-1]:
                missed.append(f"{launcher}: {laid_out(answer)}")
    assert not missed, "\n".join(missed)
