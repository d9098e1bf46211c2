"""Reads /sys, /proc and /dev, where any file may be missing or forbidden."""

import os
from collections.abc import Iterable


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts numbers, or PCI addresses, whose domains vary in length."""
    return sorted(names, key=lambda name: (len(name), name))


def may_use(device: str) -> bool:
    """Obeys a devices cgroup too, and does not wake the device as opening it would."""
    return os.access(device, os.R_OK | os.W_OK)


def local_cpus(address: str, root: str) -> frozenset[int]:
    """The CPUs near a PCI device, or none if the machine does not say."""
    device = f"{root}/sys/bus/pci/devices/{address}"
    if read(f"{device}/numa_node") == "-1":  # the kernel then lists every CPU
        return frozenset()
    spans = [span.split("-") for span in read(f"{device}/local_cpulist").split(",")]
    try:
        return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
    except ValueError:
        return frozenset()
