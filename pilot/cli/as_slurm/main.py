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


def main(call: Call) -> int:
    if call.name == "srun" and (launcher := _launcher_of_steps(call)):
        return int(importlib.import_module(launcher).main(call))
    _take_over(call)
    try:
        gc.disable()  # the imports make many objects, and no garbage
        module = importlib.import_module(f"pilot.cli.as_slurm.{call.name}")
        gc.freeze()
        gc.enable()
        code: int = module.main(call)
        sys.stdout.flush()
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
