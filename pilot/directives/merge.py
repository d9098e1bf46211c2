"""One set of options from a script and the command line."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pilot.directives import BATCH_MARKS, PQ_MARK
from pilot.directives.header import Header, read_header
from pilot.directives.needs import Needs
from pilot.directives.own import read_own
from pilot.model.options import ARRAY_OPTIONS, REPEATABLE
from pilot.model.text import decode_text
from pilot.protocol.rpc import Api

_BATCH_ID = re.compile(r"\$\{?(SLURM_JOB_?ID|PBS_JOBID)\b")


class Merged(NamedTuple):
    options: dict[str, Any]
    dialect: str | None  # the batch system whose directives were read
    notes: list[str]


def merged(script: str, data: bytes, typed: Mapping[str, Any], server: Api) -> Merged:
    """The options of a script's directives, together with those `typed` on the command line.

    The command line wins over `#PQ` lines, and both over a batch system's. The server is
    asked only if the result depends on its queues.
    """
    text = decode_text(data)
    header = read_header(script, text)
    options = _over(read_own(header), typed)
    dialect = next((name for name, mark in BATCH_MARKS.items() if header.has(mark)), None)
    if dialect:
        options = _over(_batch_options(dialect, header, options, server), options)
    return Merged(options, dialect, header.notes() + _shared_id_warning(script, text))


def _shared_id_warning(script: str, text: str) -> list[str]:
    """A warning if the script uses the batch job's id, which an allocation's tasks share.

    Tasks that name their scratch folders after it would remove each other's.
    """
    for number, line in enumerate(text.split("\n"), 1):
        found = _BATCH_ID.search(line)
        only_prints = line.lstrip().startswith(("echo ", "printf ")) and ">" not in line
        if found and not (only_prints or line.lstrip().startswith("#")):
            return [
                f"{script}, line {number}: ${found[1]} is the allocation's, shared by its tasks, "
                "and empty outside one. Name files and folders after $PQ_JOB_ID.$PQ_TASK_ID."
            ]
    return []


def _batch_options(
    dialect: str, header: Header, overrides: Mapping[str, Any], server: Api
) -> dict[str, Any]:
    reader = importlib.import_module(f"pilot.directives.{dialect}")
    needs: Needs = reader.read_needs(header, overrides)
    for line, mark, text in header.directives:
        if mark not in (PQ_MARK, BATCH_MARKS[dialect]):
            header.ignore(line, f"{mark} {text}", f"the {BATCH_MARKS[dialect]} lines count instead")
    options = dict(needs.options)
    options["env"] = (f"{needs.submit_folder}={os.getcwd()}", *options.get("env", ()))
    if needs.partition or needs.features or needs.gpu_type or len(needs.layouts) > 1:
        from pilot.directives.site import placed

        options |= placed(header, needs, overrides, server.recipes(), server.workers(False))
    elif needs.layouts:
        options |= needs.layouts[0]
    if any(keyword in overrides for keyword in ARRAY_OPTIONS):
        options.pop("max_parallel", None)  # it belonged to the array that is overridden
    return {keyword: value for keyword, value in options.items() if value is not None}


def _over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options, where `stronger` wins. Repeatable ones add up, `stronger` last."""
    replaces_array = any(keyword in stronger for keyword in ARRAY_OPTIONS)
    options = {k: v for k, v in weaker.items() if not (replaces_array and k in ARRAY_OPTIONS)}
    for keyword, value in stronger.items():
        options[keyword] = (*options.get(keyword, ()), *value) if keyword in REPEATABLE else value
    return options
