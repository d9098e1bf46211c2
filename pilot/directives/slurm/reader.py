"""Reads a script's options into `Needs`."""

import getpass
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pilot.directives import BATCH_MARKS
from pilot.directives.header import ENVIRONMENT, Header, Option, Sbatch
from pilot.directives.needs import (
    NO_EFFECT,
    OWN_PARENTS,
    Exports,
    Layout,
    Mail,
    Needs,
    Wish,
    array_options,
    read_dependencies,
)
from pilot.directives.slurm import extras
from pilot.directives.slurm import options as known
from pilot.directives.slurm.layouts import Amounts
from pilot.hardware.limits import RESOURCES
from pilot.model import placeholders, values
from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import CLUSTER, DISCARD
from pilot.model.options import ARRAY_OPTIONS, PARENT_OPTIONS, read_option
from pilot.model.script import TO_GROUP, TO_SHELL, TO_STEPS, export_items

_NO_LIMIT = ("unlimited", "infinite", "-1")
_ONE_THREAD = {"hint": "nomultithread", "threads-per-core": "1", "ntasks-per-core": "1"}
_MAIL_AT_THE_END = {"END", "FAIL", "TIME_LIMIT", "INVALID_DEPEND"}
_UNSET_IF_EMPTY = ("constraint", "dependency", "partition", "exclude", "nodelist")
_WIDEST_NUMBER = 10  # in a file's name
_WITH_PLACEHOLDERS = {
    **dict.fromkeys(("output", "error", "input"), placeholders.OF_OUTPUT),
    **dict.fromkeys(("chdir", "export"), placeholders.PATTERN),
}


def read_needs(header: Header, overrides: Mapping[str, Any]) -> Needs:
    """What the script asks for. `overrides` are pq's own options, which shape the layouts."""
    needs, amounts = Needs("SLURM_SUBMIT_DIR", extras.of_queue), Amounts(overrides)
    found = _last_of_each(header)
    if found.get("dependency") and overrides.keys() & set(PARENT_OPTIONS):
        option = found.pop("dependency")
        header.ignore(option.line, option.typed, OWN_PARENTS)
    is_array = "array" in found or any(k in overrides for k in ARRAY_OPTIONS)
    if header.sbatch:
        _for_the_stand_in(header.sbatch, found, is_array)
        needs.variables["SLURM_SUBMIT_HOST"] = os.uname().nodename
    for name, option in found.items():
        with header.about(option):
            if header.sbatch:
                _refuse_placeholder(option)
            if name == "exclusive" and option.value in ("user", "mcs"):
                header.ignore(option.line, option.typed, NO_EFFECT)
            elif name in known.AMOUNTS:
                amounts.read(option, needs)
            else:
                _read_setting(header, option, needs, is_array)
            for keyword, value in needs.options.items():
                read_option(keyword, value)
    if "stdout" in needs.options:
        needs.options.setdefault("stderr", overrides.get("stdout", needs.options["stdout"]))
    if needs.singleton and is_array:
        needs.options["max_parallel"] = 1  # its tasks have the same name too
    if "signal" in overrides:
        needs.signal_to = TO_GROUP
    _add_amounts(header, found, amounts, needs, overrides)
    return needs


def _last_of_each(header: Header) -> dict[str, Option]:
    found: dict[str, Option] = {}
    lines = header.options(BATCH_MARKS["slurm"], known.name_of, known.FLAGS, tight_comments=True)
    typed = header.sbatch.options if header.sbatch else ()
    inherited = _from_environment() if not header.sbatch or header.sbatch.reads_variables else ()
    for option in (*lines, *inherited, *typed):
        if option.name is None:
            with header.at(option.line):
                raise Refused(_unknown(option.typed.replace("=", " ").partition(" ")[0]))
        if option.name in known.SIZES and option.line <= ENVIRONMENT:
            found = {name: each for name, each in found.items() if name not in known.SIZES}
        found.pop(option.name, None)
        if option.value or option.name not in _UNSET_IF_EMPTY:
            found[option.name] = option
    return found


