"""Options that a script carries in `#PQ`, `#SBATCH` and `#PBS` lines.

`merge.merged` reads them. This file imports nothing, since every submitted program is looked at.
"""

PQ_MARK = "#PQ"
# How a directive starts, by the name of its batch system. The module of that name in this package
# has the `read_needs` for it. In a script with several kinds, the first listed here counts.
BATCH_MARKS = {"slurm": "#SBATCH", "pbs": "#PBS"}
MARKS = (PQ_MARK, *BATCH_MARKS.values())


def may_have_directives(data: bytes) -> bool:
    """A quick look at a file's bytes. False for a binary file, or for text without any mark."""
    is_text = b"#" in data[:4] or b"\0" not in data[:512]
    upper = data.upper() if is_text else b""
    return any(mark.encode() in upper for mark in MARKS)
