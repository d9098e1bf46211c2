"""What a task asks its worker about itself, through the wrappers."""

import json
import os
import signal
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from autoalloc.backends.system import Period
from pilot.model.errors import Refused
from pilot.model.job import DISCARD, Template
from pilot.model.script import TO_SHELL
from pilot.model.values import signal_number
from pilot.output import paths
from pilot.protocol import messages as m
from pilot.worker.io.event_loop import Timers
from pilot.worker.process import procfs
from pilot.worker.process.memory_kills import make_likelier_victim
from pilot.worker.task.interfaces import OnOutput, OnTrouble
from pilot.worker.task.output_files import path_for

_RANK_DELAYS = (0.03, 0.3, 3.0)  # a rank's /proc files are root's until it has started its program


class OwnRequests(NamedTuple):
    run: m.Run
    template: Template
    cwd: str
    period: Period
    loop: Timers
    on_trouble: OnTrouble
    on_output: OnOutput
    send_signal: Callable[[int, str], object]
    steps: Counter[str]  # how many were asked for with ranks `here` or `elsewhere`, or have `begun`
    variables: Mapping[bytes, bytes]
    addresses: Sequence[str]  # at which other nodes reach this one

    def carry_out(self, request: str) -> str:
        """Returns the answer, or raises `Refused`."""
        match request.split(" ", 2):
            case ["cancel"]:
                self.on_trouble(m.CANCELED, None)
            case ["requeue"] if self.template.max_restarts:
                self.on_trouble(m.REQUEUED, None)
            case ["requeue"]:
                raise Refused("the job may not run twice, by its --no-requeue or --max-restarts 0.")
            case ["signal", name, to] if (number := signal_number(name)) != signal.SIGSTOP:
                if len(self.run.nodes) > 1 and (to != TO_SHELL or self.run.node_rank):
                    raise Refused(
                        "pq cannot pass a signal to other nodes. Send it to srun instead."
                    )
                self.send_signal(number, to)
            case ["rank", pid, warning] if pid.isdecimal():
                self._rank_starts(int(pid), warning)
            case ["step", ("here" | "elsewhere" | "begun") as kind]:
                self.steps[kind] += 1
            case ["step", "own"]:  # one that pq's own srun starts
                self.steps["own"] += 1
                return json.dumps([self.steps["own"] - 1, self.addresses])
            case ["variables"]:
                pairs = (map(os.fsdecode, pair) for pair in self.variables.items())
                return json.dumps({n: v for n, v in pairs if n.startswith(("SLURM_PQ_", "PQ_"))})
            case ["describe"]:
                return json.dumps(self._description())
            case _:
                raise Refused(f"the worker cannot do '{request}'.")
        return ""

    def _rank_starts(self, pid: int, warning: str) -> None:
        if warning:
            self.on_output(paths.STDERR, os.fsencode(warning))
        for delay in _RANK_DELAYS:
            self.loop.after(delay, partial(self._make_likelier_victim, pid, procfs.mark_of(pid)))

    def _make_likelier_victim(self, pid: int, mark: int) -> None:
        for process in procfs.trees([pid]) if procfs.mark_of(pid) == mark else ():
            make_likelier_victim(process.pid, bool(self.template.request.mem))

    def _description(self) -> dict[str, object]:
        """What `scontrol show job` says of a job."""
        run, template, script = self.run, self.template, self.template.script
        command = script and script.path and os.path.normpath(os.path.join(self.cwd, script.path))
        return {
            **{"name": run.name, "cwd": self.cwd, **self.period._asdict()},
            **{"requeue": template.max_restarts > 0, "restarts": run.attempt - 1},
            **{"nodes": len(run.nodes) or 1, "cpus": sum(n.cpus for n in run.nodes) or run.cpus},
            **{"script": command or "(null)", "body": os.fsdecode(script.body) if script else ""},
            "mem": template.request.mem,
            "stdin": self._path(template.stdin or DISCARD),
            "stdout": self._path(template.stdout or paths.default_pattern(paths.STDOUT)),
            "stderr": self._path(template.stderr or paths.default_pattern(paths.STDERR)),
        }

    def _path(self, pattern: str) -> str:
        return os.devnull if pattern == DISCARD else path_for(pattern, self.cwd, self.run)
