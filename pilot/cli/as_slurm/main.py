"""Runs one stand-in. `pilot.worker.wrappers.start` comes here, from a task or from outside."""

import gc
import importlib
import io
import os
import signal
import site
import sys

from autoalloc.stand_ins import drop_stand_ins
from pilot.cli.as_slurm.arguments import Finished, Misuse, complain
from pilot.model.errors import PilotError
from pilot.worker.wrappers.calling import Call, Failure
from pilot.worker.wrappers.shares import ELSEWHERE, UNDER_SLURM

_WORKER_S = "SLURM_PQ_"
_OBJECTS_PER_COLLECTION = 100_000  # the imports make many, and no garbage


def main(call: Call) -> int:
    if call.name == "srun" and (launcher := _launcher_of_steps(call)):
        return int(importlib.import_module(launcher).main(call))
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    _take_over(call)
    try:
        code: int = importlib.import_module(f"pilot.cli.as_slurm.{call.name}").main(call)
        sys.stdout.flush()
        if call.name == "sbatch":  # it is called in loops, and has nothing to clean up
            os._exit(code)
    except Finished:
        return 0
    except (PilotError, Failure) as error:
        complain(call.name, f"error: {error}")
        return error.code if isinstance(error, Misuse | Failure) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        complain(call.name, f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return code


def _launcher_of_steps(call: Call) -> str | None:
    """The module that starts ranks within the calling task. None if srun is to submit a job."""
    environment = call.environment
    if "PQ_JOB_ID" in environment and f"{_WORKER_S}JOB" not in environment:
        # Some engines remove Slurm's variables before they call srun, and so pq's too.
        known = call.variables_of_task()
        environment |= {name: known[name] for name in known if name.startswith(_WORKER_S)}
        environment.pop(f"{_WORKER_S}GRES", None)
    if UNDER_SLURM in environment:
        return "pilot.worker.wrappers.srun"
    is_own = call.ids("SLURM_").own and ELSEWHERE in environment
    return "pilot.worker.own_srun.launcher" if is_own else None


def _take_over(call: Call) -> None:
    """Makes this process as if the caller had started `pq`."""
    os.environ.clear()
    os.environ.update(call.environment)
    drop_stand_ins(os.environ)
    if not any(each.endswith("-packages") and os.path.isdir(f"{each}/zmq") for each in sys.path):
        site.main()  # a wrapper's Python starts without the libraries that pq needs
        sys.path += filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(":"))
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="surrogateescape")
