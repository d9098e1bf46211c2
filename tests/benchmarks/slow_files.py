"""Builds `slow_files.c`, for benchmarks and tests."""

import subprocess
from pathlib import Path


def slow_environment(folder, milliseconds, build_in):
    """The variables under which a program finds `folder` slow."""
    library, source = f"{build_in}/slow_files.so", Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": library, "SLOW_FOLDER": str(folder), "SLOW_MS": str(milliseconds)}
