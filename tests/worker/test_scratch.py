import os
import re

from pilot.worker.node import scratch


def test_the_loop_s_folder_leaves_a_network_file_system_and_is_removed_too(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr(scratch, "_NETWORKED", re.compile("tmpfs"))
    assert scratch._is_networked("/dev/shm") and not scratch._is_networked("/proc")
    monkeypatch.setattr(scratch, "_is_networked", lambda path: path.startswith("/dev/shm"))
    folder = scratch.make_scratch()
    local = scratch.make_local_folder(folder)
    assert os.path.dirname(local) == "/tmp"
    scratch.remove_scratch(folder)
    assert not os.path.exists(local) and not os.path.exists(folder)
