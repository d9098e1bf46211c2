"""From the text of a workflow file to its jobs, with options shaped as on the command line."""

import graphlib
import heapq
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pilot.client import shell_words
from pilot.model import options as model
from pilot.model import values
from pilot.model.errors import Refused, did_you_mean
from pilot.queuefile.document import (
    Fault,
    Items,
    Node,
    Scalar,
    Table,
    flag_of,
    is_null,
    read_document,
    text_of,
)
from pilot.queuefile.keys import is_folded_script

_EXAMPLE = "NAME: {command: ./program}"
_HIDDEN = "."  # such a key is no job, and only holds anchors
_WITH_COMMAS = ("alloc", "mem", "time", "array")
_PATHS = ("cwd", "stdin", "stdout", "stderr", "each_line", "from_json")
_OTHER_NAMES = {
    **dict.fromkeys(("cmd", "commands", "run", "script", "shell", "args"), "command"),
    **dict.fromkeys(("needs", "depends", "depends_on", "dependencies", "requires"), "after"),
    **{"memory": "mem", "walltime": "time", "queue": "alloc", "partition": "alloc"},
    **{"environment": "env", "cores": "cpus", "aftercorr": "after_each", "output": "stdout"},
}


class Parent(NamedTuple):
    keyword: str
    name: str
    task: int | None
    line: int


class FileJob(NamedTuple):
    name: str
    line: int
    words: tuple[str, ...]
    options: dict[str, Any]  # without its parents
    parents: tuple[Parent, ...]
    lines: dict[str, int]  # by keyword, and of `command`


def read_jobs(text: str) -> list[FileJob]:
    """In the file's order. Raises `Fault`."""
    root = read_document(text)
    if not isinstance(root, Table) and not is_null(root):
        raise Fault(root.line, f"the file is not a mapping of jobs. Write lines like `{_EXAMPLE}`.")
    entries = root.entries(str.strip) if isinstance(root, Table) else {}
    listed = {name: pair for name, pair in entries.items() if not name.startswith(_HIDDEN)}
    if not listed:
        raise Fault(root.line, f"the file has no job. Add one, as in `{_EXAMPLE}`.")
    return [_job(name, key.line, node, listed) for name, (key, node) in listed.items()]


