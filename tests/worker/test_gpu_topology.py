"""Intel GPUs, and the cores near any vendor's GPUs, on machines made of a few files."""

import random

import pytest

from pilot.hardware import gpus
from pilot.hardware.cpus import Core
from pilot.hardware.gpus import AMD, INTEL, NVIDIA
from pilot.model.errors import Refused
from pilot.worker.node.cores import FreeCores
from pilot.worker.node.ids import read_cpu_ids, read_gpu_ids
from tests.worker.test_detection import SPLIT, detect, write

HIERARCHY, BUS_ORDER = "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
COMPOSITE = {HIERARCHY: "COMPOSITE"}
INTEGRATED = "0000:00:02.0"
LEFT, RIGHT = frozenset([0, 1, 2, 3, 8, 9, 10, 11]), frozenset([4, 5, 6, 7, 12, 13, 14, 15])
UNKNOWN = frozenset()


def pci_device(root, address, socket):
    device = root / "sys/bus/pci/devices" / address
    write(device / "numa_node", f"{socket}\n")
    write(device / "local_cpulist", {0: "0-3,8-11\n", 1: "4-7,12-15\n", -1: "0-15\n"}[socket])
    return device


def intel_card(root, address, socket=0, driver="i915", tiles=2, usable=True):
    device = pci_device(root, address, socket)
    number = len(list(device.parent.iterdir()))
    write(root / "sys/bus/pci/drivers" / driver / "bind", "")
    (root / "sys/bus/pci/drivers" / driver / address).symlink_to(device)
    write(device / f"drm/renderD{128 + number}/dev", "")
    for tile in range(tiles):
        folder = f"tile{tile}/gt{tile}" if driver == "xe" else f"drm/card{number}/gt/gt{tile}"
        write(device / folder / "id", "")
    if usable:
        write(root / f"dev/dri/renderD{128 + number}", "")


def nvidia_card(root, bus, socket, minor, uuid="GPU-00", model="A100", usable=True, excluded="No"):
    pci_device(root, f"0000:{bus}:00.0", socket)
    write(
        root / f"proc/driver/nvidia/gpus/0000:{bus}:00.0/information",
        f"Model: \t\t {model}\nGPU UUID: \t {uuid}\nBus Location: \t 0000:{bus}:00.0\n"
        f"Device Minor: \t {minor}\nGPU Excluded:\t {excluded}\n",
    )
    if usable:
        write(root / f"dev/nvidia{minor}", "")


def amd_node(root, node, bus, socket, partition=0, usable=True):
    pci_device(root, f"0001:{bus:02x}:00.0", socket)
    write(
        root / f"sys/class/kfd/kfd/topology/nodes/{node}/properties",
        f"simd_count 440\nlocation_id {bus << 8 | partition}\ndomain 1\n"
        f"drm_render_minor {128 + node}\nunique_id {bus}\n",
    )
    if usable:
        write(root / f"dev/dri/renderD{128 + node}", "")


def find(root, variables):
    return gpus.detect({"PATH": str(root / "bin"), **variables}, str(root))


def nearby(root, ids, **variables):
    return gpus.nearby_cpus(find(root, variables), ids.split(","), str(root))


@pytest.fixture(params=["i915", "xe"])
def two_cards(tmp_path, request):
    """Intel cards of two tiles each, one on each socket."""
    intel_card(tmp_path, "0001:18:00.0", 1, request.param)
    intel_card(tmp_path, "0000:9a:00.0", 0, request.param)
    return tmp_path


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, (INTEL, "0,1,2,3", False)),
        ({HIERARCHY: "COMBINED"}, (INTEL, "0,1,2,3", False)),
        (COMPOSITE, (INTEL, "0,1", False)),
        ({INTEL: ""}, (INTEL, "0,1,2,3", False)),
        ({INTEL: "3, 7,-1,1,1"}, (INTEL, "1,3", True)),
        ({INTEL: "NoDevFiles"}, (INTEL, "", True)),
        ({INTEL: "1.1,0.1"}, (INTEL, "0.1,1.1", True)),
        ({INTEL: "0.1,2", HIERARCHY: "FLAT"}, (INTEL, "2", True)),
        ({INTEL: "0,0.1,1.0,1.2,2", **COMPOSITE}, (INTEL, "0,1.0", True)),
        ({NVIDIA: "1", AMD: "1", INTEL: "1"}, (INTEL, "1", True)),
        ({"nvidia": 1}, (NVIDIA, "0", False)),
        ({"amd": 1}, (AMD, "0", False)),
        ({"nvidia": 1, INTEL: "2"}, (INTEL, "2", True)),
        ({"nvidia": 1, NVIDIA: "0", INTEL: "0"}, (NVIDIA, "0", True)),
    ],
)
def test_intel_gpus(two_cards, machine, expected):
    assert detect(two_cards, **machine) == expected


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({INTEL: "10,2"}, (INTEL, "2,10", True)),
        ({INTEL: gpus.visible(INTEL, ())}, (INTEL, "", True)),
        ({INTEL: "1", NVIDIA: "1"}, (NVIDIA, "1", True)),
        ({INTEL: "1", "nvidia": 1}, (NVIDIA, "0", False)),
        ({INTEL: "1", "amd": 1}, (AMD, "0", False)),
    ],
)
def test_a_mask_without_intel_s_driver(tmp_path, machine, expected):
    assert detect(tmp_path, **machine) == expected


