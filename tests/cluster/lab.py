"""The real Slurm cluster that `slurm-lab` builds in network namespaces."""

import compileall
import contextlib
import functools
import itertools
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY, until

SCRIPT = Path(__file__).parent / "slurm-lab"
NODES = ("cn1", "cn2", "cn3", "cn4", "gn1", "gn2")
SLURM = os.environ.get("PQ_TEST_SLURM") or "24.11"
USER, UID = "user", 42001

# Jobs of two nodes wait there for good. Slurm 24.11 refuses at once what exceeds the whole cluster.
NARROW = "PartitionName=narrow Nodes=cn[1-4] MaxNodes=1"

ACCOUNTING = {"LAB_ACCT": "1"}  # with limits and QOS enforced, as at most sites

CACHE = os.environ.get("LAB_CACHE") or f"{os.environ.get('TMPDIR') or '/tmp'}/slurm-lab-cache"
_CONTROLLERS = {"memory", "cpuset", "freezer", "devices", "cpuacct"}
_numbers = itertools.count(1)


@functools.cache
def why_unavailable():
    if os.geteuid():
        return "it needs root"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    needed = ("slurmctld", "slurmd", "munged", "sshd", "ip", "mpicc.openmpi", "mpicc.mpich")
    if missing := [name for name in needed if not shutil.which(name, path=path)]:
        return f"{', '.join(missing)} not found. On Debian 12, run `{SCRIPT} install`"
    if subprocess.run(["unshare", "-nmuC", "true"], capture_output=True).returncode:
        return "namespaces are not allowed here"
    mounts = map(str.split, Path("/proc/mounts").read_text().splitlines())
    mounted = {name for row in mounts if row[2] == "cgroup" for name in row[3].split(",")}
    if missing := sorted(_CONTROLLERS - mounted):
        return f"it needs cgroup v1, and these controllers are not mounted: {', '.join(missing)}"
    if not Path(CACHE, f"slurm-{SLURM}", "complete").exists():
        return f"Slurm {SLURM} is not unpacked. Run `LAB_SLURM={SLURM} {SCRIPT} get`"
    return None


def require_lab():
    if reason := why_unavailable():
        give_up = pytest.fail if os.environ.get("PQ_TEST_REQUIRE_CLUSTER") else pytest.skip
        give_up(f"no Slurm cluster: {reason}")


class Lab:
    """A site with cgroups, bound tasks and the task prolog of `site.sh`. `with` boots it.

    `folder` becomes the ordinary user's, on every host. Nodes have two real CPUs, or claim eight
    that nothing confines. `conf` holds more lines for slurm.conf, and `hook` more for LAB_HOOK.
    `show` names more paths that the user must reach. `settings` are `slurm-lab`'s own variables,
    such as LAB_ACCT="1".
    """

    def __init__(self, folder, *, eight_cpus=False, conf="", hook="", show=(), **settings):
        self.folder = folder
        self.dir = Path(f"/tmp/pq-lab-{os.getpid()}-{next(_numbers)}")
        self.home = self.dir / "home" / USER
        self.env = {"LAB_DIR": str(self.dir)}
        self._settings = {
            "LAB_SLURM": SLURM,
            "LAB_CONFINE": "memory,devices" if eight_cpus else "memory,cores,devices",
            "LAB_CONF": conf,
            "LAB_HOOK": str(SCRIPT.with_name("site.sh")),
            "PQ_TEST_HOOK": hook,
            "LAB_SHOW": "\n".join(map(str, [*installation(), folder, *show])),
        } | settings

    def __enter__(self):
        require_lab()
        _compile_pq()
        self.hand_over(self.folder)
        try:
            self("up")
        except BaseException:
            for log in sorted(self.dir.glob("login/*.log")):  # `down` removes them
                print(f"{log}:", *log.read_text(errors="replace").splitlines()[-10:], sep="\n  ")
            self("down")
            raise
        return self

    def __exit__(self, *_):
        self("down")

    def __call__(self, *args, check=True, **options):
        """Runs `slurm-lab ARGS` as root, and returns its output."""
        env = os.environ | self.env | self._settings
        return _output([SCRIPT, *args], check, **{"env": env, "cwd": "/"} | options)

    def as_user(self, *argv, host="login", check=True, env=None, **options):
        """Runs a command as the ordinary user, by default in `folder`, and returns its output."""
        self.hand_over(self.folder)
        options = {"cwd": self.folder, "env": self.for_user(os.environ) | (env or {})} | options
        return _output([*self.prefix(host), *argv], check, **options)

    def prefix(self, host):
        """What runs a command as the ordinary user, given the variables of `for_user`."""
        account = (f"--reuid={USER}", f"--regid={USER}", "--init-groups")
        return [str(SCRIPT), "on", host, "setpriv", *account]

    def for_user(self, env):
        """`env`, with the ordinary user's name and folders in place of root's."""
        kept = {name: env[name] for name in env if not name.startswith(("XDG_", "TMPDIR"))}
        return kept | self.env | {"HOME": str(self.home), "USER": USER, "LOGNAME": USER}

    def hand_over(self, folder):
        """Makes what a test has written there, as root, the ordinary user's."""
        for parent, _, files in os.walk(folder):
            for path in (parent, *(os.path.join(parent, name) for name in files)):
                with contextlib.suppress(FileNotFoundError):  # a task or pq has just removed it
                    if os.lstat(path).st_uid != UID:
                        os.lchown(path, UID, UID)

    def path_on(self, host, path):
        """Where the test finds what that host calls `path`, as each has a /run of its own."""
        return Path(f"/proc/{int((self.dir / host / 'anchor').read_text())}/root{path}")

    def squeue(self, fields="%i", states="PD,R,CG"):
        """A row of these fields per batch job."""
        listing = self("run", "squeue", "-h", "-t", states, "-o", fields)
        return [line.split() for line in listing.splitlines()]

    def until_empty(self):
        until(lambda: not self.squeue(), what="an empty Slurm queue")


def _output(argv, check, **options):
    done = subprocess.run([*map(str, argv)], **{"capture_output": True, "text": True} | options)
    assert not (check and done.returncode), (argv, done.stdout, done.stderr)
    return done.stdout


def installation():
    """Python, its environment and the checkout; of a private one, the entries."""
    folders = [Path(each).absolute() for each in (sys.base_prefix, sys.prefix, REPOSITORY)]
    for folder in sorted({*folders, *(each.resolve() for each in folders)}):
        if folder.stat().st_mode & stat.S_IXOTH:
            yield folder
        else:
            yield from filter(Path.exists, folder.iterdir())


@functools.cache
def _compile_pq():
    """The user cannot write bytecode into the checkout, so each command would compile all of pq."""
    for package in ("pilot", "autoalloc"):
        compileall.compile_dir(REPOSITORY / package, quiet=1)
