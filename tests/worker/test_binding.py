"""Ranks' CPUs and GPUs on larger nodes than the lab's: two sockets, and two threads to a core."""

import subprocess
import sys

import pytest

from autoalloc.backends.system import host_list
from pilot.worker.environment import mpi_variables
from pilot.worker.wrappers import binding
from pilot.worker.wrappers.binding import Rank
from pilot.worker.wrappers.calling import Failure
from pilot.worker.wrappers.seats import Seats
from pilot.worker.wrappers.shares import Share
from pilot.worker.wrappers.srun_options import read_options
from pilot.worker.wrappers.steps import plan_step

# Four of eight cores. The first GPU is near the second socket, whose cores are 4 to 7.
SHARE = Share(
    "n1", "GPUS", ("2", "3"), (6, 14, 7, 15, 2, 10, 3, 11), "/mark", "", "host1.site", 2, 4,
    (6, 7, 2, 3), is_near=True,
)  # fmt: skip


@pytest.fixture(autouse=True)
def _two_sockets(tmp_path, monkeypatch):
    sockets = ("0-3,8-11", "4-7,12-15")
    files = {f"node/node{n}/cpulist": cpus for n, cpus in enumerate(sockets)}
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"cpu/cpu{cpu}/topology/core_siblings_list"] = sockets[cpu % 8 // 4]
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    monkeypatch.setattr(binding, "SYSTEM", str(tmp_path))


def test_a_share_survives_its_line_and_one_of_the_first_release_is_read():
    assert Share.read(SHARE.line()) == SHARE
    old = Share.read("a|GPUS=0|0-1,7-7|/mark|/tmp/t")
    assert (old.gpus, old.cpus, old.tmpdir, old.cores) == (("0",), (0, 1, 7), "/tmp/t", ())
    assert host_list("cn[08-10,12],r[1-2]n[1] gn1") == [
        "cn08",
        "cn09",
        "cn10",
        "cn12",
        "r1n1",
        "r2n1",
        "gn1",
    ]


@pytest.mark.parametrize(
    ("bind", "expected"),
    [
        ("", [{6, 14, 7, 15}, {2, 10, 3, 11}]),
        ("cores", [{6, 14, 7, 15}, {2, 10}, {3, 11}]),
        ("cores", [{6, 14}, {6, 14}, {7, 15}, {2, 10}, {3, 11}]),
        ("sockets", [{6, 14, 7, 15}] * 2 + [{2, 10, 3, 11}] * 2),
        ("ldoms", [{6, 14, 7, 15}] * 2 + [{2, 10, 3, 11}] * 2),
        ("none", [set(SHARE.cpus)] * 2),
        ("map_cpu:7,2*2", [{7}, {2}, {2}, {7}]),
        ("map_cpu:1,0", [{3}, {2}]),
        ("mask_cpu:0x3,c", [{2, 3}, {6, 7}]),
        ("map_ldom:0,1", [{2, 10, 3, 11}, {6, 14, 7, 15}]),
    ],
)
def test_each_rank_s_cpus_lie_within_the_task_s(bind, expected):
    ranks = [Rank(local, len(expected)) for local in range(len(expected))]
    assert [binding.cpus_of(SHARE, range(4), rank, bind) for rank in ranks] == expected


@pytest.mark.parametrize("bind", ["map_cpu:0,8", "map_cpu:x", "map_ldom:5", "boards"])
def test_a_binding_that_cannot_hold_is_refused(bind):
    with pytest.raises(Failure):
        binding.cpus_of(SHARE, range(4), Rank(0, 1), bind)


def test_the_closest_gpu_is_the_one_that_the_rank_s_cores_were_taken_for():
    found = [binding.gpus_of(SHARE, (0, 1), range(4), Rank(n, 4), "closest") for n in range(4)]
    assert found == [["2"], ["2"], ["3"], ["3"]]


def test_mpich_and_pals_are_told_each_rank_s_cpus():
    found = mpi_variables.for_binding([SHARE], "/agent")
    assert found["HYDRA_BINDING"] == "user:6+7+14+15,2+3+10+11"
    assert found["PALS_CPU_BIND"] == "list:6,7,14,15:2,3,10,11"
    other = SHARE._replace(host="host2", cores=(0, 1, 2, 3))
    assert mpi_variables.for_binding([SHARE, other], "/agent")["HYDRA_BINDING"] == "core:2"


def step(line, shares=(SHARE,), **environment):
    return plan_step(read_options(line.split(), environment), shares, is_of_script=True)


def test_a_small_step_s_ranks_run_near_their_gpus(tmp_path):
    (seat,) = Seats([SHARE], f"{tmp_path}/mark").take(step("-n2 -c1 --gpus-per-task=1 app"))
    assert (seat.cores, seat.gpus) == ([0, 2], [0, 1])


def test_a_step_gets_what_another_has_left(tmp_path):
    code = f"""
from pilot.worker.wrappers.seats import *
share = Share.read({SHARE.line()!r})
Seats([share], "{tmp_path}/mark").take(Step([], [0], 1, 1, 2, 1, 0, True))
print(flush=True), input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        first.stdout.readline()
        (seat,) = Seats([SHARE], f"{tmp_path}/mark").take(step("-n1 -c2 --gres=gpu:1 app"))
        first.communicate(b"\n")
    assert (seat.cores, seat.gpus) == ([2, 3], [1])


def test_the_command_s_own_words_and_a_plugin_s_options_pass_untouched():
    line = "-lun2 --mpi pmix --container-image alpine --cpu_bind=none --exact sh -c 4 -n"
    options = read_options(line.split(), {})
    assert options.passed == ["--label", "--unbuffered", "--mpi=pmix", "--container-image=alpine"]
    assert (options.command, options.number("ntasks")) == (["sh", "-c", "4", "-n"], 2)


@pytest.mark.parametrize("name", ["n2", "host2", "host2.site"])
def test_a_node_goes_by_its_host_s_name_too(name):
    shares = [SHARE, SHARE._replace(node="n2", host="host2.site")]
    assert step(f"-N1 -n1 -w {name} app", shares).required == [1]


@pytest.mark.parametrize("line", ["-n1 a : -n1 b", "--het-group=1 a", "-n x a", "-N 0 a", "-n"])
def test_what_cannot_stay_within_the_task_is_refused(line):
    with pytest.raises(Failure):
        step(line)
