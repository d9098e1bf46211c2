"""The script that a PBS job runs, under stand-ins for PBS's commands."""

import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from autoalloc import queue as queues
from autoalloc.backends import open_backend
from autoalloc.backends.host import Place
from autoalloc.backends.pbs.qsub import qsub_command
from pilot.client.environment import capture
from tests.backends.probe import Site, option
from tests.backends.recordings import recorded

STAND_INS = Path(__file__).parent / "pbs_stand_ins"
JOB = "29.pbs-login"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{STAND_INS}:{os.environ['PATH']}")
    monkeypatch.setenv("JOB_SCRIPT", str(tmp_path / "script"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    return Site(tmp_path, lambda home: open_backend(queues.Site("pbs"), home))


@pytest.fixture
def job_variables(tmp_path):
    def variables(node_file, **more):
        (tmp_path / "nodes").write_text("".join(f"{host}\n" for host in node_file.split()))
        return more | {
            "HOME": str(tmp_path),
            "PBS_JOBID": JOB,
            "PBS_NODEFILE": str(tmp_path / "nodes"),
            "JOB_OUTPUT": str(tmp_path / "output"),
        }

    return variables


@pytest.fixture
def start_job(tmp_path, job_variables):
    """Starts the submitted script with no more than PBS gives it."""
    jobs = []

    def start(node_file, **more):
        env = job_variables(node_file, PATH=f"{STAND_INS}:/usr/bin:/bin", **more)
        with open(env["JOB_OUTPUT"], "a") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            jobs.append(subprocess.Popen(["bash", tmp_path / "script"], env=env, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.terminate()
        job.wait()


def submit(site, nodes, **keys):
    order = site.order("pbs", nodes, **{"walltime": 600} | keys)
    assert site.submit(order).batch_id == JOB
    return order


@pytest.mark.parametrize("node_file", ["a b c", "a a b b b c"])
def test_one_worker_per_node_with_the_servers_environment(site, start_job, monkeypatch, node_file):
    monkeypatch.setenv("MINE", f"{site.hostile}\n,\\")
    monkeypatch.setenv("PBS_JOBID", "1.the-servers-own")
    submit(site, 3, tags=(site.hostile,))
    before = int(time.time())
    assert start_job(node_file).wait() == 0
    probes = site.probes(3)
    assert sorted(probe["env"]["PBS_NODENUM"] for probe in probes) == ["0", "1", "2"]
    for probe in probes:
        assert probe["env"]["MINE"] == os.environ["MINE"]
        assert probe["env"]["PBS_JOBID"] == option(probe, "--batch-id") == JOB
        assert "NCPUS" not in probe["env"]
        assert option(probe, "--tag") == site.hostile
        assert before - 1 <= int(option(probe, "--ends-at")) - 600 <= time.time() + 1
    assert not site.ran_hostile_text()


def test_workers_have_the_servers_umask(site, start_job):
    usual = os.umask(0o027)
    try:
        order = submit(site, 1, setup="umask")
    finally:
        os.umask(usual)
    assert start_job("a").wait() == 0
    assert site.logs(order) == "0027\n"


def test_workers_end_with_what_pbs_granted_if_that_is_sooner_whatever_the_date(site, start_job):
    submit(site, 1)
    text = recorded("qstat-plain-running").stdout.replace("2026", "2020").replace("Fri ", "")
    before = int(time.time())
    assert start_job("a", QSTAT_PRINTS=text, TZ="Asia/Tokyo").wait() == 0
    assert before - 1 <= int(option(site.probes(1)[0], "--ends-at")) - 590 <= time.time() + 1


@pytest.mark.parametrize(("state", "seconds"), [("R", 590), ("Q", 9)])
def test_a_shrunk_job_ends_when_pbs_says_or_else_at_its_shortest(site, start_job, state, seconds):
    site.submit(replace(site.order("pbs", walltime=3600), min_walltime=9))
    text = recorded("qstat-plain-running").stdout.replace("2026", "2020")
    before = int(time.time())
    start_job("a", QSTAT_PRINTS=text.replace("job_state = R", f"job_state = {state}")).wait()
    assert before - 3 <= int(option(site.probes(1)[0], "--ends-at")) - seconds <= time.time() + 1


@pytest.mark.parametrize(
    ("node_file", "hosts", "gpus", "words"),
    [
        ("a", "a/0*4", 2, "gave 1 of 2 hosts"),
        ("a b c", "a/0*2+b/0+c/0", 2, "gave 3 hosts"),
        ("a b", "a/0*3+b/0", 2, "gave 1 CPUs on a host"),
        ("a b", "a/0*2+b/0*2", 1, "gave 1 GPUs"),
        ("a b", "a/0*2+b/0*2", 2, ""),
    ],
)
def test_totals_must_be_spread_as_declared(site, start_job, node_file, hosts, gpus, words):
    order = submit(site, 2, omit=("select",), cpus=2, gpus=1)
    listing = f"    exec_host = {hosts}\n    Resource_List.ngpus = {gpus}\n"
    assert start_job(node_file, QSTAT_PRINTS=listing).wait() == bool(words)
    assert words in site.logs(order)


@pytest.mark.parametrize(
    ("keys", "usable", "fails"),
    [
        ({}, 1, True),
        ({"exclusive": True, "mem": 1 << 30}, 2, True),  # the two threads of a core
        ({}, 60, False),  # the site keeps some for itself
        ({"cpus": 1, "exclusive": True}, 1, False),
        ({"constraint": "ncpus=2"}, 2, False),
    ],
)
def test_a_whole_node_that_is_confined_to_one_cpu_is_not_used(site, start_job, keys, usable, fails):
    sizes = f"nproc() {{ echo {usable}; }}; getconf() {{ echo 64; }}"
    order = submit(site, 1, **keys)
    with open(site.home.folder / "allocations" / order.token / "environment", "a") as file:
        file.write(sizes)
    assert start_job("a").wait() == fails
    assert ("`cpus` and `mem`" in site.logs(order)) == fails


def test_one_nodes_failure_fails_the_job_and_spares_the_other(site, start_job):
    order = submit(site, 2, setup="((PBS_NODENUM == 0)) || ls /no/such/module")
    assert start_job("a b").wait() == 2
    assert len(site.probes(1)) == 1
    assert "/no/such/module" in site.logs(order)


def test_when_it_is_deleted_the_job_waits_for_each_nodes_teardown(site, start_job):
    teardown = "sleep 0.5; echo torn down $PBS_NODENUM"
    order = submit(site, 2, setup="export PROBE_STAYS=1", teardown=teardown)
    job = start_job("a b")
    site.probes(2)
    os.killpg(job.pid, signal.SIGTERM)
    job.wait()
    assert site.logs(order) == "torn down 0\ntorn down 1\n"


def test_too_few_hosts_and_an_unshared_folder_are_named(site, start_job, tmp_path):
    order = submit(site, 2)
    assert start_job("a a").wait() == 1
    assert "place=scatter" in site.logs(order)
    site.discard(order)
    assert start_job("a b").wait() == 1
    assert "Set PQ_DIR to a folder that the nodes share" in (tmp_path / "output").read_text()


@pytest.mark.parametrize(
    ("folder", "output"),
    [("/home/a.b/.pq", "/home/a.b/.pq/log"), ("/home/zoé", os.devnull), ("/a/$(b)", os.devnull)],
)
def test_pbs_is_given_only_a_plain_path_for_the_jobs_output(site, folder, output):
    command = qsub_command(site.order("pbs", walltime=60), Place(folder, folder, ("pq",)))
    assert command[command.index("-o") + 1] == output


def test_a_node_without_pq_says_what_to_do(site, start_job):
    site.backend = open_backend(queues.Site("pbs"), replace(site.home, pq_command=("/no/python",)))
    order = submit(site, 1)
    assert start_job("a").wait() == 127
    assert "has no /no/python. Install pq there, and set the queue's pq_command." in site.logs(
        order
    )


def test_local_is_the_nodes_of_the_users_own_job(site, job_variables, monkeypatch):
    for name, value in job_variables("a a b b").items():
        monkeypatch.setenv(name, value)
    site.backend = open_backend(queues.Site("local"), site.home)
    order = site.order("local", 2, hosts=("a", "b"), setup="export PROBE_STAYS=1; echo up")
    assert site.submit(order).batch_id == JOB
    assert sorted(probe["env"]["PBS_NODENUM"] for probe in site.probes(2)) == ["0", "1"]
    site.cancel(order, JOB)
    assert site.ended(order)
    assert site.logs(order).count("up\n") == 2


@pytest.mark.parametrize(
    ("place", "offers"), [("free", ["3", "1", None]), ("scatter:excl", [None, None, None])]
)
def test_local_offers_each_nodes_share_of_the_users_job(
    site, job_variables, monkeypatch, place, offers
):
    listing = f"    exec_host = a/0*2+b/3+a/\n\t1+c/0*4\n    Resource_List.place = {place}\n"
    for name, value in job_variables("a b a c", QSTAT_PRINTS=listing).items():
        monkeypatch.setenv(name, value)
    site.backend = open_backend(queues.Site("local"), site.home)
    order = site.order("local", 3, hosts=("a", "b", "c"))
    site.submit(order)
    probes = sorted(site.probes(3), key=lambda probe: probe["env"]["PBS_NODENUM"])
    assert [option(p, "--cpus") if "--cpus" in p["argv"] else None for p in probes] == offers
    assert site.ended(order).reason is None


def test_tasks_get_the_thread_count_that_the_user_set_and_not_pbs_s():
    job = {"PBS_JOBID": JOB, "NCPUS": "4"}
    assert capture(job | {"OMP_NUM_THREADS": "4"}) == b""
    assert capture(job | {"OMP_NUM_THREADS": "2"}) == b"OMP_NUM_THREADS=2"
