"""Draws the docs' pictures from real runs on the Slurm lab.

`python -m tests.cli.picture status` makes docs/status.svg, and `... top` docs/top.svg.
"""

import html
import re
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from tests.cli.emulator import DOWN, ENTER, Top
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

TOP_QUEUES = """
server: {poll_interval: 1s}
queues:
  cpu: {backend: slurm, partition: cpu, cpus: 8, walltime: 2h, max_allocations: 3}
"""
# Its arguments are the MiB that it holds, and the share of the time for which it computes.
SOLVER = """
import sys, time
held, busy = b"x" * (int(sys.argv[1]) << 20), float(sys.argv[2])
for step in range(1, 900):
    end = time.time() + busy
    while time.time() < end:
        pass
    time.sleep(1 - busy)
    print(f"step {step:3}  residual {0.7**step:.3e}", flush=True)
"""
TOP_PROGRAMS = {
    "prepare": "true",
    "mesh": "echo 'mesh: cannot open wing.stl' >&2; exit 2",
    "relax": "exec python solver.py 700 1",
    "anneal": "exec python solver.py 150 0.2",
    "sweep": '[ "$PQ_TASK_ID" -le 120 ] || exec python solver.py 40 0.05; [ "$PQ_TASK_ID" != 41 ]',
    "plots": "true",
}
TOP_SUBMISSIONS = (
    "./prepare",
    "./mesh",
    "--cpus 1 --mem 1G ./relax",
    "--cpus 8 --mem 2G ./anneal",
    "--array 1-200 --max-parallel 6 --mem 200M ./sweep",
    "--after-any 5 ./plots",
)

COLUMNS, TOP_COLUMNS, CELL, LINE, MARGIN = 92, 98, 8.4, 20, 18
COLOURS = {"2": "#8b949e", "31": "#ff7b72", "32": "#56d364", "33": "#e3b341", "36": "#56c8d8"}


def start(pq, queues, programs):
    pq.start(queues)
    for name, code in programs.items():
        (pq.cwd / name).write_text(code)


def status_lines(pq):
    start(pq, QUEUES, PROGRAMS)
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


def top_lines(pq):
    """The opening screen, and a task's page below it."""
    start(pq, TOP_QUEUES, TOP_PROGRAMS | {"solver.py": SOLVER})
    for words in TOP_SUBMISSIONS:
        pq.submit(*words.split())
    until(lambda: pq.json("jobs", 5)[0]["tasks"]["finished"] == 119, timeout=180)
    until(lambda: "step  20" in pq("logs", "5.126").stdout)
    top = Top(pq, columns=TOP_COLUMNS, lines=19)
    top.expect("In use", absent=r"\?/")
    top.press(DOWN * 2, "^> +3 +relax")
    lines = screen_lines(top)
    top.resize(TOP_COLUMNS, 11)
    top.press(ENTER, "residual(?s:.*)Esc goes back")
    lines += ["", "\x1b[2m" + "─" * TOP_COLUMNS, "", *screen_lines(top)]
    top.finish()
    return lines


def screen_lines(top):
    def code(cell):
        named = {"red": 31, "green": 32, "brown": 33, "cyan": 36}.get(cell.fg, 0)
        return 7 if cell.reverse else 1 if cell.bold else 2 if cell.italics else named

    top.read(0.2)
    rows = (top.screen.buffer[row] for row in range(top.screen.lines))
    return [
        "".join(
            f"\x1b[{look}m" + "".join(cell.data for cell in cells)
            for look, cells in groupby((row[column] for column in range(TOP_COLUMNS)), code)
        )
        for row in rows
    ]


def drawn(name, lines, columns):
    """Each word is placed by its column, so that any font lines up."""
    width, height = columns * CELL + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height}" '
        f'width="{width:g}" font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" '
        'font-size="14" fill="#e6edf3">',
        f"<title>pq {name} on a Slurm cluster</title>",
        f'<rect width="{width:g}" height="{height}" rx="8" fill="#161b22"/>',
    ]
    for row, line in enumerate(lines):
        column, pieces = 0, ["0", *re.split(r"\x1b\[(\d+)m", line)]
        for code, text in zip(pieces[::2], pieces[1::2], strict=True):
            look = f' fill="{COLOURS[code]}"' if code in COLOURS else ""
            look += ' font-weight="bold"' if code == "1" else ""
            if code == "7":
                look = ' fill="#161b22"'
                parts.append(
                    f'<rect x="{MARGIN + column * CELL:g}" y="{MARGIN + row * LINE}" '
                    f'width="{len(text) * CELL:g}" height="{LINE}" fill="#c9d1d9"/>'
                )
            parts += [
                f'<text x="{MARGIN + (column + words.start()) * CELL:g}" '
                f'y="{MARGIN + row * LINE + 15}" textLength="{len(words[0]) * CELL:g}"{look}>'
                f"{html.escape(words[0])}</text>"
                for words in re.finditer(r"\S+(?: \S+)*", text)
            ]
            column += len(text)
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    pictures = {"status": (status_lines, COLUMNS), "top": (top_lines, TOP_COLUMNS)}
    for name in sys.argv[1:] or pictures:
        with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), eight_cpus=True) as lab:
            take_lines, columns = pictures[name]
            picture = drawn(name, take_lines(Pq(lab.folder, lab)), columns)
        (REPOSITORY / "docs" / f"{name}.svg").write_text(picture, "utf-8")
