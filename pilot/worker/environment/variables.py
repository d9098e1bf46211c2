"""What a task sees: its variables, its host files and its arguments."""

import os
import re
import shlex
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from autoalloc.backends.environment import GPU_VARIABLES
from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import BatchSystem, Period
from pilot.hardware import gpus
from pilot.model import placeholders
from pilot.model.job import Template
from pilot.protocol.messages import Run
from pilot.worker.environment import gpu_share, mpi_variables, topology
from pilot.worker.environment.batch_variables import BatchVariables
from pilot.worker.environment.card_sizes import CardSizes
from pilot.worker.environment.hostfiles import HostFiles, Part, parts_of, write_host_files
from pilot.worker.environment.setup_diff import Changes, apply_changes, parse_environment
from pilot.worker.environment.site import Site
from pilot.worker.environment.wrapped import for_wrappers
from pilot.worker.io.waits import touch
from pilot.worker.process.spawn import Environment
from pilot.worker.wrappers.calling import SET_BY_PQ
from pilot.worker.wrappers.ranks import SCRATCH
from pilot.worker.wrappers.srun import KEPT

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
    "PALS_HOSTFILE", "PQ_AGENT_PROGRAMS", "PQ_WRAPPERS", *topology.VARIABLES,
)))  # fmt: skip


class NodeEnvironment(NamedTuple):
    """What is the same for all of a worker's tasks."""

    host: str
    scratch: str
    agent: str
    gpus: gpus.Gpus
    near_gpus: Mapping[str, frozenset[int]]  # the CPUs near each GPU, where that is known
    is_pinning: bool
    system: BatchSystem | None  # of the batch job that the worker runs in
    own: Mapping[str, str]  # the worker's environment
    site: Site
    changes: Changes  # by the queue's `setup`
    fixed: Mapping[str, str]
    first_task_id: int | None  # the job ids of batch scripts count from it
    card_sizes: CardSizes | None = None

    @property
    def no_gpus(self) -> str:
        return gpus.visible(self.gpus.variable, ())


class Setting(NamedTuple):
    """What is the same for all runs of one template with the same share."""

    variables: Environment
    parts: Sequence[Part]
    files: HostFiles
    needs_port: bool
    job_names: Sequence[bytes]  # the variables that are to hold the job's name
    scratch: Mapping[str, str]  # those that are to name a folder within this one of the site's
    scratch_folders: Sequence[str]  # the site's, each once
    of_the_site: Sequence[bytes]  # the variables that the site has set, for this node alone
    prelude: str  # shell code, for after the login files