def test_an_integrated_gpu_is_numbered_but_not_offered(tmp_path):
    intel_card(tmp_path, INTEGRATED)  # its second GT is for media
    assert detect(tmp_path) == (NVIDIA, "", False)
    intel_card(tmp_path, "0000:03:00.0", tiles=0)  # an older kernel lists none
    assert detect(tmp_path) == (INTEL, "0", False)
    assert detect(tmp_path, **{BUS_ORDER: "1"}) == (INTEL, "1", False)
    assert detect(tmp_path, **{INTEL: "0,1,2"}) == (INTEL, "0,1", True)
    assert gpus.numbering(find(tmp_path, {}), ["0"]) == {HIERARCHY: "FLAT", BUS_ORDER: "0"}


def test_intel_cards_of_others_have_no_numbers(tmp_path):
    intel_card(tmp_path, "0000:18:00.0", 0, usable=False)
    assert detect(tmp_path, **{NVIDIA: "0", INTEL: "0"}) == (INTEL, "", True)
    intel_card(tmp_path, "0000:9a:00.0", 1)
    assert detect(tmp_path) == (INTEL, "0,1", False)
    assert nearby(tmp_path, "0,1,2") == {"0": RIGHT, "1": RIGHT}


def test_tasks_number_gpus_as_the_worker_does(two_cards):
    assert gpus.numbering(find(two_cards, {}), ["1"]) == {HIERARCHY: "FLAT"}
    assert gpus.numbering(find(two_cards, {}), ["0.1"]) == COMPOSITE
    assert gpus.numbering(find(two_cards, COMPOSITE), ["1"]) == COMPOSITE


def test_the_value_that_shows_some_gpus_or_none():
    assert [gpus.visible(vendor, ()) for vendor in (NVIDIA, AMD, INTEL)] == ["", "", "9999"]
    assert {gpus.visible(vendor, ("3", "1")) for vendor in (NVIDIA, AMD, INTEL)} == {"3,1"}
    assert gpus.ordered(INTEL, ["10", "2.1", "2.0"]) == ("2.0", "2.1", "10")
    assert gpus.ordered(NVIDIA, ["3", "1"]) == ("3", "1")


def test_tiles_among_given_ids():
    assert read_gpu_ids("0.1, 00.01,1-2") == ("0.1", "1", "2")
    for text in ("0.", ".1", "0.1.2", "0.0-0.1", "0.1,0-1"):
        with pytest.raises(Refused):
            read_gpu_ids(text)
    with pytest.raises(Refused):
        read_cpu_ids("0.1")


def test_cpus_near_intel_gpus(two_cards):
    assert nearby(two_cards, "1,2,4") == {"1": LEFT, "2": RIGHT}
    assert nearby(two_cards, "1,2", **COMPOSITE) == {"1": RIGHT}
    assert nearby(two_cards, "0.1,1") == {"0.1": LEFT, "1": RIGHT}


def test_nvidia_s_numbers_follow_the_bus_among_usable_gpus(tmp_path):
    nvidia_card(tmp_path, "03", 0, 4, excluded="Yes")
    nvidia_card(tmp_path, "07", 0, 3, usable=False)
    nvidia_card(tmp_path, "46", 1, 2, "GPU-aa11")
    nvidia_card(tmp_path, "85", 0, 1, "GPU-aa22")
    nvidia_card(tmp_path, "c7", -1, 0)
    assert nearby(tmp_path, "0,1,2,3") == {"0": RIGHT, "1": LEFT}
    assert nearby(tmp_path, "GPU-aa11,GPU-aa2,GPU-aa,GPU-ff") == {
        "GPU-aa11": RIGHT,
        "GPU-aa2": LEFT,
    }


