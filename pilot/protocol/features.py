"""What a peer can do, so that nobody is asked for something that it would ignore.

A reader skips the fields that it does not know. That would be wrong for an option that the user
has set. So each server and worker lists its features, and the sender checks that list first.

Every field that a job's records have gained since release 0.1.0 is a feature by itself, and a
job needs it if the field differs from its default. Other abilities are named here by hand.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from pilot.model.job import Interpreter, JobSpec, Template
from pilot.model.matching import Request
from pilot.protocol import legacy

CALLS = "function calls"
OWN_REQUEST = "attempts with a request of their own"
SHARED_ENVIRONMENTS = "templates that share an environment"
CHANGED_TIME = "a new time limit for a running task"
POOLS = "pools"
EXEC = "pq exec"
SIGNALS = "scancel and scontrol from outside a task"
LEASES = "function calls with stored values"  # see `pilot.protocol.calls`

# Every job has these without asking, so requiring them would leave older peers no work at all.
CAPTURED = ("umask", "limits", "shared_limits")
# The server alone acts on these, so any worker will do.
_OF_THE_SERVER = ("more_mem", "more_time", "counters")
_NOT_OPTIONS = {"scratch_used": "the site's scratch variables", "as_slurm": "pq as-slurm"}
_NOT_OPTIONS |= dict.fromkeys(("lease", "executor", "generation", "shares_limits"), LEASES)

_ADDED_FIELDS: dict[type, tuple[str, ...]] = {
    kind: tuple(n for n in kind._fields[legacy.FIELD_COUNTS[kind.__name__] :] if n not in CAPTURED)
    for kind in (Template, Request, Interpreter, JobSpec)
}


def _of_field(name: str) -> str:
    return _NOT_OPTIONS.get(name, f"the option {name}")


OF_OPTIONS = frozenset(_of_field(name) for names in _ADDED_FIELDS.values() for name in names)
OF_THIS_RELEASE = OF_OPTIONS.union(
    (CALLS, OWN_REQUEST, SHARED_ENVIRONMENTS, CHANGED_TIME, POOLS, EXEC, SIGNALS)
)


def options_in(value: Any) -> Iterator[str]:
    """The features of `OF_OPTIONS` that are used by the records anywhere in `value`."""
    for name in _ADDED_FIELDS.get(type(value), ()):
        if getattr(value, name) != value._field_defaults[name]:
            yield _of_field(name)
    for item in value if isinstance(value, tuple | list) else ():
        yield from options_in(item)


def needed_for(template: Template) -> frozenset[str]:
    """What a worker must be able to do to run a job's tasks."""
    return of_workers_in(template) | ({CALLS} if template.interpreter else set())


def of_workers_in(value: Any) -> frozenset[str]:
    return frozenset(options_in(value)).difference(map(_of_field, _OF_THE_SERVER))


def listed(features: Iterable[str]) -> str:
    return " or ".join(sorted(features))
