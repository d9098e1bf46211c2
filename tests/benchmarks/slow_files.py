"""Builds `slow_files.c` and other libraries to preload, for benchmarks and tests."""

import subprocess
from pathlib import Path


def preloading(source, build_in):
    """The variable that puts a C file's functions in front of the C library's."""
    library = f"{build_in}/{source.stem}.so"
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": library}


def slow_environment(folder, milliseconds, build_in):
    """The variables under which a program finds `folder` slow."""
    settings = {"SLOW_FOLDER": str(folder), "SLOW_MS": str(milliseconds)}
    return preloading(Path(__file__).with_suffix(".c"), build_in) | settings
