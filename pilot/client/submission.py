"""Gathers jobs into one `submit` call, adding what they need from this process and its files."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from pilot.client.channel import Channel
from pilot.client.environment import capture
from pilot.client.script import launcher
from pilot.model import options as model
from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.job import JobSpec, Template
from pilot.protocol.calls import Submitted


class Submission:
    """`add` jobs, then `send` them. Bad input is refused by `add`, before a server is started."""

    def __init__(self, channel: Channel) -> None:
        self.templates: list[Template] = []
        self.specs: list[JobSpec] = []
        self._channel = channel

    def add(self, command: Iterable[Any], options: model.Options) -> JobSpec:
        """`after` and `after_any` take ids and selectors; `each_line` and `from_json` paths."""
        words = model.read_command(command)
        shared = {k: v for k, v in options.items() if k not in model.JOB_OPTIONS}
        own = {k: v for k, v in options.items() if k in model.JOB_OPTIONS and v is not None}
        template = template_here(shared)
        for keyword in ("each_line", "from_json"):
            if isinstance(own.get(keyword), str | os.PathLike):
                own[keyword] = _read_file(keyword, own[keyword])
        for keyword in ("after", "after_any"):
            if keyword in own:
                own[keyword] = self._job_ids(own[keyword])
        started = (*launcher(words[0], template.cwd), *words[1:])
        spec = model.make_spec(len(self.templates), started, model.default_name(words[0]), own)
        self.templates.append(template)
        self.specs.append(spec)
        return spec

    def send(self) -> Submitted:
        """Starts a server if there is none. The nonce makes a resent call harmless."""
        nonce = os.urandom(16).hex()
        done: Submitted = self._channel.call(
            "submit", nonce, self.templates, self.specs, start=True
        )
        return done

    def _job_ids(self, jobs: Any) -> list[int]:
        ids = []
        for job in values.several(jobs):
            rows = self._channel.pages("jobs", (str(job),), (), start=True)
            ids += [row["id"] for row in rows]
        return ids


def template_here(options: model.Options) -> Template:
    """A template with this process's folder and environment."""
    try:
        here = os.getcwd()
    except OSError:
        raise Refused("The current folder no longer exists. Change to one that does.") from None
    clean = model.read_option("clean_env", options.get("clean_env"))
    return model.make_template(options, here, capture(os.environ, bool(clean)))


def _read_file(keyword: str, path: str | os.PathLike[str]) -> bytes:
    try:
        if path == "-":
            return sys.stdin.buffer.read()
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise Refused(f"{model.spelled(keyword)}: cannot read {path}: {cause}.") from None
