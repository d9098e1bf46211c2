"""What a task sees: its variables, its host files and its arguments."""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.environment import GPU_VARIABLES
from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import BatchSystem, JobShape
from pilot.model.job import Template
from pilot.protocol.messages import Run
from pilot.worker.environment import mpi_variables
from pilot.worker.environment.hostfiles import HostFiles, Part, parts_of, write_host_files
from pilot.worker.environment.setup_diff import Changes, apply_changes, parse_environment
from pilot.worker.process.spawn import Environment

_REMEMBERED = 256
_PLACEHOLDER = re.compile(r"(?<!\$)\{(task|entry|hostfile)\}")
_WHITE_SPACE = re.compile(r"\s")
# mpirun's remote ranks get the first node's environment, except for these, which are their node's.
_OF_ONE_NODE = frozenset(map(str.encode, (
    *GPU_VARIABLES, "PQ_WORKER_ID", "PQ_NODE_RANK", "PQ_CPUS", "PQ_HOSTFILE", "PQ_NODEFILE",
    "PQ_SLOTFILE", "PQ_AGENT", "PQ_AGENT_PYTHON", "PET_NODE_RANK",
    *(name for system in BATCH_SYSTEMS.values() for name in system.variables.per_node),
    "OMPI_MCA_plm_rsh_agent", "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_plm_ssh_agent", "PRTE_MCA_prte_default_hostfile", "HYDRA_LAUNCHER_EXEC",
    "HYDRA_HOST_FILE", "I_MPI_HYDRA_BOOTSTRAP_EXEC", "I_MPI_HYDRA_HOST_FILE", "PQ_AGENT_LIBRARIES",
)))  # fmt: skip


class NodeEnvironment(NamedTuple):
    """What is the same for all of a worker's tasks."""

    host: str
    scratch: str
    agent: str
    gpu_variable: str
    system: BatchSystem | None  # of the batch job that the worker runs in
    own: Mapping[str, str]  # the worker's environment
    changes: Changes
    fixed: Mapping[str, str]


class Setting(NamedTuple):
    """What is the same for all runs of one template with the same share."""

    variables: Environment
    files: HostFiles
    needs_port: bool
    job_names: Sequence[bytes]  # the variables that are to hold the job's name


class Environments:
    def __init__(self, node: NodeEnvironment) -> None:
        self.node = node
        self._worker = 0
        self._settings: dict[tuple[object, ...], Setting] = {}
        self._files: dict[int, HostFiles] = {}  # of a single node, by ranks

    def set_worker_id(self, worker: int) -> None:
        self._worker = worker
        self._settings.clear()

    def setting(self, run: Run, template: Template) -> Setting:
        """The run's variables and host files. After a multi-node run, pass them to `discard`."""
        key = (template, run.cpus, run.gpus, run.alloc)
        if not run.nodes and (known := self._settings.get(key)):
            return known
        parts = parts_of(run, template, self.node.host)
        scratch, ranks = self.node.scratch, parts[0].ranks
        if run.nodes:
            return self._build(run, template, parts, write_host_files(f"{scratch}/{run.id}", parts))
        if ranks not in self._files or not os.path.exists(self._files[ranks].hostfile):
            self._files[ranks] = write_host_files(f"{scratch}/ranks-{ranks}", parts)
        if len(self._settings) >= _REMEMBERED:
            self._settings.clear()
        setting = self._settings[key] = self._build(run, template, parts, self._files[ranks])
        return setting

    def discard(self, setting: Setting) -> None:
        for path in setting.files:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _build(self, run: Run, template: Template, parts: list[Part], files: HostFiles) -> Setting:
        here, own = self.node, parts[run.node_rank]
        given = dict(template.env)
        found = parse_environment(template.environment)
        if not os.path.isdir(found.get("HOME", "/")):
            _move_to_this_account(found, here.own)
        apply_changes(here.changes, found)
        for name in GPU_VARIABLES:
            found.pop(name, None)
        found |= given
        found.setdefault("OMP_NUM_THREADS", str(own.cpus_per_rank))
        advice = mpi_variables.for_mpi(parts, files.hostfile, here.agent, template.tmpdir)
        # A task sees the variables of its allocation's batch system, and those of its script's.
        names = (here.system and here.system.name, template.dialect)
        systems = [system for system in BATCH_SYSTEMS.values() if system.name in names]
        for system in systems:
            nodes = parts if run.nodes else self._as_named_by(system, parts)
            advice |= system.job_variables(
                JobShape(nodes, run.node_rank, template.request.mem, template.cwd, files.hostfile)
            )
        needs_port = template.nodes_given or bool(run.gpus) or own.ranks > 1
        if needs_port:
            advice |= mpi_variables.for_torchrun(parts, run.node_rank)
        found |= advice | given
        if here.system:
            found |= {n: here.own[n] for n in here.system.variables.inherited if n in here.own}
            if here.system.has_srun:
                found |= mpi_variables.for_srun(here.own, found.get("PATH", os.defpath))
        found |= here.fixed
        found |= {
            "PWD": template.cwd,
            "PQ_ALLOC": run.alloc or "",
            "PQ_WORKER_ID": str(self._worker),
            "PQ_NUM_NODES": str(len(parts)),
            "PQ_NODES": ",".join(part.host for part in parts),
            "PQ_NODE_RANK": str(run.node_rank),
            "PQ_CPUS": str(own.cpus),
            "PQ_NUM_RANKS": str(sum(part.ranks for part in parts)),
            here.gpu_variable: ",".join(own.gpus),
        }
        if template.nodes_given or own.ranks > 1:
            found |= {f"PQ_{kind.upper()}": path for kind, path in files._asdict().items()}
        job_names = [system.variables.job_name for system in systems]
        unset = [name.encode() for name in job_names if name not in given]
        return Setting(encoded(found), files, needs_port, unset)

    def _as_named_by(self, system: BatchSystem, parts: list[Part]) -> list[Part]:
        """A single-node run's part, with the name that `system` has for this node."""
        variable = system.variables.node_name if system is self.node.system else None
        if variable is None or variable not in self.node.own:
            return parts
        return [parts[0]._replace(host=self.node.own[variable])]


