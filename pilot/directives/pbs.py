"""`#PBS` lines, as the qsub of PBS Pro, OpenPBS or Torque reads them."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pilot.directives import BATCH_MARKS
from pilot.directives.header import Header, Option, split_options
from pilot.directives.needs import (
    NO_EFFECT,
    NO_MAIL,
    OWN_PARENTS,
    SET_BY_QUEUE,
    Extra,
    Layout,
    Licence,
    Mail,
    Needs,
    Wanted,
    Wish,
    array_options,
    divisors,
    pbs_bytes,
    read_dependencies,
)
from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.job import DISCARD
from pilot.model.moments import seconds_until
from pilot.model.options import ARRAY_OPTIONS, PARENT_OPTIONS, read_option

_IGNORED = {
    **dict.fromkeys("AP", SET_BY_QUEUE),
    "M": NO_MAIL,
    **dict.fromkeys("kR", "pq writes output where -o and -e say, and keeps it"),
    **dict.fromkeys("cCfz", NO_EFFECT),
}
_REFUSED = {
    "u": "tasks run as the owner of pq's server.",
    **dict.fromkeys("IXG", "pq runs no interactive job."),
}
_KNOWN = {f"-{letter}": letter for letter in (*"lNqJtoejvVrpdwSWahm", *_IGNORED, *_REFUSED)}
name_of = _KNOWN.get
FLAGS = tuple("VfzhIXG")
# Of -W. All others are refused, except those that `_read_attribute` reads.
_IGNORED_ATTRIBUTES = (
    "group_list",
    "run_count",
    "release_nodes_on_stageout",
    "tolerate_node_failures",
)
_IGNORED_RESOURCES = {  # of -l
    **dict.fromkeys(("cput", "pcput", "vmem", "pvmem", "file", "nice"), "pq does not enforce it"),
    **dict.fromkeys(("soft_walltime", "qos", "wd", "filesystems", "job_priority"), NO_EFFECT),
}
_VARIABLE = re.compile(r"""(\w+)=(?:(['"])(.*?)\2(?=,|$)|(.*?)(?=(?<!\\),\s*\w+(?:=|,|$)|$))""")
_SUBMITTER_S = ("HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ")


@dataclass
class _Chunks:
    """A job's chunks, all alike. Unless told to scatter them, PBS may put several on a node."""

    count: int = 1
    cpus: int = 1
    ranks: int = 1
    gpus: int = 0
    mem: int = 0
    job_mem: int = 0
    mem_per_rank: int = 0
    scatter: bool = False
    pack: bool = False
    exclusive: bool = False
    is_total: bool = False  # `cpus` and `gpus` are for the whole job, as in `-l ncpus=96`
    means_nodes: bool = False  # a `select` without amounts, as where sites give whole nodes


def read_needs(header: Header, overrides: Mapping[str, Any]) -> Needs:
    """What the script asks for. `overrides` are pq's own options, which shape the layouts."""
    needs, chunks, join = Needs("PBS_O_WORKDIR", _extras_of_queue), _Chunks(), ""
    for option in header.options(BATCH_MARKS["pbs"], name_of, FLAGS):
        with header.about(option):
            if option.name == "l":
                for item in filter(None, option.value.split(",")):
                    _read_resource(header, option.line, item, needs, chunks)
            elif option.name == "W":
                for item in re.split(r",(?=\w+=)", option.value):
                    _read_attribute(header, option.line, item, needs, overrides)
            elif option.name == "j":
                join = option.value
            else:
                _read_setting(header, option, needs)
            for keyword, value in needs.options.items():
                read_option(keyword, value)
    _finish_paths(needs.options, overrides, join)
    needs.layouts = lambda _whole, _threads: _layouts(chunks, overrides)
    if chunks != _Chunks() and not (chunks.means_nodes or chunks.is_total or "cpus" in overrides):
        needs.variables.setdefault("NCPUS", str(chunks.cpus))  # of one chunk, not of its node
        if chunks.exclusive and "ranks_per_node" not in overrides:  # or it would count the node's
            needs.variables["OMP_NUM_THREADS"] = str(max(chunks.cpus // chunks.ranks, 1))
    needs.shell = needs.shell or os.environ.get("SHELL")
    needs.variables |= {f"PBS_O_{n}": os.environ[n] for n in _SUBMITTER_S if n in os.environ}
    needs.variables |= {"PBS_O_HOST": os.uname().nodename, "PBS_O_SYSTEM": os.uname().sysname}
    return needs


def _read_setting(header: Header, option: Option, needs: Needs) -> None:
    line, name, value, typed = option
    options = needs.options
    if name == "N":
        options["name"] = value
    elif name == "q" and (queue := value.partition("@")[0]):
        needs.partition = Wish(line, typed, (queue,))
    elif name in ("J", "t"):
        array = array_options(value)
        options |= array | {"max_parallel": array["max_parallel"] or options.get("max_parallel")}
    elif name in ("o", "e"):
        path = re.sub(r"^[\w.-]+:(?=/)", "", value).replace("^array_index^", "{task}")
        if re.match(r"[\w.-]+:", path):
            raise Refused("pq cannot tell where on that host this is. Give an absolute path.")
        options["stdout" if name == "o" else "stderr"] = DISCARD if path == "/dev/null" else path
    elif name in ("d", "w"):
        options["cwd"] = value
    elif name == "p":
        options["priority"] = value
    elif name == "r":
        options["max_restarts"] = 0 if value == "n" else None
    elif name == "v":  # a bare name passes the submitter's value on, as pq does anyway
        for key, _, quoted, plain in _VARIABLE.findall(value):
            needs.add_env(f"{key}={quoted or plain}".replace("\\,", ","))
    elif name == "S":
        needs.shell = value.partition(",")[0].partition("@")[0]
    elif name == "h":
        options["hold"] = True
    elif name == "a":
        options["begin"] = _begin_of(value)
    elif name == "m":  # a, e and f are ways to end; n and p turn mail off
        others = tuple(letter for letter in value if letter not in "aefnp")
        at_the_end = any(letter in "aef" for letter in value)
        needs.mail = Mail(line, typed, at_the_end, others) if at_the_end or others else None
    elif name in _IGNORED:
        header.ignore(line, typed, _IGNORED[name])
    elif name not in ("V", "q"):
        raise Refused(_REFUSED.get(name or "", "that is not an option of qsub."))


def _read_attribute(
    header: Header, line: int, item: str, needs: Needs, overrides: Mapping[str, Any]
) -> None:
    key, _, value = item.partition("=")
    if key == "depend" and overrides.keys() & set(PARENT_OPTIONS):
        header.ignore(line, f"-W {item}", OWN_PARENTS)
    elif key == "depend":
        read_dependencies(needs, line, f"-W {item}", value)
    elif key == "umask":
        if not re.fullmatch("0?[0-7]{1,3}", value):
            raise Refused(f"'{value}' is not a umask. Write it like 022.")
        needs.umask = int(value, 8)
    elif key == "max_run_subjobs":
        needs.options["max_parallel"] = value
    elif key in _IGNORED_ATTRIBUTES:
        header.ignore(line, f"-W {item}", SET_BY_QUEUE if key == "group_list" else NO_EFFECT)
    else:
        raise Refused(f"pq has nothing like {key}. Do that in the script, or remove it.")


def _read_resource(header: Header, line: int, item: str, needs: Needs, chunks: _Chunks) -> None:
    key, _, value = item.strip().partition("=")
    key = key.lower()
    if key in ("walltime", "max_walltime", "min_walltime"):
        seconds = pbs_seconds(value)
        keyword = "min_time" if key == "min_walltime" else "time"
        needs.options[keyword] = f"{seconds}s" if seconds else None
    elif key in ("select", "nodes"):
        _read_chunks(line, value, needs, chunks)
        chunks.scatter |= key == "nodes"
        chunks.means_nodes = key == "select" and not re.search(r"\b(ncpus|ngpus|mem)=", value)
        chunks.is_total = False
    elif key == "place":
        words = value.lower().split(":")
        chunks.scatter |= "scatter" in words or "vscatter" in words
        chunks.pack = "pack" in words
        chunks.exclusive = "excl" in words or "exclhost" in words
    elif key == "mem":
        chunks.job_mem = pbs_bytes(value)
    elif key == "pmem":
        chunks.mem_per_rank = pbs_bytes(value)
    elif key == "procs":
        chunks.count = values.whole(value)
    elif key in ("ncpus", "ngpus"):
        _read_chunk_term(key, value, needs, chunks)
        chunks.is_total = chunks.count == 1 and not chunks.scatter
    elif key in _IGNORED_RESOURCES:
        header.ignore(line, f"-l {item}", _IGNORED_RESOURCES[key])
    else:  # a site's own, such as a licence or scratch space
        licences = (Licence((item.strip().partition("=")[0], key), value, item),)
        needs.extras.append(Extra(line, f"-l {item}", key, _wanted(value), licences))


def _extras_of_queue(words: Sequence[str], constraint: str | None) -> dict[str, Wanted]:
    lists = (each.value for each in split_options(0, words, name_of, FLAGS) if each.name == "l")
    items = (*(constraint or "").split(":"), *",".join(lists).split(","))
    pairs = (item.strip().partition("=") for item in items)
    return {key.lower(): _wanted(value) for key, _, value in pairs}


def _wanted(text: str) -> Wanted:
    """The value of a site's own PBS resource: a size, a number, or a list such as `a+b`."""
    if re.fullmatch(r"\d{1,9}([kmgt]?[bw])?", text, re.IGNORECASE | re.ASCII):
        return pbs_bytes(text)
    return frozenset(["true"] if text.lower() == "true" else text.split("+"))


def _read_chunks(line: int, text: str, needs: Needs, chunks: _Chunks) -> None:
    """Reads `2:ncpus=8:mpiprocs=4` or Torque's `2:ppn=8:gpus=1:feature`."""
    kinds, chunks.count = set(), 0
    for part in text.split("+"):
        terms = part.split(":")
        chunks.count += values.whole(terms.pop(0)) if terms[0].isdigit() else 1
        kinds.add(frozenset(terms))
    if len(kinds) > 1:
        raise Refused("the chunks differ, but pq gives every node the same. Make them equal.")
    for term in sorted(kinds.pop()):
        key, _, value = term.partition("=")
        if not _read_chunk_term(key.lower(), value, needs, chunks):
            needs.features.append(Wish(line, term, (term,)))


def _read_chunk_term(key: str, value: str, needs: Needs, chunks: _Chunks) -> bool:
    if key == "ncpus":
        chunks.cpus = values.whole(value)
    elif key == "mpiprocs":
        chunks.ranks = max(values.count(value), 1)
    elif key == "ppn":
        chunks.cpus = chunks.ranks = values.whole(value)
    elif key in ("ngpus", "gpus"):
        chunks.gpus = values.count(value)
    elif key == "mem":
        chunks.mem = pbs_bytes(value)
    elif key == "ompthreads":
        needs.add_env(f"OMP_NUM_THREADS={values.whole(value)}")
        needs.variables["NCPUS"] = value
    else:
        return False
    return True


def pbs_seconds(text: str) -> int:
    """The seconds in `[[hours:]minutes:]seconds`."""
    if not re.fullmatch(r"\d{1,9}(:\d{1,9}){0,2}(\.\d*)?", text, re.ASCII):
        raise Refused(f"'{text}' is not a time for PBS. Write it like 02:30:00.")
    fields = reversed(text.partition(".")[0].split(":"))
    return sum(int(field) * 60**power for power, field in enumerate(fields))


def _begin_of(text: str) -> str:
    """The time in `[[[[CC]YY]MM]DD]hhmm[.SS]`, as pq's --begin reads it."""
    pair = r"(\d\d)"
    found = re.fullmatch(rf"(?:(?:(\d\d|\d{{4}})?{pair})?{pair})?{pair}{pair}(?:\.{pair})?", text)
    if not found:
        raise Refused(f"'{text}' is not a time for PBS. Write it like 1800 or 202701050800.")
    year, month, day, hour, minute, second = found.groups()
    clock, now = f"T{hour}:{minute}:{second or '00'}", datetime.now()
    if not day:
        return clock
    if not month:  # this month, unless that time has passed
        passed = f"{day}{clock}" < now.strftime("%dT%H:%M:%S")
        years, index = divmod(now.month - 1 + passed, 12)
        return f"{now.year + years}-{index + 1:02}-{day}{clock}"
    begin = f"{f'20{year}'[-4:] if year else now.year}-{month}-{day}{clock}"
    if not year and seconds_until(begin) < 0:
        raise Refused("that day has passed this year. Put the year before it.")
    return begin


def _finish_paths(options: dict[str, Any], overrides: Mapping[str, Any], join: str) -> None:
    is_array = any(k in overrides or k in options for k in ARRAY_OPTIONS)
    for stream, letter in (("stdout", "o"), ("stderr", "e")):
        path = options.get(stream)
        if path and path != DISCARD:
            if path.endswith("/") or os.path.isdir(path):
                path = os.path.join(path, f"{{name}}.{letter}{{job}}" + ".{task}" * is_array)
            # Unlike sbatch, qsub takes these paths as relative to the submitter's folder.
            options[stream] = os.path.abspath(path) if "cwd" in options else path
    joined = {"oe": ("stdout", "stderr"), "eo": ("stderr", "stdout")}.get(join)
    if joined:
        kept, merged = joined
        default = "pq-{job}" + ".{task}" * is_array + ".out"
        path = overrides.get(kept) or options.get(kept) or (None if is_array else default)
        options[kept] = options[merged] = path


def _layouts(chunks: _Chunks, overrides: Mapping[str, Any]) -> list[Layout]:
    if chunks == _Chunks():
        return []
    if "nodes" in overrides:
        return [_layout(chunks, read_option("nodes", overrides["nodes"]), 1)]
    if chunks.is_total:
        return [_total_layout(chunks, nodes) for nodes in divisors(chunks.gpus or chunks.cpus)]
    # Chunks of one CPU stand for ranks, so pack them. Larger ones stand for nodes, so spread them.
    shares = divisors(chunks.count)[:: -1 if chunks.cpus == 1 else 1]
    if chunks.scatter or chunks.pack:
        shares = [1 if chunks.scatter else chunks.count]
    layouts = [_layout(chunks, chunks.count // share, share) for share in shares]
    if chunks.means_nodes and not chunks.pack:
        layouts.insert(0, _layout(replace(chunks, exclusive=True), chunks.count, 1))
    return layouts


def _total_layout(chunks: _Chunks, nodes: int) -> Layout:
    """Sites that spread such totals over nodes give each CPU a line in the node file."""
    if nodes == 1:
        return _layout(chunks, 1, 1)
    cpus = math.ceil(chunks.cpus / nodes)
    return _layout(replace(chunks, cpus=cpus, ranks=cpus, gpus=chunks.gpus // nodes), nodes, 1)


def _layout(chunks: _Chunks, nodes: int, share: int) -> Layout:
    """`nodes` nodes with `share` chunks on each."""
    ranks = chunks.ranks * share
    mem = chunks.mem * share or math.ceil(chunks.job_mem / nodes) or chunks.mem_per_rank * ranks
    cpus = max(chunks.cpus * share, ranks)
    options = {
        "nodes": nodes,
        "ranks_per_node": ranks,
        "cpus": None if chunks.exclusive else cpus,
        "gpus": chunks.gpus * share or None,
        "mem": f"{mem}B" if mem else None,
    }
    return Layout(options, least_cpus=cpus)
