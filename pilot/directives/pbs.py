"""`#PBS` lines, as the qsub of PBS Pro, OpenPBS or Torque reads them."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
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
from pilot.model.units import parse_size

_KNOWN = {f"-{letter}": letter for letter in "lNqJtoejvVrpdwAP"}
_FLAGS = ("V",)
_WORD_BYTES = 8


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


def read_needs(header: Header, overrides: Mapping[str, Any]) -> Needs:
    """What the script asks for. `overrides` are pq's own options, which shape the layouts."""
    needs, chunks, join = Needs("PBS_O_WORKDIR"), _Chunks(), ""
    for option in header.options(BATCH_MARKS["pbs"], _KNOWN.get, _FLAGS):
        with header.at(option.line):
            try:
                if option.name == "l":
                    for item in filter(None, option.value.split(",")):
                        _read_resource(header, option.line, item, needs, chunks)
                elif option.name == "j":
                    join = option.value
                else:
                    _read_setting(header, option, needs)
                for keyword, value in needs.options.items():
                    read_option(keyword, value)
            except Refused as error:
                raise Refused(f"in {option.typed}, {error}") from None
    _finish_paths(needs.options, overrides, join)
    if chunks != _Chunks():
        needs.layouts = _layouts(chunks, overrides)
    return needs


def _read_setting(header: Header, option: Option, needs: Needs) -> None:
    line, name, value, typed = option
    options = needs.options
    if name == "N":
        options["name"] = value
    elif name == "q" and (queue := value.partition("@")[0]):
        needs.partition = Wish(line, typed, (queue,))
    elif name in ("J", "t"):
        options |= array_options(value)
    elif name in ("o", "e"):
        path = re.sub(r"^[\w.-]+:(?=/)", "", value).replace("^array_index^", "{task}")
        options["stdout" if name == "o" else "stderr"] = DISCARD if path == "/dev/null" else path
    elif name in ("d", "w"):
        options["cwd"] = value
    elif name == "p":
        options["priority"] = value
    elif name == "r":
        options["max_restarts"] = 0 if value == "n" else None
    elif name == "v":  # a bare name passes the submitter's value on, as pq does anyway
        pairs = re.split(r",\s*(?=\w+(?:=|,|$))", value)
        options["env"] = (*options.get("env", ()), *(pair for pair in pairs if "=" in pair))
    elif name != "V":
        header.ignore(line, typed, SET_BY_QUEUE if name in ("A", "P") else UNSUPPORTED)


def _read_resource(header: Header, line: int, item: str, needs: Needs, chunks: _Chunks) -> None:
    key, _, value = item.strip().partition("=")
    key = key.lower()
    if key == "walltime":
        seconds = pbs_seconds(value)
        needs.options["time"] = f"{seconds}s" if seconds else None
    elif key in ("select", "nodes"):
        _read_chunks(line, value, needs, chunks)
        chunks.scatter |= key == "nodes"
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
    else:
        header.ignore(line, f"-l {item}", UNSUPPORTED)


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
        threads = f"OMP_NUM_THREADS={values.whole(value)}"
        needs.options["env"] = (*needs.options.get("env", ()), threads)
    else:
        return False
    return True


def pbs_seconds(text: str) -> int:
    """The seconds in `[[hours:]minutes:]seconds`."""
    if not re.fullmatch(r"\d{1,9}(:\d{1,9}){0,2}(\.\d*)?", text, re.ASCII):
        raise Refused(f"'{text}' is not a time for PBS. Write it like 02:30:00.")
    fields = reversed(text.partition(".")[0].split(":"))
    return sum(int(field) * 60**power for power, field in enumerate(fields))


def pbs_bytes(text: str) -> int:
    """A size in bytes. To PBS a bare number is bytes, and `w` stands for words."""
    if text[-1:] in ("w", "W"):
        return parse_size(f"{text[:-1]}b") * _WORD_BYTES
    return parse_size(f"{text}b" if text[-1:].isdigit() else text)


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


def _layouts(chunks: _Chunks, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "nodes" in overrides:
        return [_layout(chunks, read_option("nodes", overrides["nodes"]), 1)]
    # Chunks of one CPU stand for ranks, so pack them. Larger ones stand for nodes, so spread them.
    shares = divisors(chunks.count)[:: -1 if chunks.cpus == 1 and not chunks.exclusive else 1]
    if chunks.scatter or chunks.pack:
        shares = [1 if chunks.scatter else chunks.count]
    return [_layout(chunks, chunks.count // share, share) for share in shares]


def _layout(chunks: _Chunks, nodes: int, share: int) -> dict[str, Any]:
    """pq's options for `nodes` nodes with `share` chunks on each."""
    ranks = chunks.ranks * share
    mem = chunks.mem * share or math.ceil(chunks.job_mem / nodes) or chunks.mem_per_rank * ranks
    return {
        "nodes": nodes,
        "ranks_per_node": ranks,
        "cpus": None if chunks.exclusive else max(chunks.cpus * share, ranks),
        "gpus": chunks.gpus * share or None,
        "mem": f"{mem}B" if mem else None,
    }
