"""What MPI launchers run instead of ssh: `pq-agent [OPTIONS] HOST COMMAND...`.

It hands the command to this node's worker, and exits with the command's code. One agent runs for
each node of a task, so it imports next to nothing.

Running workers of earlier releases start this file by its path, so its place, its arguments and
what it says to the worker must not change.
"""

import os
import signal
import socket
import sys

_FAILED = 255  # as ssh
_OPTIONS_WITH_VALUE = ("-o", "-l", "-p", "-i", "-F")
_WATCHER = "PQ_AGENT_WATCHER"  # a descriptor from `bin/pq-agent`
_NOT_PASSED_ON = ("LD_LIBRARY_PATH=", f"{_WATCHER}=")


def main(libraries: str, words: list[str]) -> int:
    """`libraries` is the launcher's `LD_LIBRARY_PATH=...`, which `bin/pq-agent` has replaced."""
    while words and words[0].startswith("-"):
        del words[: 2 if words[0] in _OPTIONS_WITH_VALUE else 1]
    if len(words) < 2:
        print("usage: pq-agent HOST COMMAND...", file=sys.stderr)
        return _FAILED
    host = words[0].rpartition("@")[2]
    with open("/proc/self/environ", "rb") as file:  # Python has changed `os.environ`'s locale
        variables = os.fsdecode(file.read()).split("\0")
    kept = (variable for variable in variables if not variable.startswith(_NOT_PASSED_ON))
    code, environment, own = " ".join(words[1:]), [*kept, libraries], os.uname().nodename
    if host != own and host.partition(".")[0] == own.partition(".")[0]:
        # MPICH does not know its own node by its full name, as PBS's node file gives it.
        _dismiss_watcher()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # which Python ignores
        pairs = (variable.partition("=") for variable in environment)
        os.execve("/bin/bash", ["bash", "-p", "-c", code], {n: v for n, _, v in pairs if n})
    # A task's --signal reaches its whole process group, and must not end the agent.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    fields = [host, code, os.getcwd(), *environment]
    try:
        with socket.socket(socket.AF_UNIX) as worker:
            worker.connect(f"\0{os.environ.get('PQ_AGENT')}")
            worker.sendall(b"\0".join(map(os.fsencode, fields)))
            worker.shutdown(socket.SHUT_WR)
            _dismiss_watcher()
            answer = worker.makefile("rb").read()
    except OSError as error:
        cause = f"this node's worker does not answer at $PQ_AGENT ({error.strerror})"
        answer = os.fsencode(f"{_FAILED} Cannot start anything on {host}: {cause}.")
    status, _, message = answer.decode(errors="replace").partition(" ")
    if message or not status:
        print(f"pq: {message or f'Cannot start anything on {host}.'}", file=sys.stderr)
    return int(status or _FAILED)


def _dismiss_watcher() -> None:
    """Until then, it ends the launcher if this process ends."""
    try:
        watcher = int(os.environ[_WATCHER])
        os.write(watcher, b"\n")
        os.close(watcher)
    except (KeyError, OSError):
        return


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
