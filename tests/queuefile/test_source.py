import os
import shutil

import pytest

from pilot.model.errors import Refused
from pilot.protocol.folder import Folder
from pilot.queuefile import implicit
from pilot.queuefile.source import load_config, queue_file_path, read_queue_file, remember


def only(name):
    return f"queues: {{{name}: {{backend: local}}}}"


@pytest.fixture
def folder(tmp_path):
    made = Folder(tmp_path / "pq")
    made.create()
    return made


@pytest.fixture
def no_batch_system(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(implicit, "_FILES", ())


def test_the_file_last_loaded_is_read_again(folder, tmp_path):
    (tmp_path / "pq/queues.yaml").write_text(only("usual"))
    assert list(load_config(folder).queues) == ["usual"]
    other = tmp_path / "other.yaml"
    other.write_text(only("before"))
    remember(folder, only("before"), str(other))
    other.write_text(only("été"), encoding="utf-16")
    assert list(load_config(folder).queues) == ["été"]
    other.unlink()
    with pytest.raises(Refused, match=r"other\.yaml, is gone.*alloc load"):
        load_config(folder)


@pytest.mark.parametrize("path", [None, "/dev/stdin"])
def test_text_without_a_file_is_kept_and_moves_with_the_folder(folder, tmp_path, path):
    remember(folder, only("kept"), path)
    moved = Folder(shutil.move(folder.path, tmp_path / "moved"))
    assert list(load_config(moved).queues) == ["kept"]
    assert queue_file_path(moved) != moved.queue_file


def test_unreadable_files(tmp_path):
    with pytest.raises(Refused, match="pq init"):
        read_queue_file(str(tmp_path / "missing"))
    with pytest.raises(Refused, match="Is a directory"):
        read_queue_file(str(tmp_path))


def test_without_a_file_the_queue_is_this_machine(folder, no_batch_system):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config = load_config(folder)
    (queue,) = config.queues.values()
    assert (config.origin, queue.name, queue.max_allocations) == ("machine", "local", 1)
    assert 1 <= queue.cpus <= len(os.sched_getaffinity(0))
    assert (queue.gpus, queue.mem > 0) == (0, True)


def test_a_batch_command_or_variable_makes_it_a_login_node(folder, no_batch_system, tmp_path):
    os.environ["PBS_EXEC"] = "/opt/pbs"
    assert load_config(folder).origin == "login"
    del os.environ["PBS_EXEC"]
    (tmp_path / "qsub").touch(0o700)
    assert load_config(folder).origin == "login"


def test_in_a_pbs_job_the_queue_is_its_nodes(folder, no_batch_system, tmp_path):
    (tmp_path / "nodes").write_text("pn2.test\npn2.test\npn1.test\n")
    os.environ |= {"PBS_JOBID": "7.server", "PBS_NODEFILE": str(tmp_path / "nodes")}
    config = load_config(folder)
    queue = config.queues["local"]
    assert (config.origin, queue.hosts, queue.nodes) == (
        "allocation",
        ("pn2.test", "pn1.test"),
        (2,),
    )
    (tmp_path / "nodes").unlink()  # as when the job has ended
    assert load_config(folder).origin == "login"
