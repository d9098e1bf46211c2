"""Workers of PBS jobs that share a node."""

import uuid

import pytest

from autoalloc.backends.registry import BATCH_SYSTEMS
from pilot.hardware import cpus, gpus, nvidia
from pilot.hardware.cpus import Core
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
