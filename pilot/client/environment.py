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
# Every job has its id in a variable that ends so. Outside one, a submit loads no batch system.
_JOB_ID_ENDINGS = ("JOB_ID", "JOBID")

_captured: dict[tuple[str, bool], tuple[dict[bytes, bytes], bytes]] = {}


def capture_own(folder: str, clean: bool) -> bytes:
    """This process's environment, with `PQ_DIR` set so that tasks reach their own server."""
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
    """What a task gets of `environ`, encoded for `Template.environment`."""
    kept = {
        name: value
        for name, value in environ.items()
        if name not in _OF_THE_HOST and not name.startswith(_HOST_PREFIXES)
    }
    if any(name.endswith(_JOB_ID_ENDINGS) for name in environ):
        from autoalloc.backends.environment import for_submitted_task

        kept = for_submitted_task(kept)
    if "PQ_JOB_ID" in environ and environ.get("OMP_NUM_THREADS") == _cpus_per_rank(environ):
        kept.pop("OMP_NUM_THREADS", None)  # pq set it for the task that submits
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
