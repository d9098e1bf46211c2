"""The file of `pq worker start --config`, and the pools that it makes of a machine."""

import re
from types import SimpleNamespace

import pytest

from pilot.cli.commands.worker_start import start
from pilot.hardware.cpus import Core
from pilot.model.errors import Refused
from pilot.worker.main import _require_pools
from pilot.worker.node.config_file import with_config_file
from pilot.worker.node.cores import FreeCores, thread_ids
from pilot.worker.node.detect import NodeResources
from pilot.worker.node.options import PoolOptions, WorkerOptions
from pilot.worker.node.pools import divide
from tests.support import REPOSITORY

CORES = [Core(n // 4, (n, n + 8)) for n in range(8)]
MACHINE = NodeResources(8, CORES, ("0", "1", "2", "3"), None, 64)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, **typed):
        (tmp_path / "w.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return with_config_file("w.yaml", typed)

    return read


def test_every_option_of_the_command_means_the_same_in_the_file(read):
    texts = {"cpus": "010", "cpu-ids": "0-3,8", "gpus": "0", "gpu-ids": "0.1,0.10", "mem": "1.5G"}
    texts |= {"tag": "b,no", "resource": "disk=2.5", "alloc": "b,a", "group": "007"}
    texts |= {"walltime": "10:00:00", "idle-timeout": "0s", "access": "/a.json"}
    texts |= {"hyperthreads": None, "backfill": None}
    shown = {option.opts[0][2:] for option in start.params if not option.hidden}
    assert texts.keys() == shown - {"config"}
    for key, text in texts.items():
        typed = start.make_context("start", [f"--{key}", *filter(None, [text])]).params
        del typed["config"]
        assert read(f"{key}: {text or 'yes'}")._replace(origins=()) == WorkerOptions(**typed)


@pytest.mark.parametrize(
    "text",
    [
        "pools: {a: {gpu_ids: [0, 1, 10], cpu_ids: 0-2}, all: {}}",
        "Pools:\r\n  a:\r\n    GPU-IDS: 0-1, 010\r\n    cpu-ids:\r\n    - 0 - 2\r\n  all: {}",
        '{"pools": {"a": {"gpu_ids": ["0-1", 10], "cpu_ids": "0-2"}, "all": {}}}'.encode("utf-16"),
    ],
)
def test_ways_to_write_pools(read, text):
    assert read(text).pools == (PoolOptions("a", (0, 1, 2), ("0", "1", "10")), PoolOptions("all"))


def test_the_command_line_wins_also_between_a_count_and_ids(read):
    text = "cpu_ids: 0-3\ngpus: 4\ntags: [a]\nresources: {disk: 1}"
    options = read(text, cpus=2, gpu_ids=("1",), tags=("b",))
    assert options._replace(origins=()) == WorkerOptions(
        cpus=2, gpu_ids=("1",), tags=("b",), resources=(("disk", 10000),)
    )


def test_an_access_file_is_found_beside_the_file(tmp_path):
    (tmp_path / "w.yaml").write_text("access: key.json")
    assert with_config_file(f"{tmp_path}/w.yaml", {}).access == f"{tmp_path}/key.json"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mem: 1G\npool: {}", "2: 'pool' is not a key of the file. Did you mean 'pools'"),
        ("cpus: 2\ncpu-ids: 0", "2: cpu_ids and cpus both"),
        ("tag: a\ntags: b", "2: 'tags' is repeated"),
        ("declared: true", "1: 'declared' is not a key"),
        ("pools:\na: {gpu_ids: 0}", "1: pools is empty"),
        ("pools: [a, b]", "1: pools holds a list"),
        ("pools:\n a: [0, 1]", "2: pool 'a' holds a list"),
        ("pools:\n a: {}\n a: {}", "3: 'a' is repeated"),
        ("pools:\n a:\n gpu_ids: [0]", "2: pool 'a' is empty"),
        ("pools:\n gpu_ids: [0]", "2: gpu_ids stands where a pool's name should"),
        ("# nothing", "1: the file is empty"),
        ("pools:\n a,b: {}", "2: a pool's name"),
        ("pools:\n a: {gpu_ids: 0,1}", "2: '1' is not a key of pool 'a'. If it is one of several"),
        ("pools:\n a: {gpus: 2}", "2: 'gpus' is not a key of pool 'a'. A pool names its devices"),
        ("pools:\n a: {mem: 2G}", "2: 'mem' is not a key of pool 'a'. It is for the whole worker"),
        ("pools:\n a:\n  gpu_ids:", "3: gpu_ids of pool 'a' is empty"),
        ("pools:\n a: {cpu_ids: []}", "2: cpu_ids of pool 'a': every task needs a CPU"),
        ("pools:\n a: {cpu_ids: 7-0}", "2: cpu_ids of pool 'a': '7-0' is not a list of ids"),
        (
            "pools:\n a:\n  gpu_ids: 3-4",
            "3: gpu_ids of pool 'a': the worker has no GPU 4. Pick from 0-3",
        ),
        ("pools:\n a: {cpu_ids: 16}", "2: cpu_ids of pool 'a': the worker has no CPU 16"),
    ],
)
def test_an_error_names_the_file_and_line(read, text, message):
    with pytest.raises(Refused, match=re.escape(f"w.yaml, line {message}")):
        divide(read(text), MACHINE)


def test_a_worker_that_does_not_pin_divides_only_its_gpus(read):
    counting = MACHINE._replace(cpus=3, cores=())
    division = divide(
        read("pools: {a: {gpu_ids: 2}, b: {gpu_ids: []}}", allocs=("a", "c")), counting
    )
    assert division.zones == (3,)
    assert [pool[:3] for pool in division.pools] == [
        *(("a", (2,), (0,)), ("b", (), (0,)), ("c", (0, 1, 2, 3), (0,)))
    ]
    with pytest.raises(Refused, match="only counts its 3 CPUs"):
        divide(read("pools: {a: {cpu_ids: 0}}"), counting)


def test_cores_come_from_the_zones_given_and_keep_to_the_pool_s_threads(read):
    division = divide(read("pools: {a: {cpu_ids: 0-5}, b: {cpu_ids: 12-15}}"), MACHINE)
    assert division.zones == (4, 2, 2)
    free = FreeCores(CORES, division.cpu_ids, division.pools)
    near = [frozenset({5}), frozenset({2})]
    hers = free.take(2, near, (1, 1, 0))
    assert thread_ids(free.in_pool(hers, "a")) == [5, 2]
    assert thread_ids(free.in_pool(free.take(3, (), (0, 1, 2)), "b")) == [12, 14, 15]
    free.give_back(hers)
    assert not free.take_these(hers, (2, 0, 0))
    assert free.take_these(hers, (1, 1, 0))


def test_an_older_server_is_refused():
    with pytest.raises(Refused, match="pq server restart"):
        _require_pools(SimpleNamespace(info={"features": ["function calls"]}))


def test_the_files_in_the_docs_can_be_read(read):
    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/workers.md").read_text(), re.S)
    assert [len(read(block).pools) for block in blocks] == [0, 4]
