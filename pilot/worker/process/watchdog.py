"""The worker's parent. Whichever of the two is killed, the other ends all tasks."""

import contextlib
import errno
import os
import select
import signal
import time
import traceback
from collections.abc import Callable, Collection, Iterator

from pilot.worker.io.log import log
from pilot.worker.process import procfs
from pilot.worker.wrappers.calling import MARK_BITS

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_KILL_PATIENCE = 60.0
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_EXIT_SHORTAGE = 75  # a node script is patient with this one


def run_with_watchdog(work: Callable[[int], int], mark_prefix: int, grace: float) -> int:
    """Runs `work` in a child, and returns its exit code once no descendant is left.

    `work` gets a descriptor that becomes readable when this process is gone. It starts with the
    ending signals blocked. `mark_prefix` is the upper half of the marks that it gives its tasks.
    """
    # As under nohup, a hang-up that is being ignored stays so.
    forwarded = [n for n in ENDING_SIGNALS if n != signal.SIGHUP or not _is_ignored(n)]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    procfs.become_subreaper()
    lifeline, held = os.pipe()
    worker = _fork_when_possible(forwarded)
    if worker is None:
        return 0
    if not worker:
        os.close(held)
        os._exit(_work_in_child(work, lifeline))
    for number in forwarded:
        signal.signal(number, lambda number, _: procfs.send(worker, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    for number in forwarded:
        signal.signal(number, signal.SIG_IGN)
    if code < 0:
        log(f"Killed by signal {-code}. Ending its tasks.")
    end_leftovers([mark_prefix] if code else [], grace)
    return code if code >= 0 else 128 - code


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Lets an ending signal exit the worker at once. For waits before any task has started."""
    for number in ENDING_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)
    yield
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)


def pause(seconds: float) -> None:
    """Unlike `time.sleep`, it also works under libfaketime, which is how skew is tried out."""
    select.select((), (), (), seconds)


def _fork_when_possible(ending: Collection[int]) -> int | None:
    """Waits at a process limit. None if an ending signal comes first."""
    has_said = False
    while True:
        try:
            return os.fork()
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
            if not has_said:
                log(f"Cannot start a process: {error.strerror}. Waiting until that passes.")
                has_said = True
        if signal.sigtimedwait(ending, 1):
            return None


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


def _work_in_child(work: Callable[[int], int], lifeline: int) -> int:
    try:
        os.setpgid(0, 0)  # so that killing one process group cannot take both
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # and it may still write to the terminal
        procfs.become_subreaper()
        return work(lifeline)
    except BaseException as error:
        if getattr(error, "errno", None) in _SHORTAGES or "can't start new thread" in str(error):
            log(f"Stopped by a shortage on this node: {error}.")
            return _EXIT_SHORTAGE
        log(f"Stopped by a fault in pq. Please report it:\n{traceback.format_exc()}")
        return 1


def end_leftovers(mark_prefixes: Collection[int], grace: float) -> None:
    """Ends this process's descendants, and whatever has the marks of these workers."""
    terminated: set[int] = set()
    began = time.monotonic()
    while left := _leftovers(mark_prefixes):
        waited = time.monotonic() - began
        if waited > grace + _KILL_PATIENCE:
            log(f"These processes outlive SIGKILL: {' '.join(str(each.pid) for each in left)}.")
            return
        if waited > grace:
            for process in left:
                procfs.send(process.pid, signal.SIGKILL)
        for group in {process.group for process in left} - terminated - {os.getpgrp()}:
            terminated.add(group)
            procfs.send(-group, signal.SIGTERM)
            procfs.send(-group, signal.SIGCONT)
        pause(0.05)


def _leftovers(mark_prefixes: Collection[int]) -> list[procfs.Process]:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    ours = procfs.children(os.getpid())
    marked = procfs.all_marked() if mark_prefixes else ()  # srun's ranks are Slurm's children
    steps = [pid for pid, mark in marked if mark >> MARK_BITS in mark_prefixes]
    found = procfs.trees([*ours, *steps])
    return [process for process in found if process.pid in ours or not process.is_zombie]
