"""From the keywords of `submit` to a `Template` and a `JobSpec`, with every check and default.

Keywords are the command's options with underscores. A value is text as typed on the command line
or the natural Python value, and None means not given. `pilot.client.submission` adds the I/O.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pilot.model import limits, placeholders, values
from pilot.model.changes import check_min_time, check_ranks
from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import JobSpec, TaskName, Template
from pilot.model.matching import Request
from pilot.model.units import PARTS, format_size

Options = Mapping[str, Any]
Parent = tuple[int, int | None]  # a job's id as in `JobSpec`, and one task's or None for all


def _entries(reader: str) -> Callable[[Any], tuple[str, ...]]:
    def read(source: Any) -> tuple[str, ...]:
        from pilot.model import entries

        return entries.lines(source) if reader == "lines" else entries.items(source)

    return read


def _begin(value: Any) -> float:
    from pilot.model import moments

    return moments.seconds_until(value)


def _alternatives(value: Any) -> tuple[dict[str, Any], ...]:
    from pilot.model import alternatives

    return alternatives.read(value, keyword_of)


TEMPLATE_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "alloc": values.names,
    "nodes": values.whole,
    "cpus": values.whole,
    "gpus": values.gpus,
    "mem": values.sizes,
    "resources": values.resources,
    "tags": values.tags,
    "not_tags": values.tags,
    "ranks_per_node": values.whole,
    "each_node": values.flag,
    "time": values.durations,
    "min_time": values.duration,
    "signal": values.signal_at,
    "grace": values.delay,
    "max_parallel": values.whole,
    "max_per_node": values.whole,
    "max_fails": values.count,
    "retries": values.count,
    "max_restarts": values.count,
    "priority": values.priority,
    "cwd": values.text,
    "env": values.variables,
    "clean_env": values.flag,
    "tmpdir": values.flag,
    "stdin": values.input_path,
    "stdout": values.output_path,
    "stderr": values.output_path,
    "alternatives": _alternatives,
}
JOB_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "array": values.array,
    "each_line": _entries("lines"),  # an `EntryFile`, a file's bytes, or the lines
    "from_json": _entries("items"),  # the same, or the items
    "after": tuple,  # of `Parent`
    "after_any": tuple,
    "after_each": tuple,
    "hold": values.flag,
    "begin": _begin,
    "notify": values.flag,
    "campaign": values.campaign,
    "name": values.label,
    "key": values.label,
    "no_check": values.flag,
}
_READERS = TEMPLATE_OPTIONS | JOB_OPTIONS
KEYWORDS = tuple(_READERS)
FLAGS = tuple(keyword for keyword, reader in _READERS.items() if reader is values.flag)
PARENT_OPTIONS = ("after", "after_any", "after_each")
REPEATABLE = ("resources", "tags", "not_tags", "env", "alternatives", *PARENT_OPTIONS)
ARRAY_OPTIONS = ("array", "each_line", "from_json")
_SINGULAR = {"resources": "resource", "tags": "tag", "not_tags": "not_tag", "alternatives": "or"}
_AS_IN_TEMPLATE = (
    *("env", "priority", "ranks_per_node", "each_node", "tmpdir", "stdout", "stderr"),
    *("retries", "max_restarts", "max_parallel", "max_per_node", "max_fails", "stdin", "grace"),
)


def spelled(keyword: str) -> str:
    """The option as on the command line, which is how messages name it."""
    return "--" + _SINGULAR.get(keyword, keyword).replace("_", "-")


def keyword_of(word: str) -> str | None:
    """The keyword that a key means: in any case, with - or _, in the singular or the plural."""
    stem = word.strip().lower().lstrip("-").replace("-", "_").removesuffix("s")
    found = (k for k in KEYWORDS if stem in (k.removesuffix("s"), _SINGULAR.get(k)))
    return next(found, "retries" if stem == "retry" else None)


def read_option(keyword: str, value: Any, file: str | None = None) -> Any:
    """One option's checked value. `file` is where it was read from, for messages."""
    if keyword not in _READERS:
        raise Refused(f"There is no option '{keyword}'.{did_you_mean(keyword, _READERS)}")
    try:
        return None if value is None else _READERS[keyword](value)
    except Refused as error:
        place = spelled(keyword) if file is None else f"{spelled(keyword)} {file}"
        raise Refused(f"{place}: {error}") from None


