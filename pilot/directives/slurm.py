"""`#SBATCH` lines, as sbatch reads them."""

import getpass
import math
import re
from collections.abc import Mapping
from typing import Any

from pilot.directives import BATCH_MARKS
from pilot.directives.header import Header, Option
from pilot.directives.needs import (
    SET_BY_QUEUE,
    UNSUPPORTED,
    Needs,
    Wish,
    array_options,
    divisors,
)
from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.job import DISCARD
from pilot.model.options import ARRAY_OPTIONS, read_option
from pilot.model.units import counted, parse_size

_SHORT = {
    **{"-N": "nodes", "-n": "ntasks", "-c": "cpus-per-task", "-G": "gpus", "-t": "time"},
    **{"-a": "array", "-J": "job-name", "-o": "output", "-e": "error", "-D": "chdir"},
    **{"-p": "partition", "-C": "constraint", "-A": "account", "-q": "qos", "-d": "dependency"},
}
_COUNTS = ("ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu")
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
_SIZES = ("mem", "mem-per-cpu", "mem-per-gpu")
_FLAGS = ("exclusive", "requeue", "no-requeue")
_LONG = {*_SHORT.values(), *_COUNTS, *_GPU_COUNTS, *_SIZES, *_FLAGS, "gres", "export", "signal"}
_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_WHY_IGNORED = {
    "account": SET_BY_QUEUE,
    "qos": SET_BY_QUEUE,
    "dependency": "it names Slurm's jobs; use --after",
    "signal": "see pq's own --signal",
    "export": "use --env or --clean-env",
}
_NO_LIMIT = ("unlimited", "infinite", "-1")


def _name_of(spelling: str) -> str | None:
    """An option's long name. Like sbatch, this takes any unambiguous start, such as `--part`."""
    if not spelling.startswith("--"):
        return _SHORT.get(spelling)
    name = _OLD_NAMES.get(spelling[2:], spelling[2:])
    completions = [name] if name in _LONG else [long for long in _LONG if long.startswith(name)]
    return completions[0] if len(completions) == 1 and len(name) > 2 else None


def read_needs(header: Header, overrides: Mapping[str, Any]) -> Needs:
    """What the script asks for. `overrides` are pq's own options, which shape the layouts."""
    needs, amounts = Needs("SLURM_SUBMIT_DIR"), dict[str, int]()
    found: dict[str, Option] = {}
    for option in header.options(BATCH_MARKS["slurm"], _name_of, _FLAGS):
        if option.name is None:
            header.ignore(option.line, option.typed, UNSUPPORTED)
        else:
            found[option.name] = option  # the last one counts
    is_array = "array" in found or any(k in overrides for k in ARRAY_OPTIONS)
    for option in found.values():
        with header.at(option.line):
            try:
                if not _read_amount(header, option, needs, amounts):
                    _read_setting(header, option, needs, is_array)
                for keyword, value in needs.options.items():
                    read_option(keyword, value)
            except Refused as error:
                raise Refused(f"in {option.typed}, {error}") from None
    if "stdout" in needs.options:
        needs.options.setdefault("stderr", overrides.get("stdout", needs.options["stdout"]))
    if amounts:
        with header.at(min(o.line for name, o in found.items() if name in (*amounts, "gres"))):
            needs.layouts = _layouts(amounts, overrides)
    for kind in ("cpus", "gpus"):
        if (each := amounts.get(f"{kind}-per-task")) and kind not in overrides:
            variable = f"SLURM_{kind.upper()}_PER_TASK={each}"
            needs.options["env"] = (*needs.options.get("env", ()), variable)
    return needs


def _read_amount(header: Header, option: Option, needs: Needs, amounts: dict[str, int]) -> bool:
    name, value = option.name, option.value
    if name == "nodes":
        least, _, most = value.partition("-")
        amounts["nodes"] = values.whole(least)
        amounts["most-nodes"] = values.whole(most or least, amounts["nodes"])
    elif name in _COUNTS:
        amounts[name] = values.whole(value)
    elif name in _SIZES:
        amounts[name] = parse_size(f"{value}M" if value[-1:].isdigit() else value)
    elif name in _GPU_COUNTS:
        amounts[name] = _gpu_count(option, value, needs)
    elif name == "gres":
        for item in value.split(","):
            kind, _, rest = item.removeprefix("gres:").removeprefix("gres/").partition(":")
            if kind.lower() == "gpu":
                amounts["gpus-per-node"] = _gpu_count(option, rest, needs)
            elif kind.lower() != "none":
                header.ignore(option.line, f"--gres={item}", "use --resource")
    elif name == "exclusive" and not value:
        amounts["exclusive"] = 1
    else:
        return False
    return True


def _gpu_count(option: Option, text: str, needs: Needs) -> int:
    """The GPUs in `2`, `a100:2`, `a100` or an empty text. Any type goes into `needs`."""
    model, _, count = text.rpartition(":")
    if not model and not count[:1].isdigit():
        model, count = count, "1"
    if model:
        needs.gpu_type = Wish(option.line, f"the GPU type {model}", (model,))
    return values.count(count)


