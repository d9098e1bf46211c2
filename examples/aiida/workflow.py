"""CPU, GPU and MPI calculations, each adding to the last. Run: verdi run workflow.py bash@cluster

The argument is a code for /bin/bash on a computer whose scheduler is `pq`.
"""

import sys

from aiida import engine, orm, plugins

Add = plugins.CalculationFactory("core.arithmetic.add")

ONE_RANK = {"num_machines": 1, "num_mpiprocs_per_machine": 1}
STEPS = {
    "prepare": {
        "resources": ONE_RANK | {"num_cores_per_mpiproc": 2},
        "append_text": "echo prepare on $(hostname) with $PQ_CPUS CPUs",
    },
    "train": {
        "resources": ONE_RANK | {"num_gpus_per_machine": 1},
        "append_text": "echo train on $(hostname) with GPU $CUDA_VISIBLE_DEVICES",
    },
    "simulate": {
        "queue_name": "mpi",
        "resources": {"num_machines": 2, "num_mpiprocs_per_machine": 2},
        "append_text": "mpirun hostname | sed 's/^/simulate on /'",
    },
}

total = orm.Int(0)
for name, options in STEPS.items():
    metadata = {"label": name, "options": options | {"max_wallclock_seconds": 300}}
    code = orm.load_code(sys.argv[1])
    outputs, node = engine.run_get_node(Add, code=code, x=total, y=orm.Int(1), metadata=metadata)
    if not node.is_finished_ok:
        sys.exit(f"{name} failed: {node.exit_message}")
    total = outputs["sum"]
    print(node.get_scheduler_stdout(), end="")
print("sum:", total.value)