def _read(options: Options) -> dict[str, Any]:
    found = ((keyword, read_option(keyword, value)) for keyword, value in options.items())
    return {keyword: value for keyword, value in found if value is not None}


def make_template(options: Options, cwd: str, environment: bytes) -> Template:
    """A template from `TEMPLATE_OPTIONS`, and the submitter's folder and environment."""
    if options.get("alternatives") is not None:  # the others are then read once for each way
        options = {keyword: values.kept(value) for keyword, value in options.items()}
    given = _read(options)
    if given.get("max_fails") == 0:
        given["max_fails"] = 1  # "tolerate none" and "stop at the first" are the same wish
    texts = (given.get("cwd", ""), *(value for _, value in given.get("env", ())))
    has_placeholders = any(map(placeholders.PATTERN.search, texts))
    template = Template(
        _request(given),
        placeholders.absolute(cwd, given.get("cwd", ""), has_placeholders),
        environment,
        nodes_given="nodes" in given,
        signal=given["signal"][0] if "signal" in given else None,
        placeholders=has_placeholders,
        **{field: given[field] for field in _AS_IN_TEMPLATE if field in given},
    )
    if ways := given.get("alternatives"):
        others = (_other_way(options, way, number) for number, way in enumerate(ways, 1))
        template = template._replace(alternatives=tuple(others))
    size = len(environment) + sum(len(name) + len(value) + 2 for name, value in template.env)
    if size > limits.ENVIRONMENT_BYTES:
        raise Refused(
            f"The environment takes {format_size(size)}; the limit is "
            f"{format_size(limits.ENVIRONMENT_BYTES)}. Unset large variables, or use --clean-env."
        )
    return template


def _other_way(first: Options, changes: Options, number: int) -> Request:
    from pilot.model import alternatives

    try:
        given = _read(alternatives.changed(first, changes))
        if ("nodes" in given) != (first.get("nodes") is not None):
            raise Refused(
                "--nodes also decides how many ranks a task has, so give it for every way or none."
            )
        request = _request(given)
    except Refused as error:
        raise Refused(f"--or {alternatives.written(changes)}: {error}") from None
    return request._replace(alternative=number)


