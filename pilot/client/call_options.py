"""Reads the keywords of `executor` and of `options`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pilot.client import call_output, pickling
from pilot.client.environment import default_campaign
from pilot.client.keywords import CallOptions, ExecutorOptions, SubmitOptions
from pilot.client.session import Session
from pilot.client.submission import Submission
from pilot.model import options as model
from pilot.model import values
from pilot.model.errors import Refused, did_you_mean
from pilot.model.job import JobSpec, Template

_OF_CALLS = CallOptions.__optional_keys__
_OF_THE_EXECUTOR = ExecutorOptions.__optional_keys__ - _OF_CALLS
_OF_THE_JOB = _OF_CALLS & model.JOB_OPTIONS.keys()
_LIMITS = ("max_parallel", "max_per_node")


class Settings(NamedTuple):
    """What the calls of one job have in common."""

    template: Template
    spec: JobSpec
    shares_limits: bool


class Options:
    """An executor's own. The folder and the environment are read once, here."""

    def __init__(self, session: Session, given: model.Options) -> None:
        self.key: str | None = model.read_option("key", given.get("key"))
        self.shows_output = _flag("show_output", given.get("show_output"))
        self.initializer = _initializer(given.get("initializer"), given.get("initargs"))
        self.of_calls = checked({k: v for k, v in given.items() if k not in _OF_THE_EXECUTOR})
        self._submission = Submission(session)
        self._interpreter = pickling.this_interpreter()
        self._campaign = default_campaign()
        self._first = self._submission.template({"cwd": self.of_calls.get("cwd")})

    def settings(self, changes: model.Options) -> Settings:
        given = merged(self.of_calls, changes)
        interpreter = self._interpreter._replace(
            each_rank=_flag("each_rank", given.get("each_rank"))
        )
        given.pop("each_rank", None)
        template = self._submission.template(given)
        if template.placeholders:
            raise Refused(
                "Calls share their processes, so cwd and env cannot hold {task} or {entry}."
            )
        if self.shows_output:
            call_output.refuse_discarded_output(template)
        template = template._replace(
            cwd=template.cwd if "cwd" in changes else self._first.cwd,
            interpreter=interpreter,
            umask=self._first.umask,
            limits=self._first.limits,
        )
        own = {key: model.read_option(key, given.get(key)) for key in _OF_THE_JOB}
        spec = model.make_spec(0, (), "", self._campaign | {k: v for k, v in own.items() if v})
        has_limits = any(key in given for key in _LIMITS)
        is_unchanged = all(given.get(key) == self.of_calls.get(key) for key in _LIMITS)
        return Settings(template, spec, has_limits and is_unchanged)


def checked(given: model.Options) -> dict[str, Any]:
    """The options that are set, in a form that can be read again."""
    for keyword, value in given.items():
        if keyword == "max_workers":
            raise Refused("There is no option 'max_workers'. Use 'max_parallel', or no limit.")
        if keyword in _OF_CALLS:
            continue
        if keyword in _OF_THE_EXECUTOR and value is not None:
            raise Refused(f"'{keyword}' is for the whole executor. Give it to `executor`.")
        if keyword in SubmitOptions.__optional_keys__ and value is not None:
            raise Refused(f"An executor has no option '{keyword}'. It is for `submit` only.")
        if keyword not in _OF_THE_EXECUTOR | SubmitOptions.__optional_keys__:
            hint = did_you_mean(keyword, ExecutorOptions.__optional_keys__)
            raise Refused(f"There is no option '{keyword}'.{hint}")
    return {keyword: values.kept(value) for keyword, value in given.items() if value is not None}


def merged(first: model.Options, changes: model.Options) -> dict[str, Any]:
    """The changes win. Their `env` adds to the first."""
    both = {**first, **changes}
    if "env" in first and "env" in changes:
        each = (dict(model.read_option("env", one["env"])) for one in (first, changes))
        both["env"] = next(each) | next(each)
    return both


def _flag(keyword: str, value: object) -> bool:
    if not isinstance(value, bool | None):
        raise Refused(f"{keyword}: {value!r} is neither True nor False.")
    return bool(value)


def _initializer(
    function: object, arguments: object
) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    if function is None and not arguments:
        return None
    if not callable(function):
        raise Refused(f"initializer: {function!r} cannot be called.")
    if isinstance(arguments, str | bytes) or not isinstance(arguments, Iterable | None):
        raise Refused(f"initargs: {arguments!r} is not a tuple of arguments.")
    return function, tuple(arguments or ())
