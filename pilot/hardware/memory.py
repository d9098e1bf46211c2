"""The memory that this process and its children may use."""

import contextlib
import os
from collections.abc import Iterator


def total() -> int:
    """The machine's memory in bytes, or the lowest limit of a control group around this process."""
    return limit() or _physical()


def limit() -> int | None:
    """The lowest limit of a control group around this process, if one is below the machine's."""
    return min((size for size, _ in _limits()), default=None)


def limiting_group() -> str | None:
    """The folder of the outermost group with that limit, such as the batch job's."""
    return min(_limits(), key=lambda found: found[0], default=(0, None))[1]


def _physical() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _limits() -> Iterator[tuple[int, str]]:
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # or it says "max"
            if (size := int(file.read())) < _physical():
                yield size, os.path.dirname(path)


def _limit_files() -> Iterator[str]:
    try:
        with open("/proc/self/cgroup", errors="surrogateescape") as file:
            lines = file.read().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, name = "/sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            root, name = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        if f"{group}/".startswith(f"{(top := _mounted_group(root))}/"):
            group = group.removeprefix(top)
        parts = group.rstrip("/").split("/")
        for depth in range(len(parts)):
            yield f"{root}{'/'.join(parts[: depth + 1])}/{name}"


def _mounted_group(folder: str) -> str:
    """The group that the folder shows, which in a container need not be the topmost."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as file:
        groups = [fields[3] for fields in map(str.split, file) if fields[4] == folder]
        return groups[-1].rstrip("/") if groups else ""
    return ""
