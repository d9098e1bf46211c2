"""AMD's GPUs, as the ROCm runtime numbers them."""

import os
import re
from collections.abc import Mapping, Sequence

from pilot.hardware.files import entries, in_order, may_use, read


def count(root: str) -> int:
    return len(_nodes(root))


def addresses(ids: Sequence[str], root: str) -> dict[str, list[str]]:
    """For each id, the PCI addresses of the GPUs that it may stand for."""
    usable = [
        node
        for node in _nodes(root)
        if may_use(f"{root}/dev/dri/renderD{node.get('drm_render_minor')}")
    ]

    def candidates(gpu: str) -> list[dict[str, int]]:
        if gpu.isdecimal():
            return usable[int(gpu) : int(gpu) + 1]
        return [
            node
            for node in usable
            if node.get("unique_id") and f"gpu-{node['unique_id']:016x}".startswith(gpu.lower())
        ]

    return {gpu: [_address(node, root) for node in candidates(gpu)] for gpu in ids}


def _nodes(root: str) -> list[dict[str, int]]:
    """The properties of each GPU. The driver also lists CPUs, and unreadable GPUs of others."""
    folder, nodes = f"{root}/sys/class/kfd/kfd/topology/nodes", []
    for name in in_order(entries(folder)):
        pairs = re.findall(r"^(\w+) (\d+)$", read(f"{folder}/{name}/properties"), re.MULTILINE)
        nodes.append({key: int(value) for key, value in pairs})
    return [node for node in nodes if node.get("simd_count")]


def _address(node: Mapping[str, int], root: str) -> str:
    if "location_id" not in node:
        return ""
    bus, slot_and_function = divmod(node["location_id"] & 0xFFFF, 256)
    slot, function = divmod(slot_and_function, 8)
    card = f"{node.get('domain', 0):04x}:{bus:02x}:{slot:02x}"
    # The partitions of one GPU have their own numbers in place of its function's.
    exists = os.path.exists(f"{root}/sys/bus/pci/devices/{card}.{function}")
    return f"{card}.{function if exists else 0}"
