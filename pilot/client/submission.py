"""Gathers jobs into one `submit` RPC, adding what they need from this process and its files."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, BinaryIO, Protocol, cast

from pilot.client.environment import capture_own, default_campaign
from pilot.client.own_input import OwnInput, is_own
from pilot.client.scratch import ScratchFinder
from pilot.client.script import launcher
from pilot.hardware.limits import soft_limits, umask
from pilot.model import options as model
from pilot.model import placeholders, values
from pilot.model.errors import Refused
from pilot.model.job import JobSpec, Template
from pilot.protocol import rpc
from pilot.protocol.folder import Folder
from pilot.protocol.schema import shortened
from pilot.protocol.views import Submitted

_WORTH_SHARING = 1 << 18  # bytes of repeated environments


class Caller(Protocol):
    """A `Channel` or a `Session`."""

    folder: Folder

    @property
    def starting_api(self) -> rpc.Api: ...


class Submission:
    """`add` jobs, then `send` them. Bad input is refused by `add`, before a server is started.

    `common` holds the options of jobs that do not give their own. Whatever jobs may share is
    worked out once, since there may be 100,000 of them.
    """

    def __init__(self, caller: Caller, common: model.Options | None = None) -> None:
        self.templates: list[Template] = []
        self.specs: list[JobSpec] = []
        self.own_input = OwnInput()
        self.scratch = ScratchFinder()
        self._caller = caller
        self._keyed_files: list[tuple[int, bool]] = []  # the spec's index, and whether it is JSON
        self._common = {
            k: v if k in model.ARRAY_OPTIONS else values.kept(v) for k, v in (common or {}).items()
        }
        self._common_own = default_campaign() | self._read_own(self._common)
        self._environments: dict[bool, bytes] = {}
        self._template_indexes: dict[object, int] = {}
        self.programs: dict[tuple[str, str], tuple[tuple[str, ...], str]] = {}  # by name and cwd

    def add(self, command: Iterable[Any], options: model.Options) -> JobSpec:
        """`after` also takes jobs and selectors, and `each_line` and `from_json` take paths."""
        words = model.read_command(command)
        shared = options.keys() - model.JOB_OPTIONS.keys() if options else ()
        key = _frozen({k: options[k] for k in shared}) if shared else None
        index = self._template_indexes.get(key)
        if index is None:
            index = self._template_indexes[key] = self._index_of(self.template(options))
        own = self._common_own
        if len(options) > len(shared):
            own = own | self._read_own(options)
        template = self.templates[index]
        place = (
            words[0],
            first_folder(template.cwd, own) if template.placeholders else template.cwd,
        )
        if place not in self.programs:
            self.programs[place] = (launcher(*place), model.default_name(words[0]))
        start, name = self.programs[place]
        if unset := self.scratch.unset(template, words, place[1]):
            index = self._index_of(template._replace(scratch_used=unset))
        spec = model.make_spec(index, start + words[1:], name, own)
        model.check_placeholders(template, spec)
        if spec.key is not None and spec.entries:
            keyword = "from_json" if "from_json" in own else "each_line"
            source = options.get(keyword)
            source = self._common.get(keyword) if source is None else source
            if isinstance(source, str | bytes | os.PathLike):
                self._keyed_files.append((len(self.specs), keyword == "from_json"))
        self.specs.append(spec)
        return spec

    def new_part(self) -> "Submission":
        """A submission whose templates may be changed freely before it is `join`ed to this one."""
        part = Submission(self._caller, self._common)
        part.own_input = self.own_input
        return part

    def join(self, part: "Submission") -> None:
        self._keyed_files += [(len(self.specs) + n, is_json) for n, is_json in part._keyed_files]
        for spec in part.specs:
            self.specs.append(spec._replace(template=self._index_of(part.templates[spec.template])))

    def template(self, options: model.Options) -> Template:
        """With this process's folder and environment."""
        given = {**self._common, **options}
        given = {k: v for k, v in given.items() if k not in model.JOB_OPTIONS}
        try:
            here = os.getcwd()
        except OSError:
            raise Refused("The current folder no longer exists. Change to one that does.") from None
        clean = bool(model.read_option("clean_env", given.get("clean_env")))
        if clean not in self._environments:
            self._environments[clean] = capture_own(self._caller.folder.path, clean)
        template = model.make_template(given, here, self._environments[clean])
        if template.stdin and is_own(template.stdin):
            data = self.own_input.read("--stdin", template.stdin)
            template = template._replace(stdin=None, input=data)
        return template._replace(umask=umask(), limits=soft_limits())

    def unread_input_note(self, words: Sequence[str] = ()) -> str | None:
        """For the user, if the tasks of the command `words` seem to be left without their input."""
        if any(one.stdin or one.input is not None for one in self.templates):
            return None
        return self.own_input.unread_note(words)

    def send(self) -> Submitted:
        """Starts a server if there is none. The nonce makes a resent RPC harmless."""
        nonce = os.urandom(16).hex()
        try:
            return self._send_matching_old_keys(nonce)
        except MemoryError:
            raise Refused(
                "The submission does not fit in this process's memory. Send it in smaller pieces."
            ) from None

    def _send_matching_old_keys(self, nonce: str) -> Submitted:
        """Reading the entries as 0.1.0 did takes time, so it waits until a key is refused."""
        try:
            return self._send(nonce)
        except Refused as refusal:
            if not str(refusal).startswith("The key ") or not (older := self._older_entries()):
                raise
            try:
                return self._send(nonce, older)
            except Refused as error:
                # An older server names the request whose last argument it does not know.
                raise (refusal if "'submit'" in str(error) else error) from None

    def _older_entries(self) -> rpc.OlderEntries:
        from pilot.model.entries import as_first_release_read

        found = []
        for index, is_json in self._keyed_files:
            entries = cast(tuple[str, ...], self.specs[index].entries)
            if (older := as_first_release_read(entries, is_json)) != entries:
                found.append((index, older))
        return found

    def _send(self, nonce: str, *older: rpc.OlderEntries) -> Submitted:
        server, templates = self._caller.starting_api, self.templates
        specs = shortened(self.specs, JobSpec, JobSpec._fields.index("array"))
        indexes: dict[bytes, int] = {}
        chosen = [indexes.setdefault(each.environment, len(indexes)) for each in templates]
        saved = sum(len(each.environment) for each in templates) - sum(map(len, indexes))
        if saved > _WORTH_SHARING:
            bare = [each._replace(environment=b"") for each in templates]
            try:
                return server.submit_sharing(nonce, bare, specs, list(indexes), chosen, *older)
            except Refused as error:
                if "'submit_sharing'" not in str(error):  # as an older server names what it lacks
                    raise
        return server.submit(nonce, templates, specs, *older)

    def _index_of(self, template: Template) -> int:
        index = self._template_indexes.setdefault(template, len(self.templates))
        if index == len(self.templates):
            self.templates.append(template)
        return index

    def _read_own(self, options: model.Options) -> dict[str, Any]:
        own = {}
        for keyword, value in options.items():
            if keyword not in model.JOB_OPTIONS or value is None:
                continue
            if keyword in model.PARENT_OPTIONS:
                own[keyword] = self._read_parents(keyword, value)
                continue
            if keyword in ("each_line", "from_json") and isinstance(value, str | os.PathLike):
                cwd = options.get("cwd", self._common.get("cwd"))
                own[keyword] = self._read_entries(keyword, value, model.read_option("cwd", cwd))
            else:
                own[keyword] = model.read_option(keyword, value)
        return own

    @cached_property
    def _read_parents(self) -> Callable[[str, Any], tuple[model.Parent, ...]]:
        from pilot.client.parents import read_parents  # most submits have no parent

        return partial(read_parents, self._caller.starting_api)

    def _read_entries(self, keyword: str, path: str | os.PathLike[str], cwd: str | None) -> Any:
        from pilot.model.entry_file import EntryFile

        def exists(name: bytes) -> bool:
            return any(os.path.lexists(os.path.join(folder, name)) for folder in folders)

        def read(file: BinaryIO) -> Any:
            return model.read_option(keyword, EntryFile(file, exists), str(path))

        option, folders = model.spelled(keyword), {b"", os.fsencode(cwd or "")}
        if isinstance(path, str) and is_own(path):
            return self.own_input.read_with(option, path, read)
        try:
            with open(path, "rb") as file:
                return read(file)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise Refused(f"{option}: cannot read {path}: {cause}.") from None


def first_folder(cwd: str, given: model.Options) -> str:
    """The folder of a job's first task, from its `JOB_OPTIONS` as read."""
    entries = given.get("each_line") or given.get("from_json") or (None,)
    return placeholders.folder(cwd, given["array"][0][0] if "array" in given else 0, entries[0])


def _frozen(value: Any) -> object:
    """A hashable key for an option's value. It tells 1, 1.0 and True apart, as their texts do."""
    kind = type(value)
    if kind is str or kind is int:
        return value
    if kind is dict:
        return kind, *value, *map(_frozen, value.values())
    if kind is list or kind is tuple:
        return kind, *map(_frozen, value)
    if isinstance(value, Iterable):
        return object()  # may change, or be used up
    try:
        return kind, hash(value), value
    except TypeError:
        return object()
