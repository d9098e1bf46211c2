"""The submitter's environment, less what belongs to this host, its batch job or its pq task."""

import os
from collections.abc import Mapping

_MINIMAL = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "LC_ALL", "TZ", "PQ_DIR")

_OF_THE_HOST = frozenset((
    "HOST", "HOSTNAME", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "DBUS_SESSION_BUS_ADDRESS",
    "XDG_RUNTIME_DIR", "TMUX", "TMUX_PANE", "STY", "WINDOW", "GPG_TTY", "SHLVL", "OLDPWD", "PWD",
    "_", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "SSH_AUTH_SOCK", "SSH_AGENT_PID", "SSH_CLIENT",
    "SSH_CONNECTION", "SSH_TTY",
))  # fmt: skip
_HOST_PREFIXES = ("XDG_SESSION_",)

_OF_A_JOB = frozenset(("TMPDIR", "ENVIRONMENT", "NCPUS", "MASTER_ADDR", "MASTER_PORT"))
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "PBS_", "PQ_", "PET_", "PMI_", "PMIX_", "OMPI_COMM_WORLD_")
# These describe the site or the user's choices, wherever they are set.
_SETTINGS = frozenset((
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_MPI_TYPE", "SLURM_TIME_FORMAT", "PBS_CONF_FILE",
    "PBS_DEFAULT", "PBS_EXEC", "PBS_HOME", "PBS_SERVER", "PQ_DIR", "PQ_HOST",
))  # fmt: skip

_captured: dict[tuple[str, bool], tuple[dict[bytes, bytes], bytes]] = {}


def capture_own(folder: str, clean: bool) -> bytes:
    """This process's, with `PQ_DIR` set so that a task reaches the server that runs it."""
    # Reading `os.environ` decodes every variable, which takes longer than the rest of a submit.
    undecoded = getattr(os.environ, "_data", None)
    known = _captured.get((folder, clean))
    if known and known[0] == undecoded:
        return known[1]
    before = dict(undecoded or {})
    found = capture(os.environ | {"PQ_DIR": folder}, clean)
    _captured[folder, clean] = before, found
    return found


def capture(environ: Mapping[str, str], clean: bool = False) -> bytes:
    """As `Template.environment` holds it."""
    kept = {
        name: value
        for name, value in environ.items()
        if name not in _OF_THE_HOST and not name.startswith(_HOST_PREFIXES)
    }
    if any(name in environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "PQ_JOB_ID")):
        kept = {name: value for name, value in kept.items() if not _is_of_a_job(name)}
    if "PBS_JOBID" in environ and environ.get("OMP_NUM_THREADS") == environ.get("NCPUS"):
        kept.pop("OMP_NUM_THREADS", None)  # PBS's, for all of the job's CPUs on that node
    if "PQ_JOB_ID" in environ and environ.get("OMP_NUM_THREADS") == _cpus_per_rank(environ):
        kept.pop("OMP_NUM_THREADS", None)  # pq's, for the task that submits
    if clean:
        kept = {name: kept[name] for name in _MINIMAL if name in kept}
    joined = "\0".join(f"{name}={value}" for name, value in sorted(kept.items()))
    return joined.encode(errors="surrogateescape")


def _cpus_per_rank(environ: Mapping[str, str]) -> str | None:
    try:
        cpus = int(environ["PQ_CPUS"]) * int(environ["PQ_NUM_NODES"])
        return str(max(cpus // int(environ["PQ_NUM_RANKS"]), 1))
    except (KeyError, ValueError, ZeroDivisionError):
        return None


def _is_of_a_job(name: str) -> bool:
    return name not in _SETTINGS and (name in _OF_A_JOB or name.startswith(_JOB_PREFIXES))
