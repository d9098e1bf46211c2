"""Which calls may run in the same warm process.

An executor has a job for each set of options. Those jobs share processes, unless they differ in
something that a process is started with. Two executors never share one, since a module that it has
imported may have been edited between them.
"""

from functools import lru_cache
from typing import NamedTuple

from pilot.model.job import Template
from pilot.protocol import messages as m
from pilot.protocol.calls import Packed

# No process depends on these. A field that is added later counts as one that it does depend on.
_OF_THE_JOB = (
    *("priority", "retries", "max_restarts", "max_parallel", "max_per_node", "max_fails"),
    *("stdout", "stderr", "signal", "alternatives"),
)
_OF_THE_PLACEMENT = (
    *("time", "min_time", "signal_lead", "more_mem", "more_time"),
    *("tags", "not_tags", "resources", "counters"),
)


class Startup(NamedTuple):
    """What a process is started with. Calls for which it is equal may share the process."""

    template: Template
    job: int | None  # set if no other job may share it
    name: str | None  # the job's, where a batch system's variable holds it
    cpus: int
    gpus: tuple[str, ...]
    alloc: str | None

    @classmethod
    def of(cls, run: m.Run, template: Template, in_batch_job: bool) -> "Startup":
        assert template.interpreter
        is_shared = template.interpreter.executor and not template.stdin
        job, name = None if is_shared else run.job, run.name if in_batch_job else None
        return cls(_essentials(template), job, name, run.cpus, run.gpus, run.alloc)

    def __hash__(self) -> int:
        """Without the template, which is slow to hash. Few processes are idle at a time."""
        return hash(self[1:])

    def is_replaced_by(self, other: "Startup") -> bool:
        """True if the executor has asked for fresh processes between this and `other`."""
        own, theirs = self.template.interpreter, other.template.interpreter
        assert own and theirs
        return own.executor == theirs.executor and own.generation < theirs.generation


@lru_cache(maxsize=1024)
def _essentials(template: Template) -> Template:
    interpreter, request = template.interpreter, template.request
    assert interpreter
    if interpreter.initializer:  # each job may store its large values under a lease of its own
        call = Packed.read(interpreter.initializer)
        values = tuple(value._replace(lease="") for value in call.values)
        interpreter = interpreter._replace(initializer=call._replace(values=values).to_bytes())
    return template._replace(
        request=request._replace(**{n: request._field_defaults[n] for n in _OF_THE_PLACEMENT}),
        interpreter=interpreter._replace(lease=""),
        **{name: template._field_defaults[name] for name in _OF_THE_JOB},
    )