def _read_setting(header: Header, option: Option, needs: Needs, is_array: bool) -> None:
    line, name, value, typed = option
    if name == "time":
        seconds = slurm_seconds(value)
        needs.options["time"] = f"{seconds}s" if seconds else None
    elif name == "array":
        needs.options |= array_options(value)
    elif name == "job-name":
        needs.options["name"] = value
    elif name == "chdir":
        needs.options["cwd"] = value
    elif name in ("output", "error"):
        needs.options["stdout" if name == "output" else "stderr"] = _path(header, option, is_array)
    elif name == "partition":
        needs.partition = Wish(line, typed, values.names(value))
    elif name == "constraint" and not re.search(r"[][()*]|\|.*[&,]|[&,].*\|", value):
        needs.features = [Wish(line, typed, tuple(t.split("|"))) for t in re.split("[&,]", value)]
    elif name == "constraint":
        header.ignore(line, typed, "only a&b and a|b are understood; use --alloc")
    elif name in ("requeue", "no-requeue"):
        needs.options["max_restarts"] = 0 if name == "no-requeue" else None
    elif name == "export" and value.partition(",")[0].upper() == "ALL":
        needs.options["env"] = tuple(pair for pair in value.split(",") if "=" in pair)
    else:
        header.ignore(line, typed, _WHY_IGNORED.get(name or "", UNSUPPORTED))


def slurm_seconds(text: str) -> int:
    """A time limit in seconds, rounded up to minutes as Slurm does; 0 for no limit."""
    if text.lower() in _NO_LIMIT:
        return 0
    found = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, re.ASCII)
    if not found:
        raise Refused(f"'{text}' is not a time for Slurm. Write it like 30, 2:00:00 or 1-12.")
    fields = [int(field) for field in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(fields) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(f * u for f, u in zip(fields, units, strict=False))
    return math.ceil(seconds / 60) * 60


def _path(header: Header, option: Option, is_array: bool) -> str:
    if option.value in ("/dev/null", "none"):
        return DISCARD
    job = "{job}_{task}" if is_array else "{job}"  # in Slurm, each task of an array has its own id
    meanings = {"A": "{job}", "a": "{task}", "j": job, "J": job, "x": "{name}", "%": "%"}
    meanings |= {"n": "0", "t": "0", "s": "batch"}

    def replace(found: re.Match[str]) -> str:
        width, letter = found.groups()
        if letter == "N":
            header.ignore(option.line, f"%N in {option.typed}", "the node is not known yet")
            return "node"
        if width:
            header.ignore(option.line, f"the width of {found[0]}", "pq does not pad numbers")
        return getpass.getuser() if letter == "u" else meanings[letter]

    return re.sub(r"%(\d*)([AajJxntsuN%])", replace, option.value)


def _layouts(amounts: Mapping[str, int], overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The ways to spread the job evenly over nodes, the fewest nodes first.

    Slurm counts tasks and GPUs over the whole job, whereas pq gives every node the same.
    """
    ranks = read_option("ranks_per_node", overrides.get("ranks_per_node"))
    tasks = None if ranks else amounts.get("ntasks")
    ranks = ranks or amounts.get("ntasks-per-node")
    gpus = None if "gpus" in overrides else amounts.get("gpus")
    if "nodes" in overrides:
        counts = [read_option("nodes", overrides["nodes"])]
    elif "nodes" in amounts:
        least = min(amounts["nodes"], tasks or amounts["nodes"])
        counts = list(range(least, amounts["most-nodes"] + 1)[:1000])
    elif tasks and ranks:
        counts = [math.ceil(tasks / ranks)]
    else:
        counts = divisors(tasks or gpus or 1)
    even = [n for n in counts if (tasks or 0) % n == 0 and (gpus or 0) % n == 0]
    if not even:
        uneven = counted(tasks, "task") if tasks and tasks % counts[0] else f"{gpus} GPUs"
        raise Refused(
            f"{uneven} cannot be shared evenly by {counted(counts[0], 'node')}, and pq gives each "
            "the same. Change the counts, or give --ranks-per-node and --gpus."
        )
    return [_layout(amounts, overrides, n, tasks // n if tasks else ranks or 1) for n in even]


def _layout(
    amounts: Mapping[str, int], overrides: Mapping[str, Any], nodes: int, ranks: int
) -> dict[str, Any]:
    gpus = (
        amounts.get("gpus-per-node")
        or amounts.get("gpus", 0) // nodes
        or amounts.get("gpus-per-task", 0) * ranks
    )
    cpus = max(ranks * amounts.get("cpus-per-task", 1), gpus * amounts.get("cpus-per-gpu", 0))
    cpus = read_option("cpus", overrides.get("cpus")) or cpus
    mem = (
        amounts.get("mem")
        or amounts.get("mem-per-cpu", 0) * cpus
        or amounts.get("mem-per-gpu", 0) * gpus
    )
    return {
        "nodes": nodes,
        "ranks_per_node": ranks,
        "cpus": None if "exclusive" in amounts else cpus,
        "gpus": gpus or None,
        "mem": f"{mem}B" if mem else None,
    }
