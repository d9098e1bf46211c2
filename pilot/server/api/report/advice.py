"""What to ask for next time. `docs/report.md` states these rules; keep the two in step."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.model.job import Template
from pilot.model.limits import MIB
from pilot.model.options import spelled
from pilot.model.selectors import named
from pilot.model.units import PARTS, counted, format_size, parse_size
from pilot.protocol.report import Advice
from pilot.server.api.report.evidence import FEWEST_TASKS, Evidence, Peaks
from pilot.server.api.report.window import HOUR

_GIB = 1024 * MIB
_USUAL = 0.95
_MANY = 20  # tasks; of fewer, 95% are all
_LONG = 1800.0  # seconds in all, with which a few tasks are enough
_COVERED = 0.9  # the share of the finished tasks' time that must have been measured
_CPU_NOISE = 0.05
_HEADROOM = 1.25
_WORTH_IT = 0.75  # a new amount is at most this share of the old
_LEAST_MEMORY = 100 * MIB
_GPU_SHARES = (0.25, 0.5)
_KEYWORDS = ("nodes", "cpus", "mem", "gpus", "ranks_per_node")  # in the order of advice

_Options = dict[str, float | str]  # by keyword


class _Cut(NamedTuple):
    """One amount that can be smaller. `asked` and `used` are words for the finding."""

    asked: str
    used: str
    options: _Options
    is_of_all: bool  # no task used more, rather than 95%


def advice_from(evidence: Evidence, node_mem: Mapping[str, int]) -> Advice | None:
    """`node_mem` is by host."""
    if outgrown := _outgrown(evidence):
        return outgrown
    # The short tasks finish first, and may be the small ones too.
    if not evidence.cpus_held.count or evidence.running > evidence.finished:
        return None
    request, hours = evidence.request, evidence.seconds * evidence.request.nodes / HOUR
    had_cpus, had_gpus = round(evidence.cpus_held.at_most(0.5)), evidence.gpus_held.at_most(0.5)
    gpus, gpu_finding = _gpus(evidence, had_gpus)
    ranks, limit = _ranks(evidence, had_cpus, had_gpus), _first_limit(evidence)
    fills_node = limit > (node_mem.get(evidence.host_of_most_mem) or math.inf)
    cpus, cpu_cut = (had_cpus, None) if fills_node else _cpus(evidence, had_cpus, ranks)
    cuts = list(filter(None, (cpu_cut, _memory(evidence))))
    if not (cuts or gpu_finding):
        return None
    findings = [_finding(evidence, cuts)] if cuts else []
    findings += [gpu_finding] if gpu_finding else []
    options = {keyword: value for cut in cuts for keyword, value in cut.options.items()}
    if cpu_cut and limit:
        findings.append(f"used up to {_size(evidence.mem.most)}, and more will now share a node")
        options["mem"] = _ladder(limit)
    if cpu_cut and evidence.template.nodes_given and not ranks:
        findings.append("has a rank for each CPU, so it will have fewer ranks")
    if gpu_finding or (cpu_cut and request.all_gpus and had_gpus):  # --cpus ends a whole node
        options["gpus"] = _plain(gpus)
    if evidence.template.dialect:
        options = _amounts_of_script(evidence.template, ranks, "gpus" in options) | options
    has_ranks_by_gpus = not evidence.template.ranks_per_node and had_gpus
    if has_ranks_by_gpus and not gpus and (ranks > 1 or evidence.template.nodes_given):
        options["ranks_per_node"] = ranks
    saved = (had_cpus - cpus) * hours, (had_gpus - gpus) * hours
    return _advice(evidence, evidence.cpus_held.count, findings, options, saved)


def _advice(
    evidence: Evidence,
    tasks: int,
    findings: Sequence[str],
    options: _Options,
    saved: tuple[float, float],
) -> Advice:
    listed = [(keyword, options[keyword]) for keyword in _KEYWORDS if keyword in options]
    if evidence.template.interpreter:  # function calls get theirs in Python
        to_paste = ", ".join(f"{keyword}={value!r}" for keyword, value in listed)
    else:
        to_paste = " ".join(f"{spelled(keyword)} {value}" for keyword, value in listed)
    return {
        "name": evidence.name,
        "jobs": named(evidence.jobs),
        "tasks": tasks,
        "findings": findings,
        "options": to_paste,
        "core_hours": saved[0],
        "gpu_hours": saved[1],
    }


def _ranks(evidence: Evidence, cpus: int, gpus: float) -> int:
    """On each node; 0 if nothing sets them, or their number follows that of the CPUs."""
    script = evidence.template.script
    if script and script.spread.fills and cpus > (script.spread.cpus_per_rank or 1):
        return 0
    return evidence.template.ranks_per_node or math.ceil(gpus)


def _amounts_of_script(template: Template, ranks: int, with_cpus: bool) -> _Options:
    """Those that directives such as --mem-per-cpu may derive from one that the advice changes."""
    request, found = template.request, _Options()
    if request.nodes > 1 or ranks > 1:
        found["nodes"] = request.nodes
    in_all = template.script.spread.ranks if template.script else 0
    if ranks > 1 and in_all in (0, ranks * request.nodes):  # else some nodes have fewer
        found["ranks_per_node"] = ranks
    if (with_cpus or "nodes" in found) and not request.all_cpus:  # --nodes alone takes whole ones
        found["cpus"] = request.cpus
    if request.mem:
        found["mem"] = _ladder(request.mem, *request.more_mem)
    return found


def _is_known(evidence: Evidence, peaks: Peaks) -> bool:
    is_enough = peaks.finished.count >= FEWEST_TASKS or peaks.seconds >= _LONG
    return is_enough and _is_covered(evidence, peaks)


def _is_covered(evidence: Evidence, peaks: Peaks) -> bool:
    return peaks.seconds >= _COVERED * evidence.seconds


def _usual(peaks: Peaks) -> float:
    """What 95% need, even if the attempts that did not finish are counted against it."""
    count, others = peaks.finished.count, peaks.others
    spared = (1 - _USUAL) * count
    of_others = others.at_most(1 - spared / others.count) if others.count > spared else 0.0
    return max(peaks.finished.at_most(_USUAL), of_others)


def _cpus(evidence: Evidence, had: int, ranks: int) -> tuple[int, _Cut | None]:
    request, peaks = evidence.request, evidence.cpus
    is_mpi = request.nodes > 1 and not ranks  # fewer CPUs would be fewer ranks: another run
    if is_mpi or "time" in evidence.reached or not _is_known(evidence, peaks):
        return had, None
    # With too few CPUs a task is only slower, unless that takes it past its --time.
    used = _usual(peaks) if request.time is None else peaks.most
    ranks = ranks or 1
    cpus = max(math.ceil(used * (1 - _CPU_NOISE) / ranks), 1) * ranks
    if cpus > _WORTH_IT * had:
        return had, None
    asked = f"all {had} CPUs" if request.all_cpus else counted(had, "CPU")
    rounded_up = math.ceil(round(used * 10, 1)) / 10 or 0.1
    shown = counted(_plain(min(rounded_up, cpus)), "CPU")  # what lies above `cpus` is noise
    return cpus, _Cut(asked, shown, {"cpus": cpus}, used >= peaks.most)


def _memory(evidence: Evidence) -> _Cut | None:
    request, peaks = evidence.request, evidence.mem
    if not request.mem or "mem" in evidence.reached or not _is_known(evidence, peaks):
        return None
    if not evidence.template.max_restarts:  # a task that outgrew the new limit would run twice
        return None
    used = _usual(peaks)
    limit = _round_size(used * _HEADROOM)
    if limit > _WORTH_IT * request.mem:
        return None
    # The old limit stays as the next value, so a task that needs more only runs once again.
    ladder = _ladder(limit, request.mem, *request.more_mem)
    return _Cut(format_size(request.mem), _size(used), {"mem": ladder}, used >= peaks.most)


def _first_limit(evidence: Evidence) -> int:
    """For tasks without --mem, whose many CPUs have kept others off the node's memory; or 0."""
    most = evidence.mem.most
    return _round_size(most * _HEADROOM) if most >= _GIB and not evidence.request.mem else 0


