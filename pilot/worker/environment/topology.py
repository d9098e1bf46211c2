"""Shows launchers only a task's own CPUs, so that their binding options stay within them.

Open MPI and MPICH ask hwloc what the node has, and ignore the affinity that they inherit. hwloc
reads /sys below `HWLOC_FSROOT`, so a task gets a root of links in which the other CPUs are missing.
"""

import itertools
import os
import shutil

_CPUS = "sys/devices/system/cpu"
# Not /sys/fs, whose control groups would name the allocation's CPUs, nor /sys/bus/cpu.
_LINKED = (
    *("proc", "dev", "run", "var", "sys/class", "sys/firmware", "sys/kernel", "sys/module"),
    *("sys/bus/pci", "sys/devices/virtual", "sys/devices/system/node"),
)
_REMEMBERED = 512
VARIABLES = ("HWLOC_FSROOT", "HWLOC_THISSYSTEM", "HWLOC_COMPONENTS")


class Topologies:
    def __init__(self, scratch: str, source: str = "") -> None:
        """`source` is where /sys is."""
        self._folder, self._source = f"{scratch}/hwloc", source
        self._roots: dict[tuple[int, ...], str] = {}
        self._numbers = itertools.count()
        self._all = os.cpu_count()

    def variables(self, cpus: tuple[int, ...]) -> dict[str, str]:
        """For a task that has just taken `cpus`. May raise `OSError`."""
        if len(cpus) == self._all:
            return {}
        root = self._roots.get(cpus) or self._make(cpus)
        # The x86 component would find the other CPUs by itself.
        return dict(zip(VARIABLES, (root, "1", "-x86"), strict=True))

    def _make(self, cpus: tuple[int, ...]) -> str:
        if len(self._roots) >= _REMEMBERED:  # no running task has any of these CPUs
            for other in [each for each in list(self._roots) if not set(each).isdisjoint(cpus)]:
                if old := self._roots.pop(other, None):  # another thread may have been quicker
                    shutil.rmtree(old, ignore_errors=True)
        root = f"{self._folder}/{next(self._numbers)}"
        os.makedirs(f"{root}/{_CPUS}")
        os.mkdir(f"{root}/sys/bus")
        for path in (*_LINKED, *(f"{_CPUS}/cpu{cpu}" for cpu in cpus)):
            os.symlink(f"{self._source}/{path}", f"{root}/{path}")
        with open(f"{root}/{_CPUS}/online", "w") as file:
            file.write(f"{','.join(map(str, sorted(cpus)))}\n")
        self._roots[cpus] = root
        return root