def _for_the_stand_in(sbatch: Sbatch, found: dict[str, Option], is_array: bool) -> None:
    """Takes out the options that are sbatch's own business, and adds its default output."""
    kept = found.keys() & {*known.OF_THE_STAND_IN, *known.LABELS}
    sbatch.own |= {name: found[name].value for name in kept}
    for name in known.OF_THE_STAND_IN:
        if name != "clusters" or sbatch.own.get(name) in ("all", CLUSTER):
            found.pop(name, None)
    default = "slurm-%A_%a.out" if is_array else "slurm-%j.out"
    found.setdefault("output", Option(ENVIRONMENT, "output", default, f"--output={default}"))


def _refuse_placeholder(option: Option) -> None:
    """A caller of sbatch means it as text."""
    pattern = _WITH_PLACEHOLDERS.get(option.name or "")
    if found := pattern and pattern.search(option.value):
        raise Refused(f"pq would replace {found[0]}, so that is not supported.")


def _unknown(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return "pq gives all of a job's nodes the same, so it cannot run a heterogeneous job."
    hint = did_you_mean(word, [f"--{name}" for name in sorted(known.LONG)])
    advice = " If it is your site's own, move it to the queue's `extra_args`."
    return f"'{word}' is not an option of sbatch.{hint}{advice}"


def _from_environment() -> Iterator[Option]:
    for suffix, name in known.VARIABLES.items():
        value = os.environ.get(f"SBATCH_{suffix}")
        typed = f"SBATCH_{suffix}={value}"
        if value is None:
            continue
        if name not in known.FLAGS:
            yield from [Option(ENVIRONMENT, name, value, typed)] * bool(value)
        elif re.fullmatch(r"|yes|exclusive|0*[1-9]\d*", value, re.IGNORECASE):
            yield Option(ENVIRONMENT, name, "", typed)


def _add_amounts(
    header: Header,
    found: Mapping[str, Option],
    amounts: Amounts,
    needs: Needs,
    overrides: Mapping[str, Any],
) -> None:
    line = min((option.line for name, option in found.items() if name in known.AMOUNTS), default=0)

    def layouts(whole: bool, threads: int) -> list[Layout]:
        with header.at(line):
            return amounts.layouts(whole, threads)

    layouts(False, 1)  # so that a fault is found before a server is started
    needs.layouts = layouts
    needs.whole_by_partition = "nodes" in found and "cpus" not in overrides
    needs.whole_by_queue = needs.whole_by_partition and not amounts.counts_cpus
    needs.counts_threads = "cpus" not in overrides and not any(
        name in found and found[name].value == value for name, value in _ONE_THREAD.items()
    )
    needs.variables |= amounts.variables()
    for kind in ("cpus", "gpus"):
        if (each := amounts.given.get(f"{kind}-per-task")) and kind not in overrides:
            needs.add_env(f"SLURM_{kind.upper()}_PER_TASK={each}")
    if "gpus" in overrides:
        needs.variables["SLURM_GPUS_PER_NODE"] = str(math.ceil(float(overrides["gpus"])))
    else:
        for name in found.keys() & {"gpus", "gpus-per-node"}:
            needs.variables[f"SLURM_{name.upper().replace('-', '_')}"] = found[name].value


def _read_setting(header: Header, option: Option, needs: Needs, is_array: bool) -> None:
    line, name, value, typed = option
    assert name is not None
    if name in known.REFUSED:
        raise Refused(known.REFUSED[name])
    if name in known.IGNORED:
        header.ignore(line, typed, known.IGNORED[name])
    elif name in known.OF_THE_ALLOCATION:
        needs.extras.append(extras.extra(option))
    elif name in known.FOR_SRUN:
        if name == "distribution" and "arbitrary" in value:
            raise Refused("pq chooses a job's nodes itself. Give --distribution to srun instead.")
        needs.variables[known.FOR_SRUN[name]] = value or "1"
    elif name in ("output", "error", "input"):
        keyword = {"output": "stdout", "error": "stderr", "input": "stdin"}[name]
        path = _path(value, is_array, as_slurm=bool(header.sbatch))
        needs.options[keyword] = None if path == DISCARD and name == "input" else path
    elif name == "mail-type":
        kinds = value.upper().replace("ALL", "BEGIN,END,REQUEUE").split(",")
        others = tuple(kind for kind in kinds if kind not in _MAIL_AT_THE_END)
        if "NONE" not in kinds:
            needs.mail = Mail(line, typed, len(others) < len(kinds), others)
    elif name == "hold":
        needs.options["hold"] = True
    elif name == "begin":
        from pilot.directives.slurm.begin import begin_of  # slow to load, and seldom needed

        needs.options["begin"] = begin_of(value)
    elif name in ("export", "get-user-env", "propagate"):
        _read_surroundings(name, value, needs)
    else:
        _read_job_option(option, needs)


def _read_job_option(option: Option, needs: Needs) -> None:
    line, name, value, typed = option
    if name in ("time", "time-min"):
        seconds = slurm_seconds(value)
        needs.options["time" if name == "time" else "min_time"] = f"{seconds}s" if seconds else None
    elif name == "array":
        needs.options |= array_options(value)
    elif name in ("job-name", "chdir"):
        needs.options["name" if name == "job-name" else "cwd"] = value
    elif name == "partition":
        needs.partition = Wish(line, typed, values.names(value))
    elif name == "constraint" and not re.search(r"[][()*]|\|.*[&,]|[&,].*\|", value):
        needs.features = [Wish(line, typed, tuple(t.split("|"))) for t in re.split("[&,]", value)]
    elif name == "constraint":
        needs.extras.append(extras.extra(option))
    elif name in ("requeue", "no-requeue"):
        needs.options["max_restarts"] = 0 if name == "no-requeue" else None
    elif name == "nice":
        needs.options["priority"] = -values.priority(value or 100)
    elif name == "dependency":
        read_dependencies(needs, line, typed, value)
        needs.variables["SLURM_JOB_DEPENDENCY"] = value
    elif name == "open-mode":
        needs.open_mode = {"a": "append", "t": "truncate"}.get(value[:1].lower())
        if needs.open_mode is None:
            raise Refused("the mode is neither append nor truncate.")
    else:
        flags, _, rest = value.rpartition(":")
        which, _, lead = rest.partition("@")
        needs.options["signal"] = f"{which}@{max(values.count(lead or 60), 1)}s"
        needs.signal_to = TO_SHELL if "B" in flags.upper() else TO_STEPS


def _read_surroundings(name: str, value: str, needs: Needs) -> None:
    if name == "get-user-env":
        needs.exports = needs.exports._replace(login=True)
    elif name == "propagate":
        names = tuple((value or "ALL").upper().split(","))
        if unknown := set(names) - {*RESOURCES, "ALL", "NONE"}:
            raise Refused(f"{min(unknown)} is not a limit. Choose from {', '.join(RESOURCES)}.")
        needs.limits = None if "ALL" in names else names
    else:
        items = export_items(value)
        bare = tuple(item for item in items if "=" not in item)
        needs.add_env(*(item for item in items if "=" in item))
        if "ALL" not in map(str.upper, bare):
            needs.exports = Exports(bare, login=value.upper() != "NIL")
        needs.variables["SLURM_EXPORT_ENV"] = value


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


def _path(text: str, is_array: bool, as_slurm: bool) -> str:
    """A file name pattern of sbatch's as one of pq's."""
    if text in ("/dev/null", "none"):
        return DISCARD
    if "\\" in text:  # which turns the patterns off
        return text.replace("\\", "")

    def replace(found: re.Match[str]) -> str:
        width, letter = min(int(found[1] or 0), _WIDEST_NUMBER), found[2]
        job, task = (f"{{{name}:{width}}}" if width else f"{{{name}}}" for name in ("job", "task"))
        own = f"{job}_{{task}}" if is_array else job  # in Slurm, each task has an id of its own
        meanings = {"A": job, "a": task, "j": own, "J": own, "x": "{name}", "N": "{node:short}"}
        meanings |= {"b": "0" * (width - 1) + "{task:last}", "s": "batch", "%": "%"}
        if as_slurm:  # its ids are as wide as a number gets
            meanings |= {"A": "{job:slurm}", "j": "{task:slurm}", "J": "{task:slurm}"}
        return getpass.getuser() if letter == "u" else meanings.get(letter, "0".zfill(width))

    return re.sub(r"%(\d{0,9})([AabjJxntsuN%])", replace, text)
