"""The submitter's environment, less what belongs to this host, its batch job or its pq task."""

import os
from collections.abc import Collection, Mapping

from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.own_variables import without_pq_s

_MINIMAL = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "LC_ALL", "TZ", "PQ_DIR")
# What `module` needs, with Lmod or Environment Modules, apart from the record of what is loaded.
_OF_MODULES = (
    *(f"BASH_FUNC_{name}{end}" for name in ("module", "ml", "_module_raw") for end in ("%%", "()")),
    *("MODULEPATH", "MODULESHOME", "MODULES_CMD", "LMOD_CMD", "LMOD_DIR", "LMOD_PKG"),
)
_LOGIN_SECONDS = 60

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


def default_campaign() -> dict[str, str]:
    """The option that `$PQ_CAMPAIGN` stands for, as read."""
    name = os.environ.get("PQ_CAMPAIGN")
    try:
        return {"campaign": values.campaign(name)} if name else {}
    except Refused as error:
        raise Refused(f"$PQ_CAMPAIGN: {error}") from None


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
        for name, value in without_pq_s(environ).items()
        if name not in _OF_THE_HOST and not name.startswith(_HOST_PREFIXES)
    }
    if any(name.endswith(_JOB_ID_ENDINGS) for name in environ):
        from autoalloc.backends.environment import for_submitted_task

        kept = for_submitted_task(kept)
    if clean:
        kept = {name: kept[name] for name in (*_MINIMAL, *_OF_MODULES) if name in kept}
    joined = "\0".join(f"{name}={value}" for name, value in sorted(kept.items()))
    return joined.encode(errors="surrogateescape")


def capture_some(folder: str, names: Collection[str] | None, login: bool) -> bytes:
    """Those of this process's variables that `names` lists, or all, over those of a `login`.

    Like sbatch, this always keeps Slurm's own settings.
    """
    own = {
        name: value
        for name, value in os.environ.items()
        if names is None or name in names or name.startswith("SLURM_")
    }
    return capture((_of_a_login() if login else {}) | own | {"PQ_DIR": folder})


def _of_a_login() -> dict[str, str]:
    import pwd
    import subprocess

    user, start = pwd.getpwuid(os.getuid()), os.urandom(8).hex()
    shell = user.pw_shell or "/bin/sh"
    basics = {"HOME": os.environ.get("HOME", user.pw_dir), "SHELL": shell, "PATH": os.defpath}
    try:
        # A hyphen before its name makes any shell a login shell. Its files may print things.
        printed = subprocess.run(
            [f"-{os.path.basename(shell)}", "-c", f"echo {start}; /usr/bin/env -0"],
            executable=shell,
            env=basics | dict.fromkeys(("USER", "LOGNAME"), user.pw_name),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGIN_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        printed = b""
    entries = os.fsdecode(printed).partition(f"{start}\n")[2].split("\0")[:-1]
    if not entries:
        raise Refused(
            f"The script asks for a fresh login's variables, and `{shell} -l -c env` gives none. "
            "Check your login files, or use --export=ALL."
        )
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
