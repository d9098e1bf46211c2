"""The SSH backends against the lab's real sshd, without a server.

They run outside the lab, and `~/.ssh/config` leads every connection into it.
"""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import threading
from dataclasses import replace

import pytest

from autoalloc import queue as queues
from autoalloc.backends import open_backend
from autoalloc.backends.base import Accepted, BackendError
from autoalloc.backends.host import Unanswered
from autoalloc.backends.ssh.remote_host import RemoteHost
from tests.backends.probe import Site, option
from tests.cluster import sshd
from tests.cluster.lab import USER
from tests.support import until

HOSTS = ("cn1", "cn2", "cn3")
STAYS = "export PROBE_STAYS=1"
SSH = shutil.which("ssh")
SECRET = "the-secret-key"


class SshSite(Site):
    """Connections outlive a call, so all calls share one loop."""

    def __init__(self, root, lab):
        super().__init__(root, lambda home: None)
        self.lab, self.ssh = lab, root / ".ssh"
        self.home = replace(self.home, access=self._access)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.ssh.mkdir()
        shutil.copy(lab.dir / "etc" / "known_hosts", self.ssh)
        shutil.copy(lab.dir / "etc" / "user_key", self.ssh / "id_ed25519")
        self.configure()
        lab.hand_over(self.seen)
        self.restart()

    def _access(self, addresses, port):
        return json.dumps({"key": SECRET, "addresses": addresses, "port": port})

    def __getattr__(self, name):
        return lambda *arguments: self.run(getattr(self.backend, name)(*arguments))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def configure(self, text=""):
        into_lab = shlex.join([*self.lab.prefix("login"), SSH, "-qW", "%h:%p", "login"])
        files = f"UserKnownHostsFile {self.ssh}/known_hosts\nIdentityFile {self.ssh}/id_ed25519"
        usual = f"Host *\nUser {USER}\nProxyCommand {into_lab}\n{files}\n"
        (self.ssh / "config").write_text(f"{text}\n{usual}")

    def restart(self, site=("ssh", None)):
        if self.backend:
            self.close()
        self.backend = open_backend(queues.Site(*site), self.home)

    def pool(self, size=1, hosts=HOSTS, **keys):
        return self.order("ssh", size, hosts=hosts, **keys)


