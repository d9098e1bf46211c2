"""A real OpenPBS on the hosts of `slurm-lab`, with the same queues as that Slurm has."""

import os
import shlex
import subprocess

from autoalloc.backends.pbs.records import read_records
from tests.cluster.lab import NODES, SCRIPT, Lab, installation
from tests.support import BIN, Pq, until

PBS_LAB = SCRIPT.with_name("pbs-lab")

# As at many sites, a resource ties queues to nodes.
QUEUES = """
create resource Qlist type=string_array,flag=h
create queue cpu queue_type=e,enabled=true,started=true,default_chunk.Qlist=cpu
create queue gpu queue_type=e,enabled=true,started=true,default_chunk.Qlist=gpu
create queue short queue_type=e,enabled=true,started=true,default_chunk.Qlist=cpu
set queue short resources_max.walltime=00:02:00
create queue stuck queue_type=e,enabled=true,started=false
set server default_queue=cpu,scheduler_iteration=3
delete queue routeq
delete queue workq
delete queue gpuq
"""


class PbsLab(Lab):
    """Every job starts under a launch hook. With `confined`, each host has cgroups of its own."""

    def __init__(self, folder, *, eight_cpus=False, moms=NODES, confined=False):
        super().__init__(folder)
        self._cpus, self.moms = 8 if eight_cpus else 2, moms
        self._variables = os.environ | self.env
        self._variables |= {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "LAB_SHOW": "\n".join(map(str, [*installation(), folder, os.environ["PBS_EXEC"]])),
            "LAB_MOMS": " ".join(moms),
            "LAB_CONFINE": "memory,cores,devices" if confined else "",
        }

    def __enter__(self):
        self.hand_over(self.folder)
        try:
            self._pbs_lab("up")
            self._configure()
        except BaseException:
            self("down")
            raise
        return self

    def _configure(self):
        lines = QUEUES
        for host in self.moms:
            kind, gpus = ("gpu", 4) if host.startswith("gn") else ("cpu", 0)
            for name, value in (("Qlist", kind), ("ngpus", gpus), ("ncpus", self._cpus)):
                lines += f"set node {host} resources_available.{name}={value}\n"
        self.qmgr(lines)
        self.root(
            "sed -i 's/^resources: \"/&Qlist, /' /run/pbs/sched_priv/sched_config && "
            "kill -HUP $(cat /run/pbs/sched_priv/sched.lock)"
        )
        self.hook("launch", "execjob_launch", "")

    def _pbs_lab(self, *words, **options):
        command = [PBS_LAB, *words]
        done = subprocess.run(
            command, env=self._variables, capture_output=True, text=True, **{"input": ""} | options
        )
        assert not done.returncode, (words, done.stdout, done.stderr)
        return done.stdout

    def root(self, line, host="login", **options):
        return self._pbs_lab("root", host, line, **options)

    def qmgr(self, lines):
        commands = (f"qmgr -c {shlex.quote(line)}" for line in lines.splitlines() if line.strip())
        self.root(" && ".join(commands))

    def hook(self, name, event, code):
        path = self.dir / f"{name}.py"
        path.write_text(f"import pbs\nevent = pbs.event()\n{code}\nevent.accept()\n")
        self.qmgr(
            f"create hook {name} event={event}\n"
            f"import hook {name} application/x-python default {path}"
        )
        if event.startswith("exec"):
            self.until_moms_have(f"{name}.PY")

    def until_moms_have(self, file):
        paths = [self.path_on(host, f"/run/pbs/mom_priv/hooks/{file}") for host in self.moms]
        until(lambda: all(path.exists() for path in paths), what=f"{file} on every node")

    def for_user(self, env):
        return super().for_user(env) | {"PATH": f"{env['PATH']}:{os.environ['PBS_EXEC']}/bin"}

    def jobs(self, ended_too=False):
        return read_records(self.root("qstat -xf" if ended_too else "qstat -f"), "Job Id: ")

    def squeue(self, fields="%i", states="live"):
        """What the tests that were written for Slurm ask of it."""
        rows = []
        for batch_id, job in self.jobs(ended_too=states == "all").items():
            state = "CANCELLED" if job.get("substate") == "91" else job["job_state"]
            values = {"%i": batch_id, "%P": job["queue"], "%D": job["Resource_List.nodect"]}
            rows.append([(values | {"%T": state})[field] for field in fields.split()])
        return rows


class PbsPq(Pq):
    def write_queues(self, text):
        super().write_queues(text.replace("backend: slurm", "backend: pbs"))

    def queues(self, server="", **queues):
        """Starts a server with these queues, each given as the inside of its braces."""
        defaults = "backend: pbs, cpus: 1, walltime: 10m, idle_timeout: 2s"
        lines = [f"defaults: {{{defaults}}}", f"server: {{poll_interval: 1s, {server}}}", "queues:"]
        self.start("\n".join([*lines, *(f"  {name}: {{{keys}}}" for name, keys in queues.items())]))

    def queue(self, name):
        return next(each for each in self.json("alloc", "list", "--all") if each["name"] == name)