class Environments:
    """`setting` may block, so it runs within `Waits.work`."""

    def __init__(self, node: NodeEnvironment) -> None:
        self.node = node
        self._batch = BatchVariables(node.system, node.own, node.first_task_id)
        self.topologies = topology.Topologies(node.scratch)
        hosts = node.system.hosts_in_node_file(node.own) if node.system else ()
        self._write_host_files = partial(write_host_files, batch_names=hosts)
        self._worker, self._store = 0, ""
        self._settings: dict[tuple[object, ...], Setting] = {}
        self._files: dict[int, HostFiles] = {}  # of a single node, by ranks
        self._writing = threading.Lock()

    def set_worker_id(self, worker: int, store: str) -> None:
        self._worker, self._store = worker, store
        self._settings.clear()

    def setting(self, run: Run, template: Template) -> Setting:
        """The run's variables and host files. A multi-node run must remove the latter."""
        sets_jax = bool(run.gpus) and gpu_share.sets_jax_fraction(run.command)
        key = (template, run.cpus, run.gpus, run.alloc, sets_jax)
        if not run.nodes and (known := self._settings.get(key)):
            return known
        parts = parts_of(run, template, self.node.host)
        scratch, ranks = self.node.scratch, parts[0].ranks
        touch(scratch)
        if run.nodes:
            files = self._write_host_files(f"{scratch}/{run.id}", parts)
            return self._build(run, template, parts, files)
        if ranks not in self._files or not os.path.exists(self._files[ranks].hostfile):
            known_files = self._files.get(ranks)
            with self._writing:  # a task may be reading what another thread has just written
                if self._files.get(ranks) is known_files:
                    self._files[ranks] = self._write_host_files(f"{scratch}/ranks-{ranks}", parts)
        if len(self._settings) >= _REMEMBERED:
            self._settings.clear()
        setting = self._settings[key] = self._build(run, template, parts, self._files[ranks])
        return setting

    def cpus_near(self, ids: Sequence[str]) -> list[frozenset[int]]:
        """The CPUs near each of these GPUs; empty if the node does not say."""
        ids, near = gpus.ordered(self.node.gpus.variable, ids), self.node.near_gpus
        return [near.get(gpu, frozenset()) for gpu in ids] if any(map(near.get, ids)) else []

    def scratch_name(self, run: Run) -> str:
        """It is the same on all of a run's nodes, since scripts pass such paths between them."""
        return f"pq-{self._store[:8]}-{run.id:x}"

    def variables_for(
        self, run: Run, template: Template, setting: Setting, period: Period
    ) -> Environment:
        found = setting.variables.copy()
        found[b"PQ_JOB_ID"] = b"%d" % run.job
        found[b"PQ_TASK_ID"] = b"%d" % run.task
        found[b"PQ_ATTEMPT"] = b"%d" % run.attempt
        if type(run.entry) is str:
            found[b"PQ_ENTRY"] = _encode(run.entry)
        for name in setting.job_names:
            found[name] = _encode(run.name)
        if run.array and not template.interpreter:
            shared, indexes = _array_variables(run.job, (*run.array, run.array_step), template.env)
            found |= shared
            for name in indexes:
                found[name] = found[b"PQ_TASK_ID"]
        more: dict[str, str] = {}
        if setting.scratch:
            folder = self.scratch_name(run)
            more |= {name: os.path.join(path, folder) for name, path in setting.scratch.items()}
            more[SCRATCH] = " ".join([folder, *setting.scratch])
        if template.script and template.dialect:
            more |= self._batch.of_a_script(run, template, period)
        if template.placeholders:
            more["PWD"] = placeholders.folder(template.cwd, run.task, run.entry)
        for given, value in template.env if more else ():
            if template.placeholders and placeholders.PATTERN.search(value):
                more[given] = placeholders.filled(value, run.task, run.entry)
            else:
                more.pop(given, None)
        return found | encoded(more) if more else found

    def _build(self, run: Run, template: Template, parts: list[Part], files: HostFiles) -> Setting:
        here, given = self.node, dict(template.env)
        parts = [p._replace(gpus=gpus.ordered(here.gpus.variable, p.gpus)) for p in parts]
        own, systems = parts[run.node_rank], self._batch.systems_of(template)
        found = parse_environment(template.environment)
        touch(found.get("HOME", "/"))
        if not os.path.isdir(found.get("HOME", "/")):
            _move_to_this_account(found, here.own)
        of_the_site = here.site.apply(found)
        apply_changes(here.changes, found)
        for name in GPU_VARIABLES:
            found.pop(name, None)
        found |= given
        chosen = {*here.changes, *given, *(["TMPDIR"] if template.tmpdir else [])}
        kept = sorted(of_the_site.keys() & chosen)
        of_the_site = {name: value for name, value in of_the_site.items() if name not in chosen}
        scratch = {name: path for name, path in here.site.scratch.items() if name in of_the_site}
        if not self._finds_its_threads(template):
            found.setdefault("OMP_NUM_THREADS", str(own.cpus_per_rank))
        if own.gpus and gpu_share.is_shared(template):
            card = here.card_sizes.of(own.gpus[0]) if here.card_sizes else None
            found |= gpu_share.for_frameworks(template, run.command, parts, card, found)
        each_rank = bool(template.interpreter and template.interpreter.each_rank)
        needs_port = template.nodes_given or bool(run.gpus) or own.ranks > 1 or each_rank
        advice = self._advice(run, template, parts, files, needs_port, bool(of_the_site))
        prelude = ""
        if systems:
            names = [each.name for each in systems]
            has_srun = bool(here.system and here.system.has_srun)
            wrappers, prelude = for_wrappers(
                names, here.own, found, has_srun, bool(template.as_slurm)
            )
            found |= {name: wrappers.pop(name) for name in ("PATH", "BASH_ENV")}
            advice |= wrappers | ({KEPT: " ".join(kept)} if has_srun else {})
        for name, value in advice.items():
            if name not in given and value is None:
                found.pop(name, None)
            elif name not in given and value is not None:
                found[name] = value
        listed = {*advice, *of_the_site, *mpi_variables.BINDING_VARIABLES, *topology.VARIABLES}
        found |= here.fixed
        found |= {
            SET_BY_PQ: ",".join(
                sorted(n for n in listed - given.keys() if not n.startswith("PQ_"))
            ),
            "PWD": template.cwd,
            "PQ_ALLOC": run.alloc or "",
            "PQ_ALTERNATIVE": str(template.request.alternative),
            "PQ_WORKER_ID": str(self._worker),
            "PQ_NUM_NODES": str(len(parts)),
            "PQ_NODES": ",".join(part.host for part in parts),
            "PQ_NODE_RANK": str(run.node_rank),
            "PQ_CPUS": str(own.cpus),
            "PQ_NUM_RANKS": str(sum(part.ranks for part in parts)),
            here.gpus.variable: gpus.visible(here.gpus.variable, own.gpus),
        }
        if template.nodes_given or own.ranks > 1:
            found |= {"PQ_HOSTFILE": files.hostfile, "PQ_NODEFILE": files.nodefile}
            found["PQ_SLOTFILE"] = files.slotfile
        job_names = [system.variables.job_name for system in systems]
        return Setting(
            variables=encoded(found),
            parts=parts,
            files=files,
            needs_port=needs_port,
            job_names=[name.encode() for name in job_names if name not in given],
            scratch=scratch,
            scratch_folders=sorted({os.path.realpath(path) for path in scratch.values()}),
            of_the_site=[name.encode() for name in of_the_site],
            prelude=prelude,
        )

    def _finds_its_threads(self, template: Template) -> bool:
        """A script that counts no ranks may start one or many, each with the CPUs it finds."""
        spread = template.script.spread if template.script else None
        if spread is None or not spread.fills or spread.cpus_per_rank or spread.trims_cpus:
            return False
        return template.request.all_cpus or self.node.is_pinning

    def _advice(
        self,
        run: Run,
        template: Template,
        parts: list[Part],
        files: HostFiles,
        has_ranks: bool,
        has_site: bool,
    ) -> dict[str, str | None]:
        """The variables of launchers and batch systems, which `--env` overrides. None unsets."""
        here, script = self.node, template.script
        advice: dict[str, str | None] = {}
        advice |= mpi_variables.for_mpi(parts, files, here.agent, template.tmpdir or has_site)
        if has_ranks:
            advice |= mpi_variables.for_torchrun(parts, run.node_rank)
            advice |= mpi_variables.for_pals(parts, files.nodefile)
        if script and script.spread.fills:
            advice["PET_NPROC_PER_NODE"] = "1"  # torchrun's own default
        hostfile = files.for_script if template.dialect else files.hostfile
        return advice | self._batch.of_the_shape(run, template, parts, hostfile)


