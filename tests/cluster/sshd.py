"""Makes the lab's hosts as foreign to each other as real SSH hosts are."""

import contextlib
import os
import shlex
from pathlib import Path

from tests.support import until

HOME = "/run/tmp/home"  # each host has its own


def give_private_homes(lab, hosts, profile=""):
    """Start-up files talk, as they do at many sites. `profile` is for login shells."""
    with open(lab.dir / "etc" / "sshd_config", "a") as config:
        config.write(f"SetEnv HOME={HOME}\n")
    script = f"""
        mkdir {HOME} && cd {HOME}
        echo 'echo Welcome; echo Quota is low >&2' | tee .bashrc >.bash_profile
        printf '%s\\n' {shlex.quote(profile)} >>.bash_profile
    """
    for host in hosts:
        lab.as_user("bash", "-c", script, host=host)
    reconfigure(lab, hosts)


def give_shared_home(lab, host, home):
    home.mkdir()
    lab.hand_over(home)
    with open(lab.dir / "etc" / "sshd_config", "a") as config:
        config.write(f"SetEnv HOME={home}\n")
    reconfigure(lab, [host])


def start(lab, host, port, *settings):
    """One more sshd, whose `settings` go before the lab's own."""
    config = lab.dir / host / f"sshd-{port}"
    usual = (lab.dir / "etc" / "sshd_config").read_text()
    config.write_text("\n".join([*settings, f"Port {port}", "PidFile none", usual]))
    log = Path(f"{config}.log")
    lab("on", host, "/usr/sbin/sshd", "-f", config, "-E", log)
    until(lambda: "listening on 0.0.0.0" in log.read_text(), what="sshd's start")
    return log


def reconfigure(lab, hosts):
    def starts(host):
        return (lab.dir / host / "sshd.log").read_text().count("listening on 0.0.0.0")

    for host in hosts:
        before = starts(host)
        lab("on", host, "bash", "-c", "kill -HUP $(</run/sshd.pid)")
        until(lambda host=host, before=before: starts(host) > before, what="sshd's restart")


def processes(lab, host, text):
    """The ids of those of the host's processes whose command line holds `text`."""
    network = lab("on", host, "readlink", "/proc/self/ns/net").strip()
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            is_there = os.readlink(folder / "ns" / "net") == network
            if is_there and text.encode() in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found