@pytest.fixture
def site(lab, tmp_path, monkeypatch):
    for name, value in {"HOME": str(tmp_path), "SSH_AUTH_SOCK": "", **lab.env}.items():
        monkeypatch.setenv(name, value)
    # ssh goes by the account's home, not by $HOME, and would look for the hosts outside the lab.
    ssh = tmp_path / "bin" / "ssh"
    ssh.parent.mkdir()
    ssh.write_text(f'#!/bin/sh\nexec {SSH} -F {tmp_path}/.ssh/config "$@"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    site = SshSite(tmp_path, lab)
    profile = f"export PQ_DIR=~/{shlex.quote(site.hostile)}; read -r line"
    sshd.give_private_homes(lab, ["login", *HOSTS], profile)
    yield site
    site.close()
    site.run(asyncio.sleep(0))
    site.loop.call_soon_threadsafe(site.loop.stop)


def test_values_stay_text_and_the_key_stays_in_a_private_file(site, lab):
    text = site.hostile
    teardown = "echo torn down on $HOSTNAME"
    order = site.pool(2, tags=(text,), walltime=60, setup=STAYS, teardown=teardown)
    assert site.submit(order) == Accepted("cn1")
    probes = site.probes(2)
    assert sorted(probe["host"] for probe in probes) == ["cn1", "cn2"]
    for probe in probes:
        assert (option(probe, "--tag"), option(probe, "--walltime")) == (text, "60s")
        access, host = option(probe, "--access"), probe["host"]
        assert access.startswith(f"{sshd.HOME}/{text}/remote/")
        assert lab("on", host, "stat", "-c", "%a", access) == "600\n"
        assert lab("on", host, "grep", "-rlZ", SECRET, sshd.HOME) == f"{access}\0"
        assert SECRET not in json.dumps(probe)
        assert not sshd.processes(lab, host, SECRET)

    site.restart()
    assert [listed.state for listed in site.list([order])] == ["running"]
    site.cancel(order, "cn1")
    assert site.ended(order).started
    assert "torn down on cn2" in site.logs(order)
    assert not lab("on", "cn1", "grep", "-rl", SECRET, sshd.HOME, check=False)
    until(lambda: not sshd.processes(lab, "cn1", "PQ_RELAY"), what="the relay's end")
    site.discard(order)
    assert not lab("on", "cn2", "find", sshd.HOME, "-name", "pq-*")
    assert not site.ran_hostile_text()


def test_it_picks_hosts_that_are_free_and_answer(site, lab):
    first = site.pool(hosts=("cn1:1", *HOSTS), setup=STAYS)
    assert site.submit(first) == Accepted("cn1")
    site.restart()
    second = replace(site.pool(hosts=("cn1", f"{USER}@cn2", "cn3"), setup=STAYS), excluded=("cn2",))
    assert site.submit(second) == Accepted("cn3")
    refusal = site.submit(site.pool(2))
    assert not refusal.permanent
    assert site.submit(site.pool(setup="exit 7")) == Accepted("cn2")
    failing = site.pool(setup="echo no module; exit 7")
    until(lambda: site.submit(failing) == Accepted("cn2"), what="cn2 to be free again")
    assert site.ended(failing).reason == "exit code 7 on cn2"
    assert "no module" in site.logs(failing)

    site.probes(2)
    lab("kill-node", "cn1")
    silent, other = site.list([first, second])
    assert (silent.state, other.state, other.reason) == ("running", "running", None)
    assert "cn1" in silent.reason
    lab("revive-node", "cn1")
    assert site.ended(first).interrupted


def test_a_key_that_is_not_known_is_accepted_only_where_ssh_would(site, lab):
    def refusal(site_key, order):
        site.restart(site_key)
        outcome = site.submit(order)
        assert outcome.permanent
        return outcome.message

    known = (site.ssh / "known_hosts").read_text()
    another = (lab.dir / "etc" / "user_key.pub").read_text()
    for known_hosts, config in [
        ("", ""),
        (f"* {another}", ""),
        (f"* {another}", "StrictHostKeyChecking accept-new"),
        ("", "UserKnownHostsFile none"),
        (known, "Host cn1\nProxyJump cn2\nHost cn2\nUserKnownHostsFile /dev/null"),
    ]:
        (site.ssh / "known_hosts").write_text(known_hosts)
        site.configure(config)
        assert "host key of cn" in refusal(("ssh", None), site.pool(hosts=("cn1",)))
    assert "host key of cn2" in refusal(("slurm", "cn2"), site.order("slurm", walltime=60))
    assert not any("Accepted" in (lab.dir / host / "sshd.log").read_text() for host in HOSTS)

    (site.ssh / "known_hosts").write_text("")
    site.configure("StrictHostKeyChecking accept-new")
    site.restart()
    assert site.submit(site.pool(hosts=("cn1",))) == Accepted("cn1")
    assert known.split()[2] in (site.ssh / "known_hosts").read_text()


def test_aliases_jump_hosts_and_the_agent(site, monkeypatch, tmp_path):
    key = site.ssh / "elsewhere"
    (site.ssh / "id_ed25519").rename(key)
    site.configure(f"Host box\nHostName cn3\nProxyJump {USER}@cn2:22\nIdentityFile ~/.ssh/missing")
    refusal = site.submit(site.pool(hosts=("box",)))
    assert refusal.permanent
    assert "accepts none of your SSH keys" in refusal.message

    socket = site.lab.dir / "agent"
    monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
    with subprocess.Popen(["ssh-agent", "-Da", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            until(lambda: not subprocess.run(["ssh-add", "-q", key]).returncode, what="the agent")
            assert site.submit(site.pool(hosts=("box",))) == Accepted("box")
        finally:
            agent.terminate()
    (probe,) = site.probes(1)
    assert (probe["host"], probe["env"]["SSH_CLIENT"].split()[0]) == ("cn3", "10.77.0.3")
    assert "SSH_AUTH_SOCK" not in probe["env"]


def test_the_tunnel_and_the_key_go_with_a_job_that_is_no_longer_listed(site, lab):
    site.restart(("slurm", "login"))
    order = site.order("slurm", partition="stuck", walltime=60)
    batch_id = site.submit(order).batch_id
    lab("run", "scontrol", "update", f"job={batch_id}", "name=other")
    for key_stays in True, False:
        assert site.list([order]) == []
        assert bool(lab("run", "grep", "-rl", SECRET, sshd.HOME, check=False)) == key_stays
    until(lambda: not sshd.processes(lab, "login", "PQ_RELAY"), what="the relay's end")


def test_commands_get_their_words_and_input_unchanged(site, lab):
    host = RemoteHost("cn1", site.home, for_other_nodes=True)
    text = f"{site.hostile}\n\\ é\n}}\n\n"
    script = 'printf "%s|%s|" "$1" "$VALUE"; cat; printf oops >&2; exit 3'
    command = ["sh", "-c", script, "sh", text]
    done = site.run(host.run(command, stdin=text, env={"VALUE": text}))
    assert (done.code, done.stdout, done.stderr) == (3, f"{text}|{text}|{text}", "oops")
    assert site.run(host.run(["no-such-command"])).code == 127
    assert site.run(host.run(["sleep", "600"], timeout=1)).code in (-9, 137)

    running = asyncio.run_coroutine_threadsafe(host.run(["sleep", "601"]), site.loop)
    until(lambda: sshd.processes(lab, "cn1", "sleep\x00601"), what="the command")
    for pid in sshd.processes(lab, "cn1", f"sshd: {USER}"):
        os.kill(pid, 9)
    with pytest.raises(Unanswered):
        running.result()
    assert site.run(host.run(["true"])).code == 0
    lab("kill-node", "cn1")
    with pytest.raises(BackendError):
        site.run(host.run(["true"]))
    site.run(host.close())
    assert not site.ran_hostile_text()
