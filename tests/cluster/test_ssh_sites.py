"""SSH and networks as real sites have them. Each test puts many to one lab."""

import json
import re
import sys

import pytest

from tests.cluster import ssh_configs, sshd
from tests.support import until

FAR_ACCOUNT = 'echo "far:*:42002:42002::/:$(command -v zsh)" >>passwd'
pytestmark = pytest.mark.lab(LAB_ACCT="1", hook=FAR_ACCOUNT)

DESK = "gn2"


def make_key(lab, name, passphrase=""):
    path = lab.home / ".ssh" / name
    lab.as_user("ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path)
    return path


def authorized(lab, *keys):
    """The setting that admits these keys beside the lab's."""
    files = [lab.dir / "etc" / "user_key", *keys]
    return "AuthorizedKeysFile " + " ".join(f"{file}.pub" for file in files)


def queue_file(queues, server="poll_interval: 1s", **defaults):
    text = json.dumps({name: {"cpus": 1} | defaults | keys for name, keys in queues.items()})
    return f"queues: {text}\nserver: {{{server}}}"


def test_pq_logs_in_with_every_configuration_that_ssh_does(lab):
    authority, locked = make_key(lab, "authority"), make_key(lab, "locked", "secret")
    signed = [make_key(lab, "signed"), make_key(lab, "locked-signed", "secret")]
    sign = ("ssh-keygen", "-q", "-s", authority, "-I", "lab")
    lab.as_user(*sign, "-n", "user", *(f"{key}.pub" for key in signed))
    host_key = lab.dir / "etc" / "host_key.pub"
    lab("run", *sign, "-h", "-n", "cn4", host_key)
    certificate = f"HostCertificate {lab.dir}/etc/host_key-cert.pub"
    sshd.start(lab, "cn4", 2206, f"TrustedUserCAKeys {authority}.pub", certificate)
    config = lab.dir / "etc" / "sshd_config"
    config.write_text(f"{authorized(lab, locked)}\n{config.read_text()}")
    sshd.reconfigure(lab, ["cn4"])
    for host, address in ("login", "fd00:77::1/64"), ("cn4", "fd00:77::5/64"):
        lab("on", host, "ip", "address", "add", address, "dev", "eth0", "nodad")

    script = ("ssh-agent", sys.executable, ssh_configs.__file__, host_key.read_text())
    found = json.loads(lab.as_user(*script, timeout=300))
    refusals = {name: found.pop(name) for name in ssh_configs.REFUSED}
    assert found == (
        dict.fromkeys([*ssh_configs.BY_ASYNCSSH, "no ssh program"], "Builtin")
        | dict.fromkeys(ssh_configs.BY_SSH, "Program")
    )
    assert refusals["an unknown host"].startswith("UnknownKey: The host key of t is unknown")
    assert refusals["another known host's key"].startswith("UnknownKey")
    assert refusals["a revoked host"].startswith("UnknownKey")
    assert refusals["a locked key"].startswith("NoAcceptedKey")
    assert not {"asked", "local", "own"} & {file.name for file in (lab.home / ".ssh").iterdir()}
    until(lambda: not sshd.processes(lab, "login", "ssh\0"), what="the end of every ssh")


def test_strict_servers_and_odd_accounts_run_tasks(pq, lab, tmp_path):
    def far_account(port, profile):
        home = lab.dir / "home" / str(port)
        home.mkdir()
        (home / ".bash_profile").write_text(profile)
        (home / ".zprofile").write_text("echo Welcome; export PQ_DIR=~/of-zsh\n")
        lab("run", "chown", "-R", "far", home)
        sshd.start(lab, "cn3", port, f"SetEnv HOME={home}")
        return {"backend": "ssh", "hosts": [f"far@cn3:{port}"]}

    pools = {"zsh": far_account(2201, "exec zsh -l"), "exits": far_account(2202, "echo Bye; exit")}
    sshd.start(lab, "cn4", 2201, "MaxSessions 1", "DisableForwarding yes")
    pools["one"] = {"backend": "ssh", "hosts": ["cn4:2201"]}
    sshd.start(lab, "cn4", 2202, "MaxSessions 1", "AllowTcpForwarding no")
    pools["command"] = {
        "backend": "ssh",
        "hosts": ["box"],
        "ssh_command": "ssh -p 2202 -o 'HostName cn4'",
    }
    sites = {}
    for most in 1, 2, 4:
        sshd.start(lab, "login", 2200 + most, f"MaxSessions {most}")
        keys = {"submit_host": f"login:{2200 + most}", "walltime": "10m", "max_pending": 4}
        sites[f"sessions{most}"] = {"backend": "slurm", "partition": "cpu"} | keys
    sites["sessions2"]["ssh_command"] = "ssh"
    pq.write_queues(queue_file(pools | sites, idle_timeout="2s"))
    pq("server", "start", host=DESK)

    # The far account sees the first folder and cannot write there. It cannot enter the second.
    folders = {"zsh": lab.home / "open", "exits": lab.home / "closed"}
    lab.as_user("mkdir", "-m", "755", folders["zsh"])
    lab.as_user("mkdir", "-m", "700", folders["exits"])
    jobs = {
        name: pq.submit("--alloc", name, "--array", "1-2", "pwd", cwd=folders.get(name, pq.cwd))
        for name in pools | sites
    }
    single = pq.submit("--alloc", "zsh", "id", "-u", cwd=folders["zsh"])
    pq("wait", "all")
    for name, job in jobs.items():
        folder = lab.dir / "home" / "2202" if name == "exits" else folders.get(name, pq.cwd)
        assert pq("logs", job).stdout.count(f"{folder}\n") == 2, name
    assert (folders["zsh"] / f"pq-{single}.out").read_text() == "42002\n"
    assert (lab.dir / "home" / "2201" / "of-zsh" / "remote").is_dir()
    assert not (lab.dir / "home" / "2201" / "~").exists()
    assert "no more sessions" not in (lab.dir / "login" / "sshd-2201.log").read_text()
    pq("server", "stop")
    until(lambda: not sshd.processes(lab, DESK, "ssh\0"), what="the end of every ssh")


def test_a_second_factor_is_passed_through_the_users_master(pq, lab):
    second = make_key(lab, "second")  # stands for a one-time code
    log = sshd.start(
        lab,
        "cn4",
        2204,
        "AuthenticationMethods publickey,publickey",
        "LogLevel VERBOSE",
        authorized(lab, second),
    )
    with open(lab.home / ".ssh" / "config", "a") as config:
        config.write("Host guarded\nHostName cn4\nPort 2204\n")
        config.write("ControlMaster auto\nControlPath ~/.ssh/%C\nControlPersist 600\n")
        config.write("Host behind\nHostName cn3\nProxyJump guarded\n")

    def log_in():
        lab.as_user("sh", "-c", f"ssh -n -i {second} guarded true >/dev/null 2>&1")

    pq.start(
        queue_file({"far": {"hosts": ["guarded"]}, "via": {"hosts": ["behind"]}}, backend="ssh")
    )
    job = pq.submit("--alloc", "far", "sh", "-c", "echo begun; until [ -e go ]; do sleep 0.2; done")
    until(lambda: pq.json("alloc", "list")[0]["state"] == "paused", what="the pause")
    assert "Log in again with `ssh guarded` on login" in " ".join(pq("why", job).stdout.split())
    log_in()
    pq("alloc", "resume", "far")
    pq.until_state(job, "running")

    def is_advised():
        (live,) = (each for each in pq.allocations() if each["state"] == "running")
        return "Log in again with `ssh guarded`" in (live["reason"] or "")

    assert not is_advised()
    lab.as_user("ssh", "-O", "exit", "guarded")
    until(is_advised)
    attempts = log.read_text().count("Connection from")
    (worker_log,) = lab.home.glob(".pq/remote/*/log")
    until(lambda: "No server answers" in worker_log.read_text(), what="the worker's complaint")
    assert log.read_text().count("Connection from") == attempts
    log_in()
    (pq.cwd / "go").touch()
    pq("wait", job)
    assert pq.task(job)["attempt"] == 1
    assert pq("run", "--alloc", "via", "uname", "-n").stdout == "cn3\n"

    pq.kill_server()
    until(lambda: not sshd.processes(lab, "login", "BatchMode"), what="the end of pq's ssh")
    until(lambda: not sshd.processes(lab, "cn4", "PQ_RELAY"), what="the relay's end")
    assert lab.as_user("ssh", "-n", "guarded", "uname", "-n") == "cn4\n"


def test_workers_use_any_address_of_the_login_node_or_name_those_they_tried(pq, lab):
    def ip(host, *lines):
        lab("on", host, "ip", "-batch", "-", input="\n".join(lines))

    ip(
        "login",
        "address add 10.78.0.1/32 dev eth0 label eth0:1",
        "address add 10.79.0.1/32 dev eth0",
        "address add fd00:77::1/64 dev eth0 nodad",
    )
    ways = {
        "cn1": ["route add 10.78.0.1 dev eth0"],
        "cn2": ["route add 10.79.0.1 dev eth0"],
        "cn3": ["address add fd00:77::4/64 dev eth0 nodad"],
        "cn4": [],
    }
    queues = {}
    for host, lines in ways.items():
        ip(host, *lines, "rule add to 10.77.0.1 ipproto tcp dport 20000-31999 unreachable")
        keys = {"backend": "slurm", "walltime": "10m", "extra_args": [f"--nodelist={host}"]}
        queues |= {f"{host}-direct": keys, f"{host}-relayed": keys | {"submit_host": "login"}}
    pq.start(queue_file(queues, "poll_interval: 2s, port: 20000"))
    jobs = {name: pq.submit("--alloc", name, "true") for name in queues}
    pq("wait", *(job for name, job in jobs.items() if "cn4" not in name))

    for name, advice in ("cn4-direct", "`port` under `server:`"), ("cn4-relayed", "20000 to 31999"):
        until(lambda n=name: "No server" in pq("alloc", "logs", f"{n}.1").stdout, what="the line")
        line = pq("alloc", "logs", f"{name}.1").stdout.splitlines()[-1]
        tried = re.findall(r"(\S+):\d+ \(no route\)", line)
        assert sorted(tried) == ["10.77.0.1", "10.78.0.1", "10.79.0.1", "[fd00:77::1]"]
        assert advice in line
