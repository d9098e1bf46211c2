"""Workers of PBS jobs that share a node."""

import io
import uuid

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from pilot.hardware import cpus, gpus, memory, nvidia
from pilot.hardware.cpus import Core
from pilot.worker import main
from pilot.worker.node import gpu_claims
from pilot.worker.node.batch_job import BatchJob
from pilot.worker.node.detect import detect_resources
from pilot.worker.node.options import WorkerOptions


def offered(**options):
    job = BatchJob(BATCH_SYSTEMS["pbs"], "7.head", 1)
    return detect_resources(WorkerOptions(allocation=uuid.uuid4().hex, **options), job, {})


@pytest.fixture
def ids(monkeypatch):
    """Four GPUs that no other test has. Someone computes on the first."""
    found = tuple(f"GPU-{uuid.uuid4()}" for _ in range(4))
    listing = "".join(f"GPU {n}: A100 (UUID: {gpu})\n" for n, gpu in enumerate(found))
    monkeypatch.setattr(gpus, "detect", lambda _: gpus.Gpus(gpus.NVIDIA, found, False))
    monkeypatch.setattr(nvidia, "ask_smi", lambda _, options=(): found[0] if options else listing)
    return found


def test_each_takes_free_gpus_and_says_when_there_are_too_few(ids, capsys):
    assert (offered(gpus=2).gpus, offered(gpus=1).gpus) == (ids[1:3], ids[3:])
    assert "may take the same" in capsys.readouterr().err
    assert offered(gpus=1).gpus == ids[:1]
    assert "too few GPUs are free" in capsys.readouterr().err


def test_a_restarted_worker_claims_only_once_its_predecessor_has_left(ids, monkeypatch):
    monkeypatch.setattr(gpu_claims, "_held", [])
    offered(gpus=2)  # another job's
    own = offered(gpus=2).gpus

    def predecessor_leaves(*_):
        for holder in gpu_claims._held[2:]:
            holder.close()

    job = {"PBS_JOBID": "7.head", "PQ_NODE_SCRIPT": f"{uuid.uuid4()} 2 0"}
    monkeypatch.setattr(main, "parse_environment", lambda _: job)
    monkeypatch.setattr(main, "_locator", lambda *_: None)
    monkeypatch.setattr(main, "_clear_up", predecessor_leaves)
    monkeypatch.setattr(main, "run_with_watchdog", lambda work, *_: work.args[0].resources.gpus)
    assert main.run_worker(WorkerOptions(allocation="pq-a", gpus=2, walltime=60)) == own


def test_a_job_with_scant_memory_is_told_what_to_set(monkeypatch, capsys):
    monkeypatch.setattr(memory, "limit", lambda: 256 << 20)
    assert offered(gpus=0, mem=256 << 20).mem == 256 << 20
    assert not capsys.readouterr().err
    assert offered(gpus=0).mem == 256 << 20
    assert "only 256M. Set the queue's `mem`" in capsys.readouterr().err


@pytest.mark.parametrize("top", ["/", "/docker/a"])
def test_the_jobs_limit_is_found_whichever_group_is_mounted(monkeypatch, top):
    files = {
        "/proc/self/cgroup": f"4:memory:{top.rstrip('/')}/pbs/7\n",
        "/proc/self/mountinfo": f"2 1 0:3 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw\n",
        "/sys/fs/cgroup/memory/pbs/7/memory.limit_in_bytes": "4096\n",
    }
    monkeypatch.setattr(
        memory, "open", lambda path, **_: io.StringIO(files.get(path, "max")), raising=False
    )
    assert memory.limit() == 4096


def test_a_job_with_all_gpus_has_no_doubt(ids, capsys):
    assert offered(gpus=4).gpus == ids
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("declared", "threads_each"), [(2, 2), (4, 1)])
def test_tasks_are_pinned_whether_the_queue_counts_cores_or_threads(
    monkeypatch, declared, threads_each
):
    def cores(hyperthreads):
        groups = [(0,), (2,), (1,), (3,)] if hyperthreads else [(0, 2), (1, 3)]
        return [Core(0, threads) for threads in groups]

    monkeypatch.setattr(cpus, "cores", cores)
    pinned = offered(cpus=declared, gpus=0).cores
    assert [len(core.threads) for core in pinned] == [threads_each] * declared
