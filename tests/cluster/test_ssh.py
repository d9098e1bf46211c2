"""Both SSH modes through pq itself, against the lab's real sshd.

The server and the submitter are on a host whose folders no other host can see.
"""

import os
import signal
from pathlib import Path

import pytest

from tests.cluster import sshd
from tests.cluster.lab import USER
from tests.releases import until_connected
from tests.support import Pq, until

PRIVATE = Path("/run/tmp/private")
DESK = "gn2"  # stands for a workstation
MODES = {
    "ssh": "{backend: ssh, hosts: [cn1, cn2], nodes: 2, cpus: 2}",
    "submit_host": "{backend: slurm, submit_host: login, nodes: 2, cpus: 2, walltime: 10m}",
}
GATEWAY = {"ssh": "cn1", "submit_host": "login"}


class Workstation(Pq):
    def __init__(self, root, lab):
        super().__init__(root, lab)
        self.env |= {"PQ_DIR": str(PRIVATE / "pq"), "PQ_HOST": "127.0.0.1"}
        self.env |= {"HOME": str(PRIVATE), "SSH_AUTH_SOCK": ""}
        lab.as_user("mkdir", "-m", "700", PRIVATE, PRIVATE / "pq", host=DESK)
        self.shell("cp", "-r", lab.home / ".ssh", ".")

    def command(self, *argv, host=None):
        return super().command("env", "-C", PRIVATE, *argv, host=DESK)

    def shell(self, *argv, **options):
        return self.lab.as_user("env", "-C", PRIVATE, *argv, host=DESK, **options)

    def write_queues(self, text):
        self.shell("tee", "pq/queues.yaml", input=text)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def far_home(lab, tmp_path, mode):
    """A pool's machines share nothing. A cluster's nodes share a home with their login node."""
    if mode == "ssh":
        sshd.give_private_homes(lab, ["cn1", "cn2"])
        return sshd.HOME
    sshd.give_shared_home(lab, "login", tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def pq(lab, tmp_path, mode, far_home):
    driver = Workstation(tmp_path, lab)
    driver.write_queues(f"queues: {{far: {MODES[mode]}}}\nserver: {{poll_interval: 1s}}")
    yield driver
    lab("down")
    driver.end_children()


def test_a_two_node_task_runs_through_a_broken_tunnel_and_a_restart(pq, lab, mode, far_home):
    ranks = pq("run", "--nodes", 2, "mpirun.openmpi", "uname", "-n").stdout
    assert sorted(ranks.split()) == ["cn1", "cn1", "cn2", "cn2"]

    steps = 'for step; do until [ -e "$0/$step" ]; do sleep 0.2; done; echo $step $(uname -n); done'
    names = ("begun", "cut", "restarted")
    job = pq.submit("--nodes", 2, "--each-node", "sh", "-c", steps, pq.cwd, *names)

    def take_step(name):
        (pq.cwd / name).touch()
        until(lambda: pq("logs", job).stdout.count(name) == 2, what=f"the output of {name}")

    take_step("begun")
    connections = sshd.processes(lab, GATEWAY[mode], f"sshd: {USER}")
    assert connections
    for pid in connections:
        os.kill(pid, signal.SIGKILL)
    take_step("cut")
    pq("server", "restart")
    take_step("restarted")
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1
    lines = sorted(pq.shell("cat", f"pq-{job}.out").splitlines())
    assert lines == [f"{name} {host}" for name in names for host in ("cn1", "cn2")]
    assert len(pq.allocations()) == 1

    pq("server", "stop")
    lab.until_empty()
    for host in "login", "cn1", "cn2":
        for text in "--allocation", "PQ_RELAY":
            until(lambda h=host, t=text: not sshd.processes(lab, h, t), what=f"{host} to be clear")
    assert not lab("on", "cn1", "find", far_home, "-name", "access.json")


def test_nothing_runs_until_the_host_key_is_known(pq, lab, mode, far_home):
    known_hosts = lab.dir / "etc" / "known_hosts"
    keys = known_hosts.read_text()
    known_hosts.write_text("")
    job = pq.submit("printenv", "HOME", "PWD")
    until(lambda: pq.json("alloc", "list")[0]["state"] == "paused", what="the pause")
    assert f"The host key of {GATEWAY[mode]} is unknown" in pq("why", job).stdout
    assert "Accepted" not in (lab.dir / GATEWAY[mode] / "sshd.log").read_text()

    known_hosts.write_text(keys)
    pq("alloc", "test", "far")
    pq("alloc", "resume", "far")
    pq("wait", job)
    assert pq("logs", job).stdout == f"{far_home}\n" * 2


def test_a_two_node_task_runs_through_an_upgrade(pq, installed):
    steps = 'echo before; until [ -e "$0/go" ]; do sleep 0.2; done; echo after'
    job = pq.submit("--nodes", 2, "--each-node", "sh", "-c", steps, pq.cwd)
    until(lambda: pq("logs", job).stdout.count("before") == 2, what="both nodes' output")
    installed.upgrade()
    pq("server", "restart")
    assert [worker["outdated"] for worker in until_connected(pq, 2)] == [True, True]
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq("logs", job).stdout.count("after") == 2 and pq.task(job)["attempt"] == 1
    assert len(pq.allocations()) == 1
