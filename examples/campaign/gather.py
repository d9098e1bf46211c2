"""One table of all cases, in results/summary.csv."""

import csv
from pathlib import Path

lines = ["case,side,steps,share"]
with open("cases.csv", newline="") as file:
    for row in csv.DictReader(file):
        share = Path("results", row["case"], "share.txt").read_text().strip()
        lines.append(",".join([*row.values(), share]))
Path("results/summary.csv").write_text("\n".join(lines) + "\n")
print(f"gathered {len(lines) - 1} cases")
