"""NVIDIA and AMD GPUs, by the ids that their runtimes take."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from typing import NamedTuple

NVIDIA, AMD = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_SMI_PATIENCE = 60  # without a persistence daemon it wakes each device first


class Gpus(NamedTuple):
    variable: str  # the one that confines a process to some of them
    ids: tuple[str, ...]
    restricted: bool  # a variable listed the ids, so no other GPU may be used


def detect(environment: Mapping[str, str], root: str = "") -> Gpus:
    """The GPUs that this process may use. `root` is where /proc and /sys are."""
    amd, nvidia = _amd_count(root), _nvidia_count(root)
    # Slurm sets every vendor's variable, so the drivers decide the vendor wherever they can.
    only_amd_listed = NVIDIA not in environment and (AMD in environment or _HIP in environment)
    if (amd and not nvidia) or (only_amd_listed and (amd or not nvidia)):
        return _amd(environment, amd)
    if NVIDIA in environment:
        return Gpus(NVIDIA, _listed(environment[NVIDIA]), True)
    return Gpus(NVIDIA, _ask_smi(environment) or _numbered(nvidia), False)


def parse_smi(listing: str) -> tuple[str, ...]:
    """The ids in the output of `nvidia-smi -L`. A split GPU is replaced by its MIG devices."""
    found: list[tuple[str, str, list[str]]] = []
    for line in listing.splitlines():
        if gpu := re.match(r"GPU (\d+):.*\(UUID: ([^)]+)\)", line):
            found.append((gpu[1], gpu[2], []))
        elif found and (mig := re.match(r"\s+MIG .*\(UUID: ([^)]+)\)", line)):
            found[-1][2].append(mig[1])
    if any(parts for _, _, parts in found):  # CUDA then counts devices differently
        return tuple(device for _, uuid, parts in found for device in parts or [uuid])
    return tuple(index for index, _, _ in found)


def _amd(environment: Mapping[str, str], count: int) -> Gpus:
    if AMD in environment:
        ids = _listed(environment[AMD])
    elif name := next((name for name in (_HIP, NVIDIA) if name in environment), None):
        return Gpus(AMD, _listed(environment[name]), True)
    else:
        return Gpus(AMD, _numbered(count), False)
    # HIP's list picks from ROCR's by position, unless a batch system just set both alike.
    picked = _listed(environment[_HIP]) if _HIP in environment else ids
    if picked != ids:
        ids = tuple(gpu for place, gpu in enumerate(ids) if str(place) in picked)
    return Gpus(AMD, ids, True)


def _listed(text: str) -> tuple[str, ...]:
    """The ids in a variable. As in CUDA, the list ends at the first word that is no id, like -1."""
    ids = []
    for word in map(str.strip, text.split(",")):
        if not (word.isdecimal() or word.startswith(("GPU-", "MIG-"))):
            break
        ids.append(word)
    return tuple(dict.fromkeys(ids))


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _ask_smi(environment: Mapping[str, str]) -> tuple[str, ...]:
    program = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if not program:
        return ()
    import subprocess

    try:
        done = subprocess.run(
            [program, "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SMI_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_smi(done.stdout.decode(errors="replace"))


def _nvidia_count(root: str) -> int:
    return len(_entries(f"{root}/proc/driver/nvidia/gpus"))


def _amd_count(root: str) -> int:
    """The number of usable AMD GPUs. The driver also lists CPUs, and unreadable GPUs of others."""
    nodes, count = f"{root}/sys/class/kfd/kfd/topology/nodes", 0
    for node in _entries(nodes):
        with contextlib.suppress(OSError), open(f"{nodes}/{node}/properties") as file:
            count += bool(re.search(r"^simd_count [1-9]", file.read(), re.MULTILINE))
    return count


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
