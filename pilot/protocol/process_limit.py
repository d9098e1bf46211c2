"""Whether this user may start more threads. ZeroMQ aborts the process if it cannot have its own."""

import threading
from collections.abc import Callable

NO_PROCESSES = "this user's limit on processes and threads (`ulimit -u`) is reached"


def start_thread(work: Callable[[], object]) -> threading.Thread | None:
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def has_room_for(processes: int) -> bool:
    """Whether that many could be started now. Threads count against the same limits."""
    over = threading.Event()
    started = [start_thread(over.wait) for _ in range(processes)]
    over.set()
    for thread in filter(None, started):
        thread.join()
    return all(started)
