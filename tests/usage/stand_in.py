"""A driver's library for machines without a GPU; see `nvml.c`."""

import subprocess
from pathlib import Path

CARD = 150754820096
WORKING, SLEEPING = 1281359872, 4838129664  # what two real processes held


def stand_in_driver(folder):
    """Builds it in a new folder, and returns the variables under which a worker finds it."""
    folder.mkdir()
    source, library = Path(__file__).with_name("nvml.c"), folder / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "NVML_FOLDER": str(folder)}


def holding(size, use=0):
    """Shell code after which the shell holds so many bytes of its first GPU."""
    return f"echo ${{CUDA_VISIBLE_DEVICES%%,*}} {size} {use} > $NVML_FOLDER/$$"
