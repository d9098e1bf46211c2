"""Through pq against one sbatch each, on the lab's Slurm: `cluster.py MEASURE SYSTEM`.

All start from an empty cluster, so pq's time includes starting its server and buying allocations.
`pq`, `stand_in` and `sbatch` make one submit command per task, and `array` one in all.
"""

import os
import subprocess
import sys

import common as c

_LAB = os.path.join(os.path.dirname(os.path.abspath(__file__)), "../cluster/slurm-lab")
_QUEUES = """
defaults: {backend: slurm, partition: cpu, cpus: 8, walltime: 30m}
queues: {one: {nodes: 1}, two: {nodes: 2}}
"""
_PROGRAM = """
#include <mpi.h>
int main(void) { MPI_Init(0, 0); MPI_Barrier(MPI_COMM_WORLD); return MPI_Finalize(); }
"""
_SUBMIT = {
    ("short", "pq"): "pq submit sh -c '{task}'",
    ("short", "array"): "pq submit --array 1-{count} sh -c '{task}'",
    ("short", "sbatch"): "sbatch --mem=100 --wrap '{task}'",
    ("short", "stand_in"): "sbatch --mem=100 --wrap '{task}'",
    ("mpi", "pq"): "pq submit --nodes 2 --ranks-per-node 2 sh -c '{task}'",
    ("mpi", "sbatch"): "sbatch --nodes 2 --exclusive --ntasks-per-node 2 --wrap '{task}'",
}
_UNTIL_SLURM_IS_EMPTY = 'while [ -n "$(squeue -h)" ]; do sleep 0.1; done'


def seconds_for(measure, count, command):
    system = sys.argv[2]
    os.environ.update(
        LAB_DIR=f"/tmp/pq-bench-lab-{os.getpid()}",
        PQ_DIR=os.path.abspath("pq"),
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    os.mkdir("pq")
    with open("pq/queues.yaml", "w") as file:
        file.write(_QUEUES)
    build = ["mpicc.openmpi", "-x", "c", "-", "-o", "barrier"]
    subprocess.run(build, input=_PROGRAM, text=True, check=True)
    submit = _SUBMIT[measure, system].format(task=f"{command} && echo >>done", count=count)
    submits = 1 if system == "array" else count
    wait = _UNTIL_SLURM_IS_EMPTY if system == "sbatch" else "pq wait all"
    setup = 'eval "$(pq as-slurm --env)"' if system == "stand_in" else ":"
    script = f"set -e; {setup}; for _ in $(seq {submits}); do {submit}; done; {wait}"

    def lab(*arguments):
        subprocess.run([_LAB, *arguments], check=True, stdout=subprocess.DEVNULL)

    try:
        lab("up")
        seconds = c.timed(lambda: lab("run", "sh", "-c", script))
    finally:
        lab("down")
    assert os.path.getsize("done") == count
    return seconds


if __name__ == "__main__":
    c.drive(
        {
            "short": lambda: seconds_for("short", 200, "sleep 1"),
            "mpi": lambda: seconds_for("mpi", 20, "mpirun --bind-to none ./barrier"),
        }
    )
