"""NVIDIA's GPUs, as nvidia-smi lists them and as CUDA numbers them."""

import re
import shutil
from collections.abc import Mapping, Sequence

from pilot.hardware.files import entries, in_order, may_use, read

ORDER = "CUDA_DEVICE_ORDER"
_DRIVER = "/proc/driver/nvidia"
_SMI_PATIENCE = 60  # without a persistence daemon it wakes each device first


def count(root: str) -> int:
    return len(entries(f"{root}{_DRIVER}/gpus"))


def ask_smi(environment: Mapping[str, str], options: Sequence[str] = ("-L",)) -> str:
    """The output of nvidia-smi, if there is any."""
    program = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if not program:
        return ""
    import subprocess

    try:
        done = subprocess.run(
            [program, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SMI_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def in_use(environment: Mapping[str, str]) -> set[str]:
    """The numbers and UUIDs of the GPUs that some process, of any user, is computing on."""
    busy = ask_smi(environment, ("--query-compute-apps=gpu_uuid", "--format=csv,noheader")).split()
    found = _smi_gpus(ask_smi(environment)) if busy else []
    return {name for index, uuid, _ in found if uuid in busy for name in (index, uuid)}


def parse_smi(listing: str) -> tuple[str, ...]:
    """The ids in the output of `nvidia-smi -L`. A split GPU is replaced by its MIG devices."""
    found = _smi_gpus(listing)
    if any(parts for _, _, parts in found):  # CUDA then counts devices differently
        return tuple(device for _, uuid, parts in found for device in parts or [uuid])
    return tuple(index for index, _, _ in found)


def mig_parents(listing: str) -> tuple[tuple[str, str], ...]:
    """Each MIG device with its GPU's UUID, which the driver's files do not tell."""
    return tuple((part, uuid) for _, uuid, parts in _smi_gpus(listing) for part in parts)


def addresses(
    ids: Sequence[str], numbering: Mapping[str, str], parents: Mapping[str, str], root: str
) -> dict[str, list[str]]:
    """For each id, the PCI addresses of the GPUs that it may stand for."""
    cards = _cards(root)
    usable = [
        address
        for address, facts in cards.items()
        if may_use(f"{root}/dev/nvidia{facts.get('Device Minor', '?')}")
    ]
    # By default CUDA puts the fastest model first, and only equals keep the order of the bus.
    alike = len({cards[address].get("Model") for address in usable}) == 1
    by_bus = (alike or numbering.get(ORDER) == "PCI_BUS_ID") and not any(
        _is_split(cards[address], root) for address in usable
    )

    def candidates(gpu: str) -> list[str]:
        if gpu.isdecimal():
            return usable[int(gpu) : int(gpu) + 1] if by_bus or int(gpu) >= len(usable) else usable
        # Older drivers name a MIG device MIG-GPU-UUID/1/0, and CUDA takes a UUID's beginning.
        uuid = parents.get(gpu, gpu).removeprefix("MIG-").partition("/")[0]
        if not uuid.startswith("GPU-"):
            return usable
        return [at for at, facts in cards.items() if facts.get("GPU UUID", "").startswith(uuid)]

    return {gpu: candidates(gpu) for gpu in ids}


def _smi_gpus(listing: str) -> list[tuple[str, str, list[str]]]:
    """Each GPU's number, UUID and MIG devices."""
    found: list[tuple[str, str, list[str]]] = []
    for line in listing.splitlines():
        if gpu := re.match(r"GPU (\d+):.*\(UUID: ([^)]+)\)", line):
            found.append((gpu[1], gpu[2], []))
        elif found and (mig := re.match(r"\s+MIG .*\(UUID: ([^)]+)\)", line)):
            found[-1][2].append(mig[1])
    return found


def _cards(root: str) -> dict[str, dict[str, str]]:
    """What the driver says of each GPU, by its address and in the order of the bus."""
    folder, cards = f"{root}{_DRIVER}/gpus", {}
    for address in in_order(entries(folder)):
        text = read(f"{folder}/{address}/information")
        facts = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)", text, re.MULTILINE))
        if "Yes" not in (facts.get("GPU Excluded"), facts.get("Blacklisted")):
            cards[address] = facts
    return cards


def _is_split(facts: Mapping[str, str], root: str) -> bool:
    return bool(entries(f"{root}{_DRIVER}/capabilities/gpu{facts['Device Minor']}/mig"))
