"""Shared memory is counted again when it may have changed, although no time is allowed for that."""

import subprocess
import sys

import pytest

from pilot.worker.process import procfs
from pilot.worker.process.memory_size import MemorySize

MB = 1 << 20
# Its three children each do as told, and then say so.
FAMILY = f"""
import mmap, os, sys, time
held = mmap.mmap(-1, 60 * {MB}, mmap.MAP_PRIVATE)
def write():
    held[::4096] = b"x" * (len(held) // 4096)
write()
orders, give = os.pipe()
for _ in range(3):
    if not os.fork():
        {{b"w": write, b"f": held.close}}[os.read(orders, 1)]()
        print(flush=True)
        time.sleep(999)
print(flush=True)
os.write(give, sys.stdin.readline().strip().encode())
time.sleep(999)
"""


@pytest.fixture
def family():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FAMILY], **pipes, start_new_session=True) as top:
        try:
            top.stdout.readline()
            yield top
        finally:
            procfs.send(-top.pid, 9)


@pytest.mark.parametrize(("orders", "mb"), [(b"www", 240), (b"ff", 60)], ids=["written", "freed"])
@pytest.mark.parametrize("limit", [0, 150 * MB])
def test_pages_that_are_no_longer_shared_are_noticed(family, orders, mb, limit):
    memory = MemorySize()
    assert 60 * MB < memory.of(procfs.trees([family.pid]), limit, 0.0) < 90 * MB
    family.stdin.write(orders + b"\n")
    family.stdin.flush()
    for _ in orders:
        family.stdout.readline()
    assert mb * MB < memory.of(procfs.trees([family.pid]), limit, 0.0) < (mb + 30) * MB


def test_a_task_that_only_seems_to_unshare_pages_is_seldom_counted(monkeypatch):
    counts, memory = [], MemorySize()
    monkeypatch.setattr(procfs, "proportional_size", lambda each: counts.append(1) or 50 * MB)
    for second in range(1000):
        one = procfs.Process(1, b"", 0, 0, 0, 100 * MB, False, False, faults=second * 10_000)
        pair = [one, one._replace(pid=2)]
        assert memory.of(pair, 0, 0.0) == 100 * MB
    assert len(counts) / 2 < 15
