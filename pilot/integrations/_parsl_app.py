"""Runs one Parsl app on its node, with the variables that Parsl's own workers set.

Stored calls name `run` and `Setup`, so these keep their place and their fields.
"""

import os
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple


class Setup(NamedTuple):
    variables: dict[str, str]  # one for each key of the app's specification
    kept: tuple[str, ...]  # the names in `env`, which win
    launcher: str
    launcher_options: str
    ranks: int | None  # None is all of the task's
    disk: float  # megabytes
    raises: bool  # pq must see the app's exception, which Parsl hands back as a value


def run(app: Callable[..., Any], setup: Setup, /, *args: Any, **kwargs: Any) -> Any:
    if setup.disk:
        _require_space(setup.disk)
    variables = setup.variables | _mpi_variables(setup)
    variables = {name: value for name, value in variables.items() if name not in setup.kept}
    os.environ.update(variables)
    try:
        result = app(*args, **kwargs)
    finally:
        for name in variables:  # the process may serve another app next
            os.environ.pop(name, None)
    if setup.raises:
        from parsl.app.errors import RemoteExceptionWrapper

        if isinstance(result, RemoteExceptionWrapper):
            result.reraise()
    return result


def _require_space(megabytes: float) -> None:
    free = shutil.disk_usage(".").free >> 20
    if free < megabytes:
        raise OSError(
            f"The app asks for disk={megabytes:.0f} MB, but {os.getcwd()} on "
            f"{os.uname().nodename} has {free} MB free. Make room, or give another cwd."
        )


def _mpi_variables(setup: Setup) -> dict[str, str]:
    """mpiexec and srun find the task's hosts by themselves, in a way that every MPI takes."""
    hosts, nodes = os.environ["PQ_NODES"], int(os.environ["PQ_NUM_NODES"])
    slots = int(os.environ["PQ_NUM_RANKS"])
    ranks, each = setup.ranks or slots, -(-slots // nodes)
    commands = {
        "mpiexec": f"mpiexec -n {ranks}" if setup.ranks else "mpiexec",
        "srun": f"srun --ntasks {ranks}",
        "aprun": f"aprun -n {ranks} -N {each} -node-list {hosts}",
    }
    commands["mpi"] = commands[setup.launcher]
    prefixes = {
        f"PARSL_{name.upper()}_PREFIX": f"{command} {setup.launcher_options}".strip()
        for name, command in commands.items()
    }
    return prefixes | {
        "PARSL_MPI_NODELIST": hosts,
        "PARSL_NUM_NODES": str(nodes),
        "PARSL_NUM_RANKS": str(ranks),
        "PARSL_RANKS_PER_NODE": str(each),
    }
