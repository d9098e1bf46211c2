"""What a worker finds and offers, on machines made of a few files."""

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from pilot.hardware import cpus, gpus
from pilot.hardware.cpus import Core
from pilot.hardware.gpus import AMD, NVIDIA, Gpus
from pilot.model.errors import Refused
from pilot.worker.node.batch_job import BatchJob, first_task_id, read_batch_job
from pilot.worker.node.cores import FreeCores, thread_ids
from pilot.worker.node.detect import choose_cpus, choose_gpus
from pilot.worker.node.options import WorkerOptions

SLURM, PBS = BATCH_SYSTEMS["slurm"], BATCH_SYSTEMS["pbs"]

HIP = "HIP_VISIBLE_DEVICES"
WHOLE = "GPU 0: NVIDIA A100 (UUID: GPU-aa)\nGPU 1: NVIDIA A100 (UUID: GPU-bb)\n"
SPLIT = f"""{WHOLE}\
  MIG 3g.20gb     Device  0: (UUID: MIG-b0)
  MIG 3g.20gb     Device  1: (UUID: MIG-b1)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def detect(root, nvidia=0, amd=0, smi=None, **variables):
    for number in range(nvidia):
        write(root / f"proc/driver/nvidia/gpus/0000:0{number}:00.0/information", "")
    for number, simds in enumerate([0, *[440] * amd]):  # the first is the CPU
        properties = root / f"sys/class/kfd/kfd/topology/nodes/{number}/properties"
        write(properties, f"cpu_cores_count 0\nsimd_count {simds}\n")
    if smi:
        write(root / "bin/nvidia-smi", f"#!/bin/sh\nprintf '{smi}'")
        (root / "bin/nvidia-smi").chmod(0o755)
    found = gpus.detect({"PATH": str(root / "bin"), **variables}, str(root))
    return found.variable, ",".join(found.ids), found.restricted


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({}, (NVIDIA, "", False)),
        ({"nvidia": 3}, (NVIDIA, "0,1,2", False)),
        ({"nvidia": 4, "smi": WHOLE}, (NVIDIA, "0,1", False)),
        ({"nvidia": 2, "smi": SPLIT}, (NVIDIA, "GPU-aa,MIG-b0,MIG-b1", False)),
        ({"nvidia": 4, NVIDIA: "3, 1"}, (NVIDIA, "3,1", True)),
        ({"nvidia": 4, NVIDIA: "GPU-aa,MIG-b1"}, (NVIDIA, "GPU-aa,MIG-b1", True)),
        ({"nvidia": 4, NVIDIA: "2,-1,3"}, (NVIDIA, "2", True)),
        ({"nvidia": 4, NVIDIA: ""}, (NVIDIA, "", True)),
        ({"nvidia": 4, NVIDIA: "NoDevFiles"}, (NVIDIA, "", True)),
        ({"nvidia": 4, NVIDIA: "2,3", AMD: "2,3"}, (NVIDIA, "2,3", True)),
        ({"nvidia": 2, "amd": 1}, (NVIDIA, "0,1", False)),
        ({"nvidia": 2, AMD: "0,1"}, (NVIDIA, "0,1", False)),
        ({"amd": 2}, (AMD, "0,1", False)),
        ({"amd": 4, NVIDIA: "2,3", AMD: "2,3", HIP: "2,3"}, (AMD, "2,3", True)),
        ({"amd": 4, AMD: "2,3", HIP: "1"}, (AMD, "3", True)),
        ({"amd": 4, HIP: "1,2"}, (AMD, "1,2", True)),
        ({"amd": 4, NVIDIA: "1"}, (AMD, "1", True)),
    ],
)
def test_gpus(tmp_path, machine, expected):
    assert detect(tmp_path, **machine) == expected


def test_a_count_of_gpus_stays_within_a_visible_list():
    listed = Gpus(NVIDIA, ("2", "3"), True)
    assert choose_gpus(WorkerOptions(gpus=1), BatchJob(), listed) == ("2",)
    assert choose_gpus(WorkerOptions(gpus=4, allocation="a"), BatchJob(), listed) == ("2", "3")
    with pytest.raises(Refused, match="CUDA_VISIBLE_DEVICES allows 2 GPUs"):
        choose_gpus(WorkerOptions(gpus=3), BatchJob(), listed)


def test_a_slurm_job_without_gpus_offers_none_of_the_node_s():
    present = Gpus(NVIDIA, ("0", "1"), False)
    assert choose_gpus(WorkerOptions(), BatchJob(SLURM, "7", 8), present) == ()
    assert choose_gpus(WorkerOptions(), BatchJob(), present) == ("0", "1")


@pytest.fixture
def system(tmp_path):
    """Two sockets of four cores, whose second threads are numbered from 8."""
    for cpu in range(16):
        core = cpu % 8
        write(tmp_path / f"cpu{cpu}/topology/physical_package_id", f"{core // 4}\n")
        write(tmp_path / f"cpu{cpu}/topology/thread_siblings_list", f"{core},{core + 8}\n")
    return str(tmp_path)


def test_a_cpu_is_a_physical_core_unless_asked_otherwise(system):
    assert cpus.cores(False, range(16), system) == [Core(n // 4, (n, n + 8)) for n in range(8)]
    assert cpus.cores(False, [1, 9, 12], system) == [Core(0, (1, 9)), Core(1, (12,))]
    assert cpus.cores(True, [1, 9], system) == [Core(0, (1,)), Core(0, (9,))]


@pytest.mark.parametrize(
    ("options", "batch_job", "count", "pins"),
    [
        (WorkerOptions(), BatchJob(), 8, True),
        (WorkerOptions(cpus=8), BatchJob(), 8, True),
        (WorkerOptions(cpus=4), BatchJob(), 4, False),
        (WorkerOptions(cpus=64), BatchJob(), 64, False),
        (WorkerOptions(cpus=8, declared=True), BatchJob(), 8, False),
        (WorkerOptions(), BatchJob(SLURM, "7", 16), 8, True),
        (WorkerOptions(), BatchJob(SLURM, "7", 4), 2, False),
        (WorkerOptions(), BatchJob(PBS, "7", 4), 4, False),
        (WorkerOptions(allocation="a"), BatchJob(PBS, "7", 1), 8, True),
    ],
)
def test_it_pins_only_to_cores_that_are_all_its_own(system, options, batch_job, count, pins):
    assert choose_cpus(options, batch_job, cpus.cores(False, range(16), system), {}) == (
        count,
        pins,
    )


def test_core_sets_are_disjoint_and_within_a_socket_where_possible(system):
    pool = FreeCores(cpus.cores(False, range(16), system))
    three, two, one = pool.take(3), pool.take(2), pool.take(1)
    assert [thread_ids(each) for each in (three, two, one)] == [
        [0, 8, 1, 9, 2, 10],
        [4, 12, 5, 13],
        [3, 11],
    ]
    assert pool.take(3) == []
    pool.give_back(three)
    assert sorted(core.threads[0] for core in pool.take(5)) == [0, 1, 2, 6, 7]


def test_what_a_batch_job_grants():
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "4"}
    assert read_batch_job(job | {"SLURM_MEM_PER_CPU": "512"}) == (SLURM, "7", 4, 2 << 30, 0)
    threads = {"SLURM_THREADS_PER_CORE": "1", "SLURM_CPUS_PER_TASK": "2", "SLURM_NODEID": "3"}
    assert read_batch_job(job | threads | {"SLURM_MEM_PER_CPU": "512"})[2:] == (4, 1 << 30, 3)
    assert read_batch_job(job | {"SLURM_MEM_PER_NODE": "0"}) == (SLURM, "7", 4, None, 0)
    assert read_batch_job({"SLURM_JOB_ID": "7"}) == BatchJob()
    assert read_batch_job({"PBS_JOBID": "7.head", "NCPUS": "2"}) == (PBS, "7.head", 2, None, 0)


@pytest.mark.parametrize(
    ("job", "federation", "prefix"),
    [
        (7, None, 31),
        (2 << 26, "Federation: f\nSelf: a:h:1 ID:2 FedState:ACTIVE\nSibling: b:h:1 ID:31", 30),
        (31 << 26, "Self: a:h:1 ID:31\nSibling: b:h:1 ID:30", 29),
        (2 << 26, "", None),
    ],
)
def test_scripts_ids_avoid_those_of_a_federation(monkeypatch, job, federation, prefix):
    monkeypatch.setattr("pilot.worker.node.batch_job._query", lambda *_: federation)
    assert first_task_id(BatchJob(SLURM, str(job)), {}) == (prefix and prefix << 26)


def test_a_pbs_job_has_its_walltime_less_what_it_used_whatever_the_date():
    listing = "Job Id: 7\n    stime = Fri Jan  9 10:00:00 2026\n"
    listing += "    Resource_List.walltime = 30:01:02\n    resources_used.walltime = 01:00:00\n"
    assert PBS.seconds_left("7", {}, lambda *_: listing) == 29 * 3600 + 62
