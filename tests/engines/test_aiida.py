"""Real CalcJobs, from a profile with SQLite and no broker."""

import json
import os
import re
import shutil
import signal
import textwrap

import pytest

from tests.cluster import sshd
from tests.cluster.lab import USER, Lab
from tests.engines.helpers import check_example, copy_example, finish, run, start, write
from tests.support import Pq, until

PRELUDE = """
import json, os, time, pytest
from aiida import engine, orm, plugins
from aiida.schedulers import SchedulerError

def make_code(transport, **settings):
    computer = orm.Computer("cluster", "login", "", transport, "pq", os.path.abspath("runs"))
    computer.set_minimum_job_poll_interval(0.2)
    computer.store().configure(safe_interval=0, use_login_shell=False, **settings)
    return orm.InstalledCode(computer, "/bin/bash", label="bash").store()

def inputs(code, **options):
    resources = {"num_machines": 1, "num_mpiprocs_per_machine": 1}
    options = {"resources": resources} | options
    return {"code": code, "x": orm.Int(1), "y": orm.Int(2), "metadata": {"options": options}}

Add = plugins.CalculationFactory("core.arithmetic.add")
"""


@pytest.fixture(scope="session")
def profile(tmp_path_factory):
    """Made once; its config holds absolute paths, so each test's copy is put at the same one."""
    driver = Pq(tmp_path_factory.mktemp("profile"))
    home = driver.cwd / "aiida"
    driver.env["AIIDA_PATH"] = str(home)
    options = ("-n", "--profile-name", "test", "--email", "a@example.org")
    run(driver, "verdi", "profile", "setup", "core.sqlite_dos", *options, "--broker", "none")
    return shutil.move(home, driver.cwd / "fresh"), home


@pytest.fixture
def verdi_run(profile):
    fresh, home = profile
    shutil.copytree(fresh, home)

    def command(pq, script):
        pq.env["AIIDA_PATH"] = str(home)
        return "verdi", "run", write(pq, "script.py", PRELUDE + textwrap.dedent(script))

    yield command
    shutil.rmtree(home)


@pytest.fixture
def lab(tmp_path, profile, verdi_run):
    """One whose user has the test's copy of the profile."""
    _, home = profile
    with Lab(tmp_path, show=[home]) as cluster:
        cluster.hand_over(home)
        yield cluster


def test_the_example_on_slurm_through_ssh(cluster, lab, verdi_run):
    variables = {name: cluster.env[name] for name in ("PATH", "PQ_DIR", "PYTHONPYCACHEPREFIX")}
    variables["HOME"] = cluster.cwd
    config = lab.dir / "etc" / "sshd_config"
    config.write_text(
        "KexAlgorithms curve25519-sha256@libssh.org\n"  # the name by which paramiko knows it
        "Subsystem sftp internal-sftp\n"
        f"SetEnv {' '.join(f'{name}={value}' for name, value in variables.items())}\n"
        + config.read_text()
    )
    sshd.reconfigure(lab, ["login"])
    script = f"""
        key = "{lab.home}/.ssh/lab_key"
        make_code("core.ssh", username="{USER}", key_filename=key, key_policy="AutoAddPolicy")
    """
    run(cluster, *verdi_run(cluster, script))
    copy_example(cluster, "aiida")
    output, _ = run(cluster, "verdi", "run", "workflow.py", "bash@cluster")
    check_example(cluster, output, models=1)
    assert output.endswith("sum: 3\n")


def test_pq_s_reasons_become_exit_codes(pq, verdi_run):
    pq.start()
    worker = pq.worker("--cpus", 4, "--mem", "4G", "--alloc", "lost")
    pq.worker("--cpus", 4, "--mem", "4G")
    script = """
        code = make_code("core.local")
        hoard = "python -c 'import time; held = b\\"x\\" * (99 << 20); time.sleep(999)'"
        cases = {
            "fine": {},
            "memory": {"max_memory_kb": 30_000, "append_text": hoard},
            "timeout": {"max_wallclock_seconds": 3, "append_text": "sleep 999"},
            "refused": {"custom_scheduler_commands": "#PQ --gpu 1"},
            "worker_lost": {"queue_name": "lost", "append_text": "touch $BEGAN.lost; sleep 999"},
            "walltime": {"queue_name": "brief", "append_text": "sleep 999"},
        }
        found = {}
        for name, options in cases.items():
            node = engine.run_get_node(Add, **inputs(code, **options)).node
            found[name] = node.exit_status, node.exit_message
        print(json.dumps(found))
    """
    pq.env["BEGAN"] = str(pq.cwd / "began")
    child = start(pq, *verdi_run(pq, script))
    until((pq.cwd / "began.lost").exists, timeout=120)
    os.kill(worker.pid, signal.SIGKILL)
    until(lambda: len(pq.json("jobs")) == 5)
    pq.worker("--cpus", 1, "--alloc", "brief", "--walltime", "10s")
    found = json.loads(finish(child)[0].splitlines()[-1])
    assert {name: status for name, (status, _) in found.items()} == {
        "fine": 0,
        "memory": 110,
        "timeout": 120,
        "refused": 131,
        "worker_lost": 140,
        "walltime": 120,
    }
    assert "Did you mean '--gpus'" in found["refused"][1]