def parents_first(jobs: Sequence[FileJob]) -> list[FileJob]:
    """Otherwise they keep the file's order. Raises `Fault` for a cycle."""
    places = {job.name: place for place, job in enumerate(jobs)}
    sorter = graphlib.TopologicalSorter(
        {place: [places[parent.name] for parent in job.parents] for place, job in enumerate(jobs)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [jobs[place] for place in reversed(error.args[1])]
        line = next(each.line for each in cycle[0].parents if each.name == cycle[1].name)
        chain = " after ".join(job.name for job in cycle)
        raise Fault(line, f"a cycle can never start: {chain}. Remove one of its links.") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        ordered.append(jobs[place])
    return ordered


def _job(name: str, line: int, node: Node, names: Mapping[str, object]) -> FileJob:
    entries = node.entries(_fold) if isinstance(node, Table) else {}
    if "command" not in entries and (fault := _why_no_job(name, node)):
        raise Fault(line, fault)
    words: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    parents: list[Parent] = []
    for keyword, (key, value) in entries.items():
        try:
            if keyword == "name":
                raise Refused("a job's name is the key above its options. Remove this one.")
            if keyword != "command" and keyword not in model.KEYWORDS:
                raise Refused(f"{values.shown(key.text)} is not an option.{_hint(keyword, value)}")
            if is_null(value):  # which undoes a merged one
                continue
            if keyword == "command":
                words = _command(key, value)
            elif keyword in model.PARENT_OPTIONS:
                parents += _parents(keyword, value, names)
            else:
                options[keyword] = _option(keyword, value)
        except Refused as error:
            raise Fault(key.line, f"in {name}, {error}") from None
    if not words:
        raise Fault(line, f"{values.shown(name)} has no `command`. Give it one.")
    lines = {keyword: key.line for keyword, (key, _) in entries.items()}
    return FileJob(name, line, words, options, tuple(parents), lines)


def _fold(key: str) -> str:
    return model.keyword_of(key) or key.strip().lower().replace("-", "_")


def _why_no_job(name: str, node: Node) -> str | None:
    """For a key at the top that has no command, unless its own keys will show the fault."""
    shown = values.shown(name)
    inner = [value for _, value in node.pairs] if isinstance(node, Table) else []
    if any(isinstance(each, Table) and "command" in each.entries(_fold) for each in inner):
        return f"{shown} holds jobs. They belong at the top level, so remove this line."
    if name.lower() in ("default", "defaults", "common") or name.startswith("x-"):
        return (
            f"{shown} has no `command`. For options that jobs share, write `.{name}: &shared` "
            "here, and `<<: *shared` in each job."
        )
    if _fold(name) in ("command", *model.KEYWORDS) and not inner:
        return f"{shown} stands where a job's name should. Indent it under a job."
    return None if inner else f"{shown} is not a job. Write it like `{_EXAMPLE}`."


def _hint(key: str, value: Node) -> str:
    if ":" in key:
        return " Put a space after the colon."
    if isinstance(value, Table) and "command" in value.entries(_fold):
        return " If it is a job, do not indent its name."
    if key in _OTHER_NAMES:
        return f" Did you mean '{_OTHER_NAMES[key]}'?"
    if near := did_you_mean(key[:100], ("command", *model.KEYWORDS)):
        return near
    if is_null(value):
        return " If it is part of the value before it, put that value in brackets or quotes."
    return " See `pq submit --help`."


def _command(key: Scalar, node: Node) -> tuple[str, ...]:
    if is_folded_script(key, node):
        raise Refused(
            "YAML would join the command's lines into one. If that is meant, write `command: >`; "
            "for several commands, use `sh -c '...'` or a script."
        )
    if not isinstance(node, Items):
        return model.read_command(shell_words.split(_text(node)))
    words = model.read_command(_texts(node))
    if re.search(r"\s", words[0]) and not os.path.exists(words[0]):
        raise Refused(
            f"{values.shown(words[0])} is not a program. A list holds the words of one command; "
            "for several commands, use `sh -c '...'` or a script."
        )
    return words


def _parents(keyword: str, node: Node, names: Mapping[str, object]) -> list[Parent]:
    found = []
    for item in node.items if isinstance(node, Items) else [node]:
        text = _text(item).strip()
        for word in [text] if text in names else filter(None, map(str.strip, text.split(","))):
            found.append(Parent(keyword, *_named(word, names), item.line))
    return found


def _named(word: str, names: Mapping[str, object]) -> tuple[str, int | None]:
    """The job and the task in `NAME` or `NAME.TASK`."""
    job, _, task = word.rpartition(".")
    if job in names and task.isdecimal():
        if word in names:
            raise Refused(f"'{word}' names a job, and also a task of {job}. Rename one of the two.")
        return job, values.task_id(task)
    if word not in names:
        hint = did_you_mean(word[:100], names) or (
            " For a job submitted earlier, give --after on the command line."
        )
        raise Refused(f"{values.shown(word)} is not a job of this file.{hint}")
    return word, None


def _option(keyword: str, node: Node) -> Any:
    try:
        value = _shaped(keyword, node)
    except Refused as error:
        raise Refused(f"{model.spelled(keyword)}: {error}") from None
    if keyword not in ("each_line", "from_json"):  # their files are read later
        model.read_option(keyword, value)
    return value


def _shaped(keyword: str, node: Node) -> Any:
    if keyword in model.FLAGS:
        return flag_of(node)
    if keyword == "alternatives":
        return tuple(map(_way, node.items if isinstance(node, Items) else [node]))
    if keyword in ("env", "resources"):
        return _pairs(node)
    if keyword in model.REPEATABLE or (keyword == "each_line" and isinstance(node, Items)):
        return _texts(node)
    if keyword in _WITH_COMMAS:
        return ",".join(_texts(node))
    text = _text(node).strip()
    if "\n" in text:
        raise Refused("the value has several lines. Give one.")
    return os.path.expanduser(text) if keyword in _PATHS else text


def _way(node: Node) -> str | dict[str, Any]:
    if not isinstance(node, Table):
        return _text(node)
    entries = node.entries(_fold).items()
    return {k: None if is_null(value) else _shaped(k, value) for k, (_, value) in entries}


def _pairs(node: Node) -> tuple[str, ...]:
    """`NAME=VALUE` for each key of a mapping. A list may hold such texts, or mappings."""
    if isinstance(node, Items):
        return tuple(pair for item in node.items for pair in _pairs(item))
    if isinstance(node, Scalar):
        return (node.text,)
    given = {name: _text(value) for name, (_, value) in node.entries().items()}
    return tuple(f"{name}={value}" for name, value in values.pairs(given, "NAME: VALUE"))


def _texts(node: Node) -> tuple[str, ...]:
    return tuple(map(_text, node.items if isinstance(node, Items) else [node]))


def _text(node: Node) -> str:
    """YAML takes an unquoted `{task}` for a mapping with one empty key."""
    if isinstance(node, Table) and len(node.pairs) == 1:
        key, value = node.pairs[0]
        if key.text.isidentifier() and isinstance(value, Scalar) and not value.text:
            return f"{{{key.text}}}"
    return text_of(node)
