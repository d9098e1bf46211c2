"""Folders that hang or fill up, on the hosts of a lab."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.lab import SCRIPT, require_lab

_UNANSWERED = (
    "exec 9<>/dev/fuse; options=fd=9,rootmode=40000,user_id=0,group_id=0,allow_other; "
    'mount -i -t fuse -o $options hung "$0" && echo mounted && read -r _; exec 9>&-; umount -l "$0"'
)


@contextlib.contextmanager
def hung(lab, host, folder):
    """Puts a FUSE mount that nobody answers over the folder."""
    argv = [SCRIPT, "on", host, "bash", "-c", _UNANSWERED, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        argv, env=lab.for_user({"PATH": "/usr/sbin:/usr/bin"}), cwd="/", **pipes
    ) as mount:
        assert mount.stdout.readline() == b"mounted\n"
        yield


@pytest.fixture
def disk():
    """A file system of 2 MB. Name it before the lab, so that all of its hosts see it."""
    require_lab()
    with tempfile.TemporaryDirectory(prefix="pq-disk-", dir="/tmp") as folder:
        options = ("-t", "tmpfs", "-o", "size=2m,mode=777")
        subprocess.run(["mount", *options, "small", folder], check=True)
        yield Path(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def full(disk):
    with (disk / "filler").open("wb", buffering=0) as filler:
        assert filler.write(bytes(4 << 20)) < 4 << 20
    yield
    (disk / "filler").unlink()
