"""What /proc says about processes, and the marks that tell whose they are.

A mark is a number in the soft `RLIMIT_LOCKS`, which Linux does not enforce. Unlike a process group
or a variable, it survives `setsid`, double forks and `env -i`. Its upper half names the worker.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process
_KCMP = {"x86_64": 312, "aarch64": 272, "riscv64": 272, "ppc64le": 354}.get(os.uname().machine)
_KCMP_VM = 1
PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class Process(NamedTuple):
    pid: int
    name: bytes
    parent: int
    group: int
    cpu_time: float  # with that of the children it has waited for
    rss: int
    is_zombie: bool
    has_threads: bool  # beside its first
    faults: int  # minor page faults so far


def become_subreaper() -> None:
    """Makes orphaned descendants children of this process, instead of init."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def describe(pid: int) -> Process | None:
    head, _, tail = _read(f"/proc/{pid}/stat").rpartition(b")")
    if not head:
        return None
    fields = tail.split(None, 22)
    cpu_time = sum(map(int, fields[11:15])) / _TICKS
    has_threads = fields[17] != b"1"
    is_zombie = fields[0] in b"ZX" and not has_threads  # its other threads may live on
    parent, group, rss = int(fields[1]), int(fields[2]), int(fields[21]) * PAGE
    name, faults = head.partition(b"(")[2], int(fields[7])
    return Process(pid, name, parent, group, cpu_time, rss, is_zombie, has_threads, faults)


def is_in_our_session(pid: int) -> bool:
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:
        return False


def children(pid: int, has_threads: bool = True) -> list[int]:
    if not LISTS_CHILDREN:
        return [found.pid for found in map(describe, _all()) if found and found.parent == pid]
    parents = threads(pid) if has_threads else [pid]
    lists = (_read(f"/proc/{pid}/task/{thread}/children") for thread in parents)
    return [int(word) for listed in lists for word in listed.split()]


def latest_children(thread: int) -> list[int]:
    """Some of this process's children, among them the one that `thread` has started last."""
    if not LISTS_CHILDREN:
        return children(os.getpid())
    return list(map(int, _read(f"/proc/self/task/{thread}/children").split()[-1:]))


def is_unloaded(pid: int) -> bool:
    """Whether the process lives, and has loaded no program since it was forked."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return bool(fields) and fields[0] not in b"ZX" and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def threads_of_this_user() -> int:
    """What `ulimit -u` counts. Slow."""
    count, user = 0, os.getuid()
    for pid in _all():
        with contextlib.suppress(OSError):
            found = os.stat(f"/proc/{pid}/task")
            count += found.st_nlink - 2 if found.st_uid == user else 0
    return count


def threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def trees(roots: Iterable[int]) -> list[Process]:
    """These processes and all their descendants."""
    found, waiting = {}, list(roots)
    while waiting:
        pid = waiting.pop()
        if pid not in found and (process := describe(pid)):
            found[pid] = process
            waiting += children(pid, process.has_threads)
    return list(found.values())


def mark_of(pid: int) -> int:
    """The mark of a process, or 0 if it has none."""
    found = re.search(rb"Max file locks +(\d+)", _read(f"/proc/{pid}/limits"))
    return int(found[1]) if found else 0


def all_marked() -> Iterator[tuple[int, int]]:
    """Each marked process on this host, with its mark. Slow."""
    return ((pid, mark) for pid in _all() if (mark := mark_of(pid)))


def proportional_size(process: Process) -> int:
    """The memory of a process, with each shared page split among its users (PSS). Slow."""
    found = re.search(rb"^Pss: +(\d+)", _read(f"/proc/{process.pid}/smaps_rollup"), re.MULTILINE)
    if found:
        return int(found[1]) * 1024
    return process.rss if describe(process.pid) else 0


def uses_parents_memory(process: Process) -> bool:
    """True between `vfork` and `exec`, when /proc shows all of the parent's memory as its own."""
    if not is_unloaded(process.pid):
        return False
    pair = process.pid, process.parent
    order = ctypes.CDLL(None).syscall(_KCMP, *pair, _KCMP_VM, 0, 0) if _KCMP else -1
    if order >= 0:
        return order == 0
    # Containers may forbid that call. This is wrong only while the parent's threads allocate.
    return len({_read(f"/proc/{pid}/statm") for pid in pair}) == 1


def pin(processes: Iterable[Process], cpus: Iterable[int]) -> None:
    for process in processes:
        for thread in threads(process.pid):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cpus)


def send(pid: int, number: int) -> None:
    """Sends a signal, if the process still exists. A negative `pid` is a process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _all() -> Iterator[int]:
    try:
        return map(int, filter(str.isdecimal, os.listdir("/proc")))
    except OSError:  # no descriptor is free, so none of them could be read either
        return iter(())


def _read(path: str) -> bytes:
    """`open` would take twice as long."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        data = part = os.read(descriptor, PAGE)
        while len(part) > PAGE // 2:  # /proc fills most of a page, if it has that much to say
            data += (part := os.read(descriptor, PAGE))
        return data
    except OSError:
        return b""
    finally:
        os.close(descriptor)
