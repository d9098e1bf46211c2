"""Tells the user of a debugger when the kernel's Yama module will not let it attach."""

import os
from collections.abc import Sequence

_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
_TRACERS = ("gdb", "cuda-gdb", "rocgdb", "lldb", "py-spy", "strace", "ltrace", "gstack", "pstack")


def ptrace_note(command: Sequence[str], scope_file: str = _SCOPE) -> str | None:
    if not command or (program := os.path.basename(command[0])) not in _TRACERS:
        return None
    try:
        with open(scope_file) as file:
            scope = int(file.read())
    except (OSError, ValueError):
        return None
    if not scope:
        return None
    setting = f"kernel.yama.ptrace_scope is {scope} on {os.uname().nodename}"
    if scope > 1:
        return f"{setting}, so {program} cannot attach. Only the site can change that."
    return (
        f"{setting}, so {program} can attach only to a process that has allowed it with "
        f"prctl(PR_SET_PTRACER). Otherwise start the program under {program}, with `pq run --pty`."
    )
