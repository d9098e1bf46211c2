"""Folders that hang or fill up, as one host of a lab sees them."""

import contextlib
import subprocess

from tests.cluster.lab import SCRIPT
from tests.support import until

_UNANSWERED = (
    "exec 9<>/dev/fuse; options=fd=9,rootmode=40000,user_id=0,group_id=0,allow_other; "
    'mount -i -t fuse -o $options hung "$0" && echo mounted && read -r _; umount -l "$0"'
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


def small_disk(lab, host, folder):
    lab("on", host, "mount", "-t", "tmpfs", "-o", "size=2m,mode=777", "small", folder)


@contextlib.contextmanager
def full(lab, host, folder):
    """Fills a `small_disk`."""
    filler = lab.path_on(host, f"{folder}/filler")
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        until(lambda: not file.write(bytes(4 << 20)))
    yield
    filler.unlink()