def _outgrown(evidence: Evidence) -> Advice | None:
    request, count = evidence.request, evidence.outgrown
    if count < FEWEST_TASKS or count <= evidence.finished:
        return None
    total, first = count + evidence.finished, format_size(request.mem)
    finding = f"{count:,} of {total:,} outgrew {first}, and so ran more than once"
    return _advice(evidence, total, [finding], {"mem": _ladder(*request.more_mem)}, (0.0, 0.0))


def _gpus(evidence: Evidence, had: float) -> tuple[float, str | None]:
    load, mem = evidence.gpu_load, evidence.gpu_mem
    if not (had and _is_covered(evidence, load) and _is_covered(evidence, mem)):
        return had, None
    held = "a GPU" if had == 1 else f"{had:g} of a GPU" if had < 1 else f"{had:g} GPUs"
    if not load.most and not mem.most:  # no estimate, so one task is enough
        return 0, f"held {held} and never used {'them' if had > 1 else 'it'}"
    request = evidence.request
    has_several = request.nodes > 1 or request.all_gpus or request.gpus > PARTS
    if has_several or not _is_known(evidence, mem) or evidence.reached & {"time", "gpus"}:
        return had, None
    # A task that outgrows its share of a GPU's memory fails, so the largest decides.
    needed = had * max(mem.most * _HEADROOM, _usual(load))
    share = next((each for each in _GPU_SHARES if needed <= each <= _WORTH_IT * had), None)
    if share is None:
        return had, None
    busy = math.ceil(100 * had * _usual(load))
    return share, (
        f"held {held}, and used at most {_size(evidence.gpu_bytes)} of its memory "
        f"({had * mem.most:.0%} of the card) and about {busy}% of its time"
    )


def _finding(evidence: Evidence, cuts: Sequence[_Cut]) -> str:
    count = evidence.cpus_held.count
    who = "95%"
    if count < _MANY or all(cut.is_of_all for cut in cuts):
        who = "it" if count == 1 else "all"
    each = f" on each of {evidence.request.nodes} nodes" if evidence.request.nodes > 1 else ""
    asked, used = (" and ".join(words) for words in zip(*(cut[:2] for cut in cuts), strict=True))
    return f"asked for {asked}{each}; {who} used at most {used}"


def _round_size(size: float) -> int:
    unit = _GIB if size > 2 * _GIB else 512 * MIB if size > _GIB else _LEAST_MEMORY
    rounded = math.ceil(size / unit) * unit
    return _GIB if 900 * MIB < size <= _GIB else rounded


def _size(size: float) -> str:
    """Rounded up."""
    if size < _GIB:
        return f"{math.ceil(size / MIB)}M"
    return f"{math.ceil(round(size / _GIB * 10, 3)) / 10:g}G"


def _ladder(*sizes: int) -> str:
    def exactly(size: int) -> str:
        text = format_size(size)
        return text if parse_size(text) == size else f"{math.ceil(size / MIB)}M"

    return ",".join(map(exactly, sizes))


def _plain(number: float) -> float:
    return int(number) if number % 1 == 0 else number
