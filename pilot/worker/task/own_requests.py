"""What a task asks its worker about itself, through the wrappers of scancel and its like."""

import json
import os
import signal
from collections.abc import Callable
from typing import Any

from pilot.model.errors import Refused
from pilot.model.job import DISCARD, Template
from pilot.model.values import signal_number
from pilot.output import paths
from pilot.protocol import messages as m


def carry_out(
    request: str,
    template: Template,
    end: Callable[[str, str | None], object],
    send: Callable[[int, str], object],
    describe: Callable[[], dict[str, Any]],
) -> str:
    """The answer to `cancel`, `requeue`, `describe` or `signal NAME TO`. May raise `Refused`."""
    match request.split():
        case ["cancel"]:
            end(m.CANCELED, None)
        case ["requeue"] if template.max_restarts:
            end(m.REQUEUED, None)
        case ["requeue"]:
            raise Refused("the job may not run twice, by its --no-requeue or --max-restarts 0.")
        case ["signal", name, to] if (number := signal_number(name)) != signal.SIGSTOP:
            send(number, to)
        case ["describe"]:
            return json.dumps(describe())
        case _:
            raise Refused(f"the worker cannot do '{request}'.")
    return ""


def description(
    run: m.Run, template: Template, cwd: str, host: str, start: float, end: float | None
) -> dict[str, Any]:
    """What `scontrol show job` says of a job."""

    def path(pattern: str | None) -> str:
        if pattern in (None, DISCARD):
            return os.devnull
        return paths.plain_path(pattern or "", cwd, run.job, run.task, run.attempt, run.name, host)

    script = template.script
    return {
        **{"name": run.name, "start": start, "end": end, "cwd": cwd},
        **{"requeue": template.max_restarts > 0, "restarts": run.attempt - 1},
        **{"nodes": len(run.nodes) or 1, "cpus": sum(n.cpus for n in run.nodes) or run.cpus},
        "script": os.path.normpath(os.path.join(cwd, script.path))
        if script and script.path
        else "(null)",
        "body": os.fsdecode(script.body) if script else "",
        "stdin": path(template.stdin),
        "stdout": path(template.stdout or paths.default_pattern(paths.STDOUT)),
        "stderr": path(template.stderr or paths.default_pattern(paths.STDERR)),
    }
