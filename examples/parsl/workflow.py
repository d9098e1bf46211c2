"""CPU, GPU and MPI apps, each with its own resources. Run: python workflow.py"""

import os
import socket
from pathlib import Path

import parsl

from pilot.integrations.parsl import PqExecutor


@parsl.python_app
def prepare(parsl_resource_specification={"cpus": 2, "mem": "1G"}):  # noqa: B006
    return f"prepare on {socket.gethostname()} with {os.environ['PQ_CPUS']} CPUs"


@parsl.python_app
def train(prepared, parsl_resource_specification={"gpus": 1}):  # noqa: B006
    return f"train on {socket.gethostname()} with GPU {os.environ['CUDA_VISIBLE_DEVICES']}"


@parsl.bash_app
def simulate(prepared, stdout, parsl_resource_specification):
    return "mpirun hostname | sed 's/^/simulate on /'"


with parsl.load(parsl.Config(executors=[PqExecutor(time="5m")])):
    prepared = prepare()
    models = [train(prepared) for _ in range(2)]
    simulated = simulate(
        prepared,
        stdout=("ranks.txt", "w"),
        parsl_resource_specification={"alloc": "mpi", "nodes": 2, "ranks_per_node": 2},
    )
    for step in (prepared, *models):
        print(step.result())
    simulated.result()
    print(Path("ranks.txt").read_text(), end="")
