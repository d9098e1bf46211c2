"""What `bin/wrapper` runs: `start.py NAME LIBRARIES ARGUMENT...`."""

import os
import sys

_MODULES = {
    "srun": "srun",
    **dict.fromkeys(("task-prolog", "mpi-rank", "mpiexec"), "ranks"),
    **dict.fromkeys(
        ("scancel", "scontrol", "squeue", "sacct", "sstat", "sbatch", "sbcast", "nproc"), "slurm"
    ),
    "sinfo": "slurm",
}
STAND_INS = ("sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo", "srun")


def main(name: str, libraries: str, arguments: list[str]) -> int:
    # Python was started without its site folders, for speed.
    sys.path.append(os.path.abspath(__file__).rsplit("/", 4)[0])
    from pilot.worker.wrappers.calling import Call, Failure

    path = f"pilot.worker.wrappers.{_MODULES.get(name, 'pbs')}"
    if name in STAND_INS and os.environ.get("PQ_AS_SLURM"):
        path = "pilot.cli.as_slurm.main"
    elif name == "srun-node":
        path = "pilot.worker.own_srun.node"
    module = __import__(path, fromlist=["main"])
    try:
        code: int = module.main(Call.of_this_process(name, libraries, arguments))
    except Failure as failure:
        print(f"pq: {name}: {failure}", file=sys.stderr)
        return failure.code
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))
