"""The share of one walk's steps that reached a new site, by a least-squares line."""

import sys
from pathlib import Path

case = sys.argv[1]
print(f"analysing case {case}")
folder = Path("results", case)
samples = [line.split() for line in (folder / "walk.txt").read_text().splitlines()]
slope = sum(int(x) * int(y) for x, y in samples) / sum(int(x) ** 2 for x, _ in samples)
(folder / "share.txt").write_text(f"{slope:.4f}\n")