def test_a_repeated_submit_a_kill_and_a_missing_server(pq, verdi_run):
    script = """
        import click, subprocess
        from aiida.cmdline.commands.cmd_computer import computer_test
        from aiida.schedulers import JobState
        code = make_code("core.local")
        computer_test(["cluster"], standalone_mode=False, obj=click.get_current_context().obj)

        def folder():
            given = inputs(code, scheduler_stdout="all of it", scheduler_stderr="all of it")
            given["metadata"]["dry_run"] = True
            return engine.run_get_node(Add, **given).node.dry_run_info["folder"]

        def pq(*words):
            subprocess.run(["pq", *words], check=True)

        for bad in ({"num_cores_per_machine": 1}, {"num_gpus_per_machine": 0.5}):
            resources = {"num_machines": 1, "num_mpiprocs_per_machine": 2} | bad
            with pytest.raises(ValueError, match=next(iter(bad))):
                engine.run(Add, **inputs(code, resources=resources))

        scheduler = code.computer.get_scheduler()
        with code.computer.get_transport() as transport:
            scheduler.set_transport(transport)
            first, second = folder(), folder()
            ids = [scheduler.submit_job(path, "_aiidasubmit.sh") for path in (first, second, first)]
            assert ids == ["1", "2", "1"]
            assert scheduler.kill_job("1")
            pq("forget", "1")
            assert not scheduler.kill_job("1")
            assert scheduler.parse_output(scheduler.get_detailed_job_info("1")) is None
            (info,) = scheduler.get_jobs(jobs=["1", "2"])
            assert (info.job_id, info.job_state) == ("2", JobState.QUEUED)
            assert info.submission_time.tzinfo and info.serialize()

            pq("server", "stop")
            assert [info.job_id for info in scheduler.get_jobs(jobs=["2"])] == ["2"]
            pq("server", "stop")
            assert scheduler.get_detailed_job_info("2")["retval"] == 0

            # A server in a new folder would list no job, and so have AiiDA take each as done.
            pq("server", "stop")
            os.rename(os.environ["PQ_DIR"], "away")
            with pytest.raises(SchedulerError, match="No server"):
                scheduler.get_jobs(jobs=["2"])
            with pytest.raises(SchedulerError, match="No server"):
                scheduler.get_detailed_job_info("2")
            os.rename("away", os.environ["PQ_DIR"])
            assert scheduler.submit_job(second, "_aiidasubmit.sh") == "2"

        assert scheduler._parse_joblist_output(0, "[motd] Welcome\\n[]\\n", "") == []
        for cut_short in ("", '[{"id": 1, "alloc":\\n'):
            with pytest.raises(SchedulerError):
                scheduler._parse_joblist_output(0, cut_short, "")
    """
    pq.write_queues("queues: {}")
    output, _ = run(pq, *verdi_run(pq, script))
    assert re.search(r"all \d+ tests succeeded", output), output


def test_no_option_is_dropped(pq, verdi_run):
    pq.start("queues: {here: {backend: local, cpus: 8, mem: 8G}}")
    script = """
        code = make_code("core.local")
        ranks = {"num_machines": 1, "num_mpiprocs_per_machine": 2}
        threads = ranks | {"num_cores_per_mpiproc": 2}
        cases = [
            {"resources": threads, "account": "project7"},
            {"resources": ranks, "custom_scheduler_commands": "#SBATCH --cpus-per-task=3"},
            {"resources": threads, "custom_scheduler_commands": "#SBATCH --exclusive"},
        ]
        for options in cases:
            shown = "echo share $PQ_CPUS $PQ_NUM_RANKS"
            node = engine.run_get_node(Add, **inputs(code, append_text=shown, **options)).node
            print(node.get_scheduler_stdout())
    """
    said = "".join(run(pq, *verdi_run(pq, script)))
    assert re.findall("share (.*)", said) == ["4 2", "6 2", "8 2"]
    assert "pq ignores account=project7" in said
