"""The variables that a batch system would have set for a task that was a job of its own."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autoalloc.backends.registry import BATCH_SYSTEMS
from autoalloc.backends.system import BatchSystem, JobShape, Period
from pilot.hardware.account import user_name
from pilot.model.job import CLUSTER, Labels, Template
from pilot.model.limits import MIB
from pilot.model.own_variables import AS_SLURM
from pilot.model.script import Script
from pilot.model.slurm_ids import FIRST_ID
from pilot.protocol.messages import Run
from pilot.worker.environment.hostfiles import Part
from pilot.worker.wrappers.srun import PROLOG


class BatchVariables(NamedTuple):
    system: BatchSystem | None  # of the batch job that the worker runs in
    own: Mapping[str, str]  # the worker's environment
    first_task_id: int | None  # the job ids of batch scripts count from it

    def systems_of(self, template: Template) -> list[BatchSystem]:
        """A task sees the variables of its allocation's batch system, and those of its script's."""
        names = (self.system and self.system.name, template.dialect)
        return [system for system in BATCH_SYSTEMS.values() if system.name in names]

    def of_the_shape(
        self, run: Run, template: Template, parts: Sequence[Part], hostfile: str
    ) -> dict[str, str | None]:
        """Those that are the same for all runs with this share. None unsets."""
        found: dict[str, str | None] = {}
        for system in self.systems_of(template):
            nodes = parts if run.nodes else self._as_named_by(system, parts)
            mem, queue = template.request.mem, run.alloc or ""
            found |= system.job_variables(
                JobShape(nodes, run.node_rank, mem, template.cwd, hostfile, queue)
            )
        if own := self.system:
            found |= {name: self.own[name] for name in own.variables.inherited if name in self.own}
            found |= self._ids(own, self.own[own.variables.job_id])
            if own.has_srun and not (template.script and template.dialect):
                found["SLURM_TASK_PROLOG"] = PROLOG  # for an srun that bypasses the wrapper
        if template.script:
            found |= dict(template.script.variables)
            found |= _memory_shares(found, template.request.mem, parts[0], template.script)
        return found

    def of_a_script(self, run: Run, template: Template, period: Period) -> dict[str, str]:
        """Those of one attempt. May raise `OSError`."""
        if self.first_task_id is None or (template.as_slurm and self.first_task_id != FIRST_ID):
            raise OSError(0, "Slurm's federation may use the same job ids", "its job id")
        found: dict[str, str] = {}
        array = (self.first_task_id + run.first_serial, run.task) if run.array else None
        for system in self.systems_of(template):
            task_id = system.task_id(self.first_task_id + run.serial, array)
            found |= system.script_variables(task_id, run.attempt, period)
            found |= self._ids(system, task_id)
        if template.as_slurm:
            labels = template.as_slurm
            if not (self.system and self.system.has_srun):
                found |= _in_place_of_an_allocation(labels)
            found |= {AS_SLURM: "1", "SLURM_JOB_PARTITION": labels.partition_among(run.alloc)}
            found |= {"SLURM_ARRAY_JOB_ID": str(run.slurm_ids.of_job)} if run.array else {}
        return found

    def _ids(self, system: BatchSystem, task_id: str) -> dict[str, str]:
        """For the wrappers: the id that the task sees, and its allocation's."""
        allocation = self.own[system.variables.job_id] if system is self.system else ""
        return {f"{system.installation.variable_prefix}PQ_JOB": f"{task_id} {allocation}"}

    def _as_named_by(self, system: BatchSystem, parts: Sequence[Part]) -> Sequence[Part]:
        """A single-node run's part, with the name that `system` has for this node."""
        variable = system.variables.node_name if system is self.system else None
        if variable is None or variable not in self.own:
            return parts
        return [parts[0]._replace(host=self.own[variable])]


def _in_place_of_an_allocation(labels: Labels) -> dict[str, str]:
    """What a task would have got from a Slurm allocation."""
    found = {"JOB_USER": user_name(), "JOB_UID": os.getuid(), "JOB_GID": os.getgid()}
    found |= {"CLUSTER_NAME": CLUSTER, "JOB_ACCOUNT": labels.account, "JOB_QOS": labels.qos}
    return {f"SLURM_{name}": str(value) for name, value in found.items() if value != ""}


def _memory_shares(
    variables: Mapping[str, str | None], mem: int, first: Part, script: Script
) -> dict[str, str]:
    """New values for a script's memory per CPU or GPU, if this attempt has another `--mem`."""
    found = {}
    for name, count, slack in (
        ("SLURM_MEM_PER_CPU", first.cpus, script.spread.threads),  # CPUs come in whole cores
        ("SLURM_MEM_PER_GPU", len(first.gpus), 1),
    ):
        if mem and count and (stored := variables.get(name)):
            counts = range(max(count - slack + 1, 1), count + 1)
            if all(str(-(-mem // (each * MIB))) != stored for each in counts):
                found[name] = str(max(mem // (count * MIB), 1))
    return found
