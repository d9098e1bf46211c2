"""Refuses submitted values that are out of range."""

import re
from collections.abc import Sequence

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.model.ranges import TaskIds, check_spans
from pilot.model.script import SERIALS
from pilot.model.units import PARTS, format_size

_LEASE = re.compile("[0-9a-f]{1,64}")  # it names a folder, which the server will remove


def checked_leases(leases: Sequence[str]) -> Sequence[str]:
    if not all(map(_LEASE.fullmatch, leases)):
        raise Refused("A lease's name is malformed.")
    return leases


def check_template(template: Template) -> None:
    """Refuses values that are out of range. pq's own clients have checked them already."""
    positive = (template.ranks_per_node, template.max_parallel, template.max_per_node)
    script = template.script
    if template.interpreter and template.interpreter.lease:
        checked_leases([template.interpreter.lease])
    if (
        any(value is not None and value <= 0 for value in positive)
        or min(template.retries, template.grace or 0, template.max_restarts) < 0
        or not all(_is_in_range(each, n) for n, each in enumerate(template.requests))
        or not template.cwd.startswith("/")
        or len(template.environment) > limits.ENVIRONMENT_BYTES
        or len(template.input or b"") > limits.INPUT_BYTES
        or not 0 <= (template.umask or 0) <= 0o777
        or (script and (len(script.body) > limits.SCRIPT_BYTES or script.words < 0))
        or (script and (min(script.spread) < 0 or not script.spread.threads))
    ):
        raise Refused("The job's options are out of range.")


def _is_in_range(request: Request, place: int) -> bool:
    times = (request.time, request.min_time, *request.more_time)
    return (
        all(value is None or value > 0 for value in (request.nodes, request.cpus, *times))
        and min(request.gpus, request.mem, request.signal_lead, *request.more_mem) >= 0
        and all(amount > 0 for _, amount in request.resources)
        and len(dict(request.resources)) == len(request.resources)
        and not (request.gpus > PARTS and request.gpus % PARTS)
        and (request.time is not None or not request.more_time)
        and (request.alternative, request.counters) == (place, ())
    )


def check_spec(spec: JobSpec, template: Template) -> None:
    if spec.begin < 0 or len(spec.campaign or "") > limits.NAME_CHARACTERS:
        raise Refused("The job's options are out of range.")
    if template.interpreter and template.interpreter.lease and spec.key is not None:
        raise Refused("An executor's job cannot have a key. Its calls have them.")
    if spec.after_each and template.interpreter:
        raise Refused("Function calls cannot come --after-each.")
    if not spec.command and template.interpreter is None:
        raise Refused("The command is empty. Give a program to run.")
    if sum(map(len, spec.command)) > limits.COMMAND_BYTES:
        raise Refused(f"The command is over the limit of {format_size(limits.COMMAND_BYTES)}.")
    if len(spec.name) > limits.NAME_CHARACTERS or len(spec.key or "") > limits.NAME_CHARACTERS:
        raise Refused(f"A name or key is over the limit of {limits.NAME_CHARACTERS} characters.")
    if spec.array is not None:
        check_spans(spec.array)
        if template.script and TaskIds(spec.array).count > SERIALS:
            raise Refused(f"An array of a batch script has at most {SERIALS:,} tasks. Split it.")
    if spec.entries is not None or template.interpreter:
        if spec.array is not None or not spec.entries:
            raise Refused("The job needs either an array or at least one entry.")
        check_entries(spec.entries, template)


def check_entries(entries: Sequence[str | bytes], template: Template) -> None:
    kind, most = (bytes, limits.CALL_BYTES) if template.interpreter else (str, limits.ENTRY_BYTES)
    if set(map(type, entries)) != {kind}:
        raise Refused("The job's entries are of the wrong kind.")
    if max(map(len, entries)) > most:
        raise Refused(f"An entry or call is over the limit of {format_size(most)}. Use a file.")