@lru_cache(_REMEMBERED)
def _array_variables(
    job: int, array: tuple[int, ...], given: tuple[tuple[str, str], ...]
) -> tuple[Environment, list[bytes]]:
    """What an array's tasks share, and the names for a task's id; without those `given`."""
    shared: dict[str, str] = {}
    for system in BATCH_SYSTEMS.values():
        shared |= system.array_variables(job, array)
    indexes = {name for system in BATCH_SYSTEMS.values() for name in system.variables.array_index}
    for name, _ in given:
        shared.pop(name, None)
        indexes.discard(name)
    return encoded(shared), sorted(map(_encode, indexes))


def _move_to_this_account(found: dict[str, str], own: Mapping[str, str]) -> None:
    """Puts in the worker's account, for a task whose submitter's home does not exist here."""
    for name in "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR":
        found.pop(name, None)
        if name in own:
            found[name] = own[name]
    folders = f"{found.get('PATH', '')}:{own.get('PATH', '')}".split(":")
    found["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))


def carried_over(
    theirs: Mapping[bytes, bytes],
    ours: Mapping[bytes, bytes],
    has_tmpdir: bool,
    of_the_site: Sequence[bytes] = (),
) -> Environment:
    """`theirs`, the environment of a launcher on another node, with this node's own values.

    The site's variables are in `theirs` only if the task has changed them.
    """
    names = _OF_ONE_NODE | {b"TMPDIR"} if has_tmpdir else _OF_ONE_NODE
    own = {name: ours[name] for name in names if name in ours}
    own |= {name: ours[name] for name in of_the_site if name in ours and name not in theirs}
    for name in theirs.keys() & set(map(str.encode, mpi_variables.RANK_STARTERS)):
        own[name] = theirs[name].replace(
            theirs.get(b"HYDRA_LAUNCHER_EXEC", b"\0"), own[b"HYDRA_LAUNCHER_EXEC"]
        )
    found = {name: value for name, value in theirs.items() if name not in names} | own
    if b"I_MPI_GTOOL" in ours:  # for `bin/own-node`
        pairs = (os.fsdecode(b"=".join(pair)) for pair in own.items())
        found[b"PQ_AGENT_EXPORTS"] = os.fsencode(shlex.join(["export", *pairs]))
    return found


def arguments_for(run: Run, template: Template, hostfile: str) -> Sequence[str]:
    """A caller of sbatch knows nothing of placeholders, so its arguments stay as they are."""
    if template.as_slurm or not any("{" in word for word in run.command):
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