def _move_to_this_account(found: dict[str, str], own: Mapping[str, str]) -> None:
    """Puts in the worker's account, for a task whose submitter's home does not exist here."""
    for name in "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR":
        found.pop(name, None)
        if name in own:
            found[name] = own[name]
    folders = f"{found.get('PATH', '')}:{own.get('PATH', '')}".split(":")
    found["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))


def variables_for(run: Run, template: Template, setting: Setting) -> Environment:
    found = setting.variables.copy()
    found[b"PQ_JOB_ID"] = b"%d" % run.job
    found[b"PQ_TASK_ID"] = b"%d" % run.task
    found[b"PQ_ATTEMPT"] = b"%d" % run.attempt
    if type(run.entry) is str:
        found[b"PQ_ENTRY"] = _encode(run.entry)
    for name in setting.job_names:
        found[name] = _encode(run.name)
    if template.dialect and run.array and (system := BATCH_SYSTEMS.get(template.dialect)):
        found |= encoded(system.array_variables(run.job, run.task, run.array))
    return found


def carried_over(
    theirs: Mapping[bytes, bytes], ours: Mapping[bytes, bytes], has_tmpdir: bool
) -> Environment:
    """`theirs`, the environment of a launcher on another node, with this node's own values."""
    names = _OF_ONE_NODE | {b"TMPDIR"} if has_tmpdir else _OF_ONE_NODE
    own = {name: ours[name] for name in names if name in ours}
    found = {name: value for name, value in theirs.items() if name not in names} | own
    if b"I_MPI_GTOOL" in ours:  # for `bin/own-node`
        pairs = (os.fsdecode(b"=".join(pair)) for pair in own.items())
        found[b"PQ_AGENT_EXPORTS"] = os.fsencode(shlex.join(["export", *pairs]))
    return found


def arguments_for(run: Run, hostfile: str) -> Sequence[str]:
    if not any("{" in word for word in run.command):
        return run.command
    values = {"task": str(run.task), "hostfile": hostfile}
    if isinstance(run.entry, str):
        values["entry"] = run.entry
    return [
        word
        if _WHITE_SPACE.search(word)  # it may be shell code
        else _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word)
        for word in run.command
    ]


def encoded(variables: Mapping[str, str]) -> Environment:
    return {_encode(name): _encode(value) for name, value in variables.items()}


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
