"""A Snakemake job's resources, so that no default, group or rounding takes its GPUs away."""

import re
from typing import Any

import pilot
from pilot.integrations._snakemake_journal import members

GPUS = ("gpu", "gpus", "nvidia_gpu")
PQ_S_PLACE = frozenset(("pq_alloc", "pq_tags"))
_SLURM_S_PLACE = frozenset(("slurm_partition", "constraint", "gpu_model"))
_PLACE_IN_EXTRA = re.compile(r"""(^|[\s'"])(-p|-C|--part|--const)""")
_MUST_BE_KNOWN = frozenset((*GPUS, *PQ_S_PLACE, *_SLURM_S_PLACE, "gres", "slurm_extra"))
# These ask other executors and profiles for GPUs.
_OTHERS_GPUS = re.compile(
    r"(n_?|num_|amd_|slurm_|pq_)gpus?|gpus?_(per_node|per_task|count|type|manufacturer)|slurm_gres"
)
_SHARE = re.compile(r"0?\.\d*[1-9]\d*")
_UNKNOWN = "<TBD>"  # Snakemake's word for what depends on files that do not exist yet


def resources_of(job: Any) -> dict[str, Any]:
    """Of the names for a number of GPUs, only `gpu` is left, and only if it is not 0."""
    given = _known(job)
    counts = [count for name in GPUS if not _is_none(count := given.pop(name, 0))]
    if counts:
        given["gpu"] = max(counts, key=_size)
    if not sum(map(_needs_gpus, members(job))):  # unlike `any`, it checks each member
        given.pop("gpu_model", None)
    own = {name: value for member in members(job) for name, value in _own(member).items()}
    if "pq_alloc" not in own and _names_a_place({name: given.get(name) for name in own}):
        given.pop("pq_alloc", None)  # a default must not overrule the rule
    if isinstance(given.get("cluster"), int):  # a count for Snakemake's scheduler, and no name
        del given["cluster"]
    return given


def refuse_unread_gpus(given: dict[str, Any]) -> None:
    """For a job that gets no GPU."""
    for name in filter(_OTHERS_GPUS.fullmatch, given):
        if not (_is_none(given[name]) or given.keys() & PQ_S_PLACE):
            raise pilot.Refused(f"The resource {name} gets the rule no GPU here. Add gpu=N.")


def _known(job: Any) -> dict[str, Any]:
    return {name: value for name, value in job.resources.items() if value not in (_UNKNOWN, "")}


def _own(member: Any) -> dict[str, Any]:
    """As the rule and --set-resources have written them, without the defaults."""
    rule = member.rule
    _, written = getattr(rule.ruleinfo, "resources", None) or ((), {})
    changed = rule.workflow.resource_settings.overwrite_resources.get(rule.name, {})
    return {**written, **changed}


def _needs_gpus(member: Any) -> bool:
    """False if a `gpu_model` does not apply to it. Raises `Refused` if its GPUs are in doubt."""
    given, own, rule = _known(member), _own(member), member.rule.name
    for name, value in member.resources.items():
        if value == _UNKNOWN and name in _MUST_BE_KNOWN:
            raise pilot.Refused(
                f"The resource {name} of {rule} depends on a file that does not exist yet. "
                "Give a fixed value, or take the rule out of its group."
            )
    zeros = [name for name in GPUS if name in given and _is_none(given[name])]
    for name in zeros:
        written = own.get(name, member.rule.resources.get(name))
        if _SHARE.fullmatch(text := str(getattr(written, "raw", written))):
            raise pilot.Refused(
                f'Snakemake rounds {name}={text} of {rule} to 0. Give it as text: {name}="{text}".'
            )
    if len(zeros) < len(given.keys() & GPUS) or "gpu" in str(given.get("gres")):
        return True
    if zeros and "gpu_model" in given.keys() & own.keys():
        raise pilot.Refused(f"{rule} has a gpu_model, but {zeros[0]}=0. Give it a number of GPUs.")
    return "gpu_model" in given and not zeros


def _names_a_place(own: dict[str, Any]) -> bool:
    extra = str(own.get("slurm_extra"))
    return any(map(own.get, _SLURM_S_PLACE)) or bool(_PLACE_IN_EXTRA.search(extra))


def _is_none(count: object) -> bool:
    return count in (None, 0, "0")


def _size(count: int | str) -> float:
    """What is no number wins, so that it is refused."""
    try:
        return float(count)
    except ValueError:
        return float("inf")
