"""Draws docs/report.png from a real run on the Slurm lab: `python -m tests.cli.report_picture`.

It needs chromium. A path as the argument keeps the page there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cluster.lab import Lab
from tests.support import REPOSITORY, Pq, until

QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, partition: cpu, cpus: 4, mem: 1G, walltime: 2h, idle_timeout: 10s}
queues:
  cpu: {max_allocations: 2}
  mpi: {nodes: 2, max_allocations: 1, pinned_only: true}
"""
PROGRAMS = {
    "screen": """timeout 1 md5sum /dev/zero; sleep $((PQ_TASK_ID % 3 + 1))
case $PQ_TASK_ID in
*7) echo "ValueError: no atoms in ligands/$PQ_TASK_ID.xyz" >&2; exit 1;;
esac""",
    "relax": "timeout 11 dd if=/dev/zero of=/dev/null bs=110M || true",
    "anneal": "timeout 25 md5sum /dev/zero; sleep 15",
}
SUBMISSIONS = (
    "--array 1-60 ./screen",
    "--after-any 1 --array 1-7 --cpus 4 --mem 800M ./relax",
    "--after-any 1 --alloc mpi --nodes 2 --cpus 3 ./anneal",
)
_CHROMIUM = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    "--window-size=1000,1700",
)


def page_of_a_run(pq):
    pq.start(QUEUES)
    for name, code in PROGRAMS.items():
        (pq.cwd / name).write_text(code)
    for words in SUBMISSIONS:
        pq.submit(*words.split())
    pq("wait", "all", code=None, timeout=600)
    until(lambda: all(allocation["ended"] for allocation in pq.allocations()))
    pq("report", "--html", "report.html")
    print(pq("report").stdout)
    return pq.cwd / "report.html"


def photograph(page, picture):
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # or it does not start as root
    with tempfile.TemporaryDirectory() as profile:
        options = (f"--user-data-dir={profile}", f"--screenshot={picture}", *sandbox)
        command = ["chromium", *_CHROMIUM, *options, page.as_uri()]
        subprocess.run(command, check=True, capture_output=True, timeout=120)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        kept = Path(sys.argv[1] if sys.argv[1:] else f"{folder}/page.html").absolute()
        with Lab(Path(folder), eight_cpus=True) as lab:
            shutil.copy(page_of_a_run(Pq(lab.folder, lab)), kept)
        photograph(kept, REPOSITORY / "docs" / "report.png")