def _request(given: Options) -> Request:
    all_cpus = "nodes" in given and "cpus" not in given
    gpus = given.get("gpus", 0)
    ranks = given.get("ranks_per_node") or (1 if all_cpus else max(gpus // PARTS, 1))
    mem, time = given.get("mem", (0,)), given.get("time", (None,))
    request = Request(
        allocs=given.get("alloc", ()),
        nodes=given.get("nodes", 1),
        cpus=given.get("cpus", ranks),
        all_cpus=all_cpus,
        gpus=gpus,
        all_gpus=all_cpus and "gpus" not in given,
        mem=mem[0],
        resources=given.get("resources", ()),
        tags=given.get("tags", ()),
        not_tags=given.get("not_tags", ()),
        time=time[0],
        min_time=given.get("min_time"),
        signal_lead=given["signal"][1] if "signal" in given else 0.0,
        more_mem=mem[1:],
        more_time=time[1:],
    )
    check_ranks(request, given.get("ranks_per_node"))
    if both := set(request.tags) & set(request.not_tags):
        raise Refused(f"'{min(both)}' is given to both --tag and --not-tag. Remove one.")
    check_min_time(request)
    return request


def read_command(command: Iterable[Any]) -> tuple[str, ...]:
    if type(command) is not list and (
        isinstance(command, str | bytes | Mapping) or not isinstance(command, Iterable)
    ):
        raise Refused(
            f"The command {values.shown(command)} is not a list. No shell is involved: give "
            "['program', 'argument'], or ['sh', '-c', 'shell code']."
        )
    try:
        words = tuple(map(values.argument, command))
        size = len(" ".join(words).encode(errors="surrogateescape"))
    except Refused as error:
        raise Refused(f"In the command, {error}") from None
    except UnicodeError:
        raise Refused("The command holds a character that has no encoding. Remove it.") from None
    if not words or not words[0]:
        raise Refused("The command is empty. Give a program to run.")
    if size > limits.COMMAND_BYTES:
        raise Refused(
            f"The command takes {format_size(size)}; the limit is "
            f"{format_size(limits.COMMAND_BYTES)}. Pass the data in a file."
        )
    return words


def default_name(program: str) -> str:
    return (program.rpartition("/")[2] or program)[: limits.NAME_CHARACTERS]


def make_spec(template: int, command: tuple[str, ...], name: str, given: Options) -> JobSpec:
    """A job from `JOB_OPTIONS` that have been read. `name` is used unless they hold one."""
    if not given:
        return JobSpec(template, command, name)
    if ("array" in given) + ("each_line" in given) + ("from_json" in given) > 1:
        arrays = [spelled(word) for word in ARRAY_OPTIONS if word in given]
        raise Refused(f"{' and '.join(arrays)} each make an array. Give only one.")
    after, after_tasks = _jobs_and_tasks(given.get("after", ()))
    after_any, after_any_tasks = _jobs_and_tasks(given.get("after_any", ()))
    return JobSpec(
        template,
        command,
        given.get("name", name),
        given.get("array"),
        given.get("each_line") or given.get("from_json"),
        after,
        after_any,
        given.get("key"),
        not given.get("no_check"),
        after_each=_jobs_and_tasks(given.get("after_each", ()))[0],
        after_tasks=after_tasks,
        after_any_tasks=after_any_tasks,
        campaign=given.get("campaign"),
        hold=given.get("hold", False),
        begin=max(given.get("begin", 0.0), 0.0),
        notify=given.get("notify", False),
    )


def _jobs_and_tasks(parents: Sequence[Parent]) -> tuple[tuple[int, ...], tuple[TaskName, ...]]:
    jobs: list[int] = []
    tasks: list[TaskName] = []
    for job, task in parents:
        if task is None:
            jobs.append(job)
        else:
            tasks.append((job, task))
    return tuple(jobs), tuple(tasks)


def check_placeholders(template: Template, spec: JobSpec) -> None:
    if spec.entries is None and (template.placeholders or template.stdin):
        cwd = placeholders.given_folder(template.cwd) if template.placeholders else ""
        texts = {"--cwd": cwd, "--stdin": template.stdin or ""}
        for option, text in (*texts.items(), *(("--env", value) for _, value in template.env)):
            if "entry" in placeholders.PATTERN.findall(text):
                raise Refused(
                    f"{option}: {{entry}} has no value without --each-line or --from-json."
                )


def hints(spec: JobSpec) -> list[str]:
    """Notes on placeholders that will not be replaced, though the user may expect it."""
    variables = {"task": "PQ_TASK_ID", "entry": "PQ_ENTRY", "hostfile": "PQ_HOSTFILE"}
    found = {}
    for word in spec.command:
        for dollar, name in re.findall(r"(\$?)\{(task|entry|hostfile)\}", word):
            if dollar or re.search(r"\s", word):
                why = "it" if dollar else "an argument with white space"
                found[name] = (
                    f"{dollar}{{{name}}} stays as typed, since {why} may be shell code. "
                    f'Use "${variables[name]}" there.'
                )
            elif name == "entry" and spec.entries is None:
                found[name] = "{entry} has no value without --each-line or --from-json."
    return list(found.values())