def test_unlike_nvidia_gpus_have_no_certain_numbers(tmp_path):
    nvidia_card(tmp_path, "07", 0, 0, model="T4")
    nvidia_card(tmp_path, "46", 0, 1)
    assert nearby(tmp_path, "0,1,2") == {"0": LEFT, "1": LEFT}
    nvidia_card(tmp_path, "85", 1, 2)
    assert nearby(tmp_path, "0,2") == {}
    assert nearby(tmp_path, "0,2", CUDA_DEVICE_ORDER="PCI_BUS_ID") == {"0": LEFT, "2": RIGHT}


def test_cpus_near_mig_devices(tmp_path):
    nvidia_card(tmp_path, "85", 1, 1, "GPU-bb")
    write(tmp_path / "proc/driver/nvidia/capabilities/gpu1/mig/gi1/access", "")
    assert nearby(tmp_path, "MIG-b0") == {"MIG-b0": RIGHT}
    nvidia_card(tmp_path, "07", 0, 0, "GPU-aa")
    assert nearby(tmp_path, "0,MIG-b0,MIG-GPU-bb/1/0") == {"MIG-GPU-bb/1/0": RIGHT}
    detect(tmp_path, smi=SPLIT)
    assert nearby(tmp_path, "GPU-aa,MIG-b0") == {"GPU-aa": LEFT, "MIG-b0": RIGHT}


def test_cpus_near_amd_gpus(tmp_path):
    amd_node(tmp_path, 8, 0x11, 0, usable=False)
    amd_node(tmp_path, 9, 0xC1, 1)
    amd_node(tmp_path, 10, 0x21, 0)
    amd_node(tmp_path, 11, 0x21, 0, partition=1)
    assert nearby(tmp_path, "0,1,2,3") == {"0": RIGHT, "1": LEFT, "2": LEFT}
    assert nearby(tmp_path, "GPU-00000000000000C1,GPU-ff") == {"GPU-00000000000000C1": RIGHT}


@pytest.mark.parametrize("machine", [{}, {"nvidia": 2}, {"amd": 2}, {INTEL: "0"}])
def test_a_node_that_does_not_say_has_no_nearby_cpus(tmp_path, machine):
    variable, _, _ = detect(tmp_path, **machine)
    assert nearby(tmp_path, "0,0.1,GPU-aa,MIG-b0", **{variable: "0"}) == {}


def free_cores():
    return FreeCores([Core(n // 4, (n, n + 8)) for n in range(8)])


def numbers(cores):
    return [core.threads[0] for core in cores]


@pytest.mark.parametrize(
    ("count", "near", "expected"),
    [
        (2, [RIGHT], [4, 5]),
        (5, [RIGHT, LEFT], [4, 5, 6, 0, 1]),
        (1, [RIGHT, LEFT], [4]),
        (6, [RIGHT], [4, 5, 6, 7, 0, 1]),
        (4, [frozenset([3]), frozenset([0, 1])], [3, 2, 0, 1]),
        (8, [UNKNOWN, LEFT], [4, 5, 6, 7, 0, 1, 2, 3]),
        (4, [UNKNOWN, UNKNOWN], [0, 1, 2, 3]),
        (9, [LEFT], []),
    ],
)
def test_each_gpu_s_part_of_the_cores_is_near_it(count, near, expected):
    assert numbers(free_cores().take(count, near)) == expected


def test_no_core_is_lost_or_given_twice():
    pool, held, chance = free_cores(), [], random.Random(0)
    for _ in range(500):
        count = chance.randint(0, 6)
        near = chance.choices([LEFT, RIGHT, UNKNOWN, LEFT | RIGHT], k=chance.randint(0, 3))
        fits = count + sum(map(len, held)) <= 8
        held.append(pool.take(count, near))
        assert len(held[-1]) == (count if fits else 0)
        if len(held) > 2:
            pool.give_back(held.pop(chance.randrange(3)))
    rest = pool.take(8 - sum(map(len, held)))
    assert sorted(numbers(core for cores in [*held, rest] for core in cores)) == list(range(8))
