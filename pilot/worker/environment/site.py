"""What the site added to the environment of the batch job that the worker runs in."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.environment import GPU_VARIABLES
from autoalloc.backends.scratch import SCRATCH_VARIABLES
from autoalloc.backends.system import BatchSystem
from pilot.worker.environment.setup_diff import Changes, apply_changes, find_changes, is_list

# These describe the whole allocation, or the step that the worker runs in.
_NOT_FOR_TASKS = re.compile(r"(PQ|PMI|PMIX(?!_MCA)|OMPI_COMM_WORLD)_.*|OMP_NUM_THREADS")
# Tickets and the keys of interconnects, which hold only on the host that they were made for.
_HOST_BOUND = re.compile(r"KRB5CCNAME|SLINGSHOT_.*|OMPI_MCA_orte_precondition_transports")
_SHARED_TMP = "/tmp"


class Site(NamedTuple):
    changes: Changes
    scratch: Mapping[str, str]  # the variables among them that name a scratch folder
    # These yield to the submitter's own value.
    defaults: Mapping[str, str]
    # Of a worker started by hand: a submitter who has the same value set it, and not the site.
    is_guessed: bool = False

    def apply(self, environment: dict[str, str]) -> dict[str, str]:
        """Adds the site's variables. Returns those that it set outright, as opposed to extended."""
        own = {
            name
            for name, (_, value) in self.changes.items()
            if environment.get(name) == value and self.is_guessed
        } | (self.defaults.keys() & environment.keys())
        changes = {name: change for name, change in self.changes.items() if name not in own}
        apply_changes(changes, environment)
        return {
            name: value
            for name, (before, value) in changes.items()
            if value is not None and not is_list(name, before or "", value)
        }


def find_site(
    system: BatchSystem | None,
    batch_id: str,
    job: Mapping[str, str],
    submitted: Mapping[str, str] | None,
    more_scratch: Sequence[str] = (),
) -> Site:
    """`job` is the batch job's environment, and `submitted` the one that it was submitted with.

    Without that, only the kinds of variables that sites are known to set are taken for theirs.
    """
    names = {*SCRATCH_VARIABLES, *more_scratch} if system else set(more_scratch)
    prefixes = system.variables.job_prefixes if system else ()
    is_guessed = submitted is None
    if submitted is None:
        submitted = {
            name: value
            for name, value in job.items()
            if not (name in names or name.startswith(prefixes))
            and not (system and _HOST_BOUND.fullmatch(name))
        }
    changes = {
        name: change
        for name, change in find_changes(submitted, job).items()
        if change[1] is not None
        and not (name in GPU_VARIABLES or _NOT_FOR_TASKS.fullmatch(name))
        and not (
            system and re.fullmatch(rf"({system.variables.own})(=.*)?", f"{name}={change[1]}", re.S)
        )
        and not (name.endswith("_NUM_THREADS") and change[1] != "1")  # it counts the job's CPUs
    }
    scratch = {name: job[name] for name in sorted(names & changes.keys()) if job[name][:1] == "/"}
    defaults = {}
    if scratch.get("TMPDIR") == _SHARED_TMP:  # Slurm's default, whatever the site
        defaults["TMPDIR"] = _SHARED_TMP
        if not _is_job_s_own(_SHARED_TMP, batch_id):
            del scratch["TMPDIR"]
    return Site(changes, scratch, defaults, is_guessed)


def _is_job_s_own(folder: str, batch_id: str) -> bool:
    """Whether the site has mounted a folder of the job's own there."""
    with open("/proc/self/mountinfo", errors="replace") as file:
        roots = [fields[3] for fields in map(str.split, file) if fields[4] == folder]
    return any(batch_id in re.split(r"\D+", root) for root in roots[-1:] if batch_id)
