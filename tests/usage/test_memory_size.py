"""Shared memory is counted again when it may have changed, although no time is allowed for that."""

import os
import subprocess
import sys

import pytest

from pilot.worker.process import procfs
from pilot.worker.process.memory_size import MemorySize
from tests.support import has_ended, until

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
# As after `vfork`, its child runs in its memory until the named pipe is opened.
SPAWNING = f"""
import os, sys
held = b"x" * 60 * {MB}
wait = (os.POSIX_SPAWN_OPEN, 0, sys.argv[1], os.O_RDONLY, 0)
os.posix_spawnp("true", ["true"], {{}}, file_actions=[wait])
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


@pytest.mark.parametrize("has_kcmp", [True, False])
def test_a_child_that_has_yet_to_load_its_program_adds_nothing(tmp_path, monkeypatch, has_kcmp):
    os.mkfifo(pipe := tmp_path / "pipe")
    if not has_kcmp:
        monkeypatch.setattr(procfs, "_KCMP", None)
    with subprocess.Popen([sys.executable, "-c", SPAWNING, pipe]) as parent:
        until(lambda: procfs.children(parent.pid), what="the child")
        found = procfs.trees([parent.pid])
        size = MemorySize().of(found, 100 * MB, 0.0)
        pipe.write_text("")
    assert 60 * MB < size < 90 * MB < sum(each.rss for each in found)


def test_the_pages_of_a_child_that_ends_during_the_count_are_not_counted_twice(family, monkeypatch):
    read = procfs.proportional_size

    def read_and_end(process):
        size = read(process)
        if process.pid != family.pid:
            os.kill(process.pid, 9)
            until(lambda: has_ended(process.pid), what="its end")
        return size

    monkeypatch.setattr(procfs, "proportional_size", read_and_end)
    found = procfs.trees([family.pid])
    assert MemorySize().of(found, 80 * MB, 0.0) < 80 * MB


def test_a_task_that_only_seems_to_unshare_pages_is_seldom_counted(monkeypatch):
    counts, memory = [], MemorySize()
    monkeypatch.setattr(procfs, "proportional_size", lambda each: counts.append(1) or 50 * MB)
    monkeypatch.setattr(procfs, "uses_parents_memory", lambda each: False)
    monkeypatch.setattr(procfs, "describe", lambda pid: one)
    for second in range(1000):
        one = procfs.Process(1, b"", 0, 0, 0, 100 * MB, False, False, faults=second * 10_000)
        pair = [one, one._replace(pid=2)]
        assert memory.of(pair, 0, 0.0) == 100 * MB
    assert len(counts) / 2 < 15
