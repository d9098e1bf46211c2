"""Draws docs/status.svg from a real run on the Slurm lab: `python -m tests.cli.picture`."""

import html
import re
import tempfile
from pathlib import Path

from tests.cli.helpers import Terminal
from tests.cluster.lab import Lab
from tests.support import REPOSITORY, Pq, until

QUEUES = """
server: {poll_interval: 1s}
defaults: {backend: slurm, cpus: 8, walltime: 2h}
queues:
  cpu: {partition: cpu, max_allocations: 2}
  mpi: {partition: cpu, nodes: [2, 4]}
  gpu: {partition: gpu, nodes: [1, 2], gpus: 4}
"""
PROGRAMS = {
    "prepare": "true",
    "sweep": 'sleep 0.$((PQ_TASK_ID % 9 + 1)); [ "$PQ_TASK_ID" != 41 ]',
    **dict.fromkeys(("relax", "anneal", "train", "plots"), "sleep 600"),
}
SUBMISSIONS = (
    "./prepare",
    "--after 1 --array 1-800 ./sweep {task}",
    "--nodes 2 ./relax",
    "--nodes 4 ./anneal",
    "--after-any 2 ./plots",
)
SHOWN = "--alloc gpu --nodes 2 --each-node ./train"

COLUMNS, CELL, LINE, MARGIN = 92, 8.4, 20, 18
COLOURS = {"2": "#8b949e", "31": "#ff7b72", "32": "#56d364", "33": "#e3b341", "36": "#56c8d8"}


def transcript(pq):
    pq.start(QUEUES)
    for name, code in PROGRAMS.items():
        (pq.cwd / name).write_text(code)
    for words in SUBMISSIONS:
        pq.submit(*words.split())
        if "relax" in words:
            pq.until_state("last", "running")

    def typed(line):
        output = Terminal(pq, *line.split(), columns=COLUMNS).finish()
        return [f"\x1b[32m$\x1b[0m \x1b[1mpq {line}\x1b[0m", *output.splitlines()]

    lines = typed(f"submit {SHOWN}")
    until(lambda: pq.json("jobs", 2)[0]["tasks"]["finished"] > 450)
    return lines + typed("status")


def drawn(lines):
    """Each word is placed by its column, so that any font lines up."""
    width, height = COLUMNS * CELL + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height}" '
        f'width="{width:g}" font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" '
        'font-size="14" fill="#e6edf3">',
        "<title>pq status on a Slurm cluster</title>",
        f'<rect width="{width:g}" height="{height}" rx="8" fill="#161b22"/>',
    ]
    for row, line in enumerate(lines):
        column, pieces = 0, ["0", *re.split(r"\x1b\[(\d+)m", line)]
        for code, text in zip(pieces[::2], pieces[1::2], strict=True):
            look = f' fill="{COLOURS[code]}"' if code in COLOURS else ""
            look += ' font-weight="bold"' if code == "1" else ""
            parts += [
                f'<text x="{MARGIN + (column + words.start()) * CELL:g}" '
                f'y="{MARGIN + row * LINE + 15}" textLength="{len(words[0]) * CELL:g}"{look}>'
                f"{html.escape(words[0])}</text>"
                for words in re.finditer(r"\S+(?: \S+)*", text)
            ]
            column += len(text)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), eight_cpus=True) as lab:
        picture = drawn(transcript(Pq(lab.folder, lab)))
    (REPOSITORY / "docs" / "status.svg").write_text(picture, "utf-8")
