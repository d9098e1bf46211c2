"""A random walk through a periodic cube, for one row of cases.csv. A site takes a byte."""

import csv
import random
import sys
from pathlib import Path

case = sys.argv[1]
print(f"simulating case {case}", flush=True)
with open("cases.csv", newline="") as file:
    row = next(row for row in csv.DictReader(file) if row["case"] == case)
side, steps = int(row["side"]), int(row["steps"])
if side < 2 or steps < 100:
    sys.exit(f"cases.csv: case {case} needs a side of 2 or more, and 100 steps or more")

dice, visited = random.Random(case), bytearray(side**3)
place, distinct, samples = [0, 0, 0], 0, []
for step in range(1, steps + 1):
    axis = dice.randrange(3)
    place[axis] = (place[axis] + dice.choice((-1, 1))) % side
    site = (place[0] * side + place[1]) * side + place[2]
    distinct += not visited[site]
    visited[site] = 1
    if step % (steps // 100) == 0:
        samples.append(f"{step} {distinct}\n")

folder = Path("results", case)
folder.mkdir(parents=True, exist_ok=True)
(folder / "walk.txt").write_text("".join(samples))
