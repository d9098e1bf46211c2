"""Puts pq's wrappers in front of a batch system's commands; see `pilot.worker.wrappers`."""

import os
import shlex
import sys
from collections.abc import Collection, Mapping

from pilot.model.own_variables import BASH_ENV_FILE, USER_S_BASH_ENV, without_pq_s
from pilot.worker.process.spawn import which
from pilot.worker.wrappers.calling import PROGRAMS

# bash finds these as functions too, which outlast a login file or module that resets PATH.
_FUNCTIONS = {
    "slurm": ("scancel", "scontrol", "squeue"),
    "pbs": ("qdel", "qrerun"),
    "pals": ("mpiexec",),
}
_PALS = ("/opt/cray/pals", "/opt/cray/pe/pals")
_BASH_ENV = f"{PROGRAMS}/{BASH_ENV_FILE}"
_WATCHED_COMMANDS = 2000
# Patterns for the real launchers. Those for srun must not match the wrapper in worker/bin.
_SRUNS = ("/bin/srun", "/usr/bin/srun", "*[!r]/bin/srun")


def for_wrappers(
    systems: Collection[str],
    worker: Mapping[str, str],
    task: Mapping[str, str],
    has_srun: bool,
    as_slurm: bool = False,
) -> tuple[dict[str, str], str]:
    """The variables for a task that sees these batch systems, and a prelude for its script."""
    kinds = [*systems, *(["pals"] if "pbs" in systems and any(map(os.path.isdir, _PALS)) else [])]
    programs = {name: f"{PROGRAMS}/{kind}/{name}" for kind in kinds for name in _FUNCTIONS[kind]}
    found, path = {"PQ_WORKER_PATH": worker.get("PATH", "")}, task.get("PATH", os.defpath)
    search = ":".join(
        each
        for each in f"{path}:{found['PQ_WORKER_PATH']}".split(":")
        if "/pilot/worker/bin" not in each
    )
    real = which("srun", search) if "slurm" in systems else None
    if real or as_slurm:
        programs["srun"] = f"{PROGRAMS}/srun"
    if as_slurm:  # or a login file could send further jobs to the real Slurm
        programs |= {name: f"{PROGRAMS}/slurm/{name}" for name in ("sbatch", "sacct", "sinfo")}
    if real and has_srun:  # Slurm passes on the variables that start so, even under --export=NONE
        found |= {"SLURM_PQ_SRUN": real, "SLURM_PQ_PYTHON": sys.executable}
        found["SLURM_PQ_LIBRARIES"] = worker.get("LD_LIBRARY_PATH", "")
    folders = ":".join(dict.fromkeys(map(os.path.dirname, programs.values())))
    launchers = [*_SRUNS, *filter(None, [real])] if real or as_slurm else []
    launchers += [f"{folder}/*/mpiexec" for folder in _PALS if "pals" in kinds]
    found |= {"PATH": f"{folders}:{path}", "PQ_WRAPPERS": folders}
    found |= {"PQ_LAUNCHERS": ":".join(launchers), "BASH_ENV": _BASH_ENV}
    found[USER_S_BASH_ENV] = without_pq_s(task).get("BASH_ENV", "")
    calls = {name: f'{{ {shlex.quote(program)} "$@"; }}' for name, program in programs.items()}
    found |= {f"BASH_FUNC_{name}%%": f"() {call}" for name, call in calls.items()}
    return found, _prelude(shlex.quote(folders), real, calls.get("srun", ""))


def _prelude(folders: str, real_srun: str | None, call_srun: str) -> str:
    """One line of code for a task's own shell, which runs it after its login files."""
    keep_first = f"case ${{PATH-}} in {folders}:*) ;; *) PATH={folders}:${{PATH-}};; esac"
    # `timeout srun` and its like search a PATH that the script may have changed. The trap slows
    # each command down, and -v would print it, so it serves only the start of a script.
    stop = f"[[ $((++_pq_commands)) -lt {_WATCHED_COMMANDS} && $- != *v* ]] || trap - DEBUG"
    in_bash = [
        f"{USER_S_BASH_ENV}= . {shlex.quote(_BASH_ENV)}",  # login files may have named another
        "_pq_commands=0",
    ]
    if real_srun and real_srun.isascii() and shlex.quote(real_srun) == real_srun:
        # Outside its POSIX mode, bash lets a function stand in for a path.
        in_bash.append(f"eval {shlex.quote(f'function {real_srun} {call_srun}')}")
    in_bash.append(f"trap {shlex.quote(f'{{ {keep_first}; {stop}; }} 2>/dev/null')} DEBUG")
    code = "; ".join(in_bash)
    return f"{keep_first}; case ${{BASH-}}:${{SHELLOPTS-}} in :*|*posix*) ;; *) {code};; esac; "
