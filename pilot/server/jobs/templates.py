"""Keeps each template and each environment once, in the store and in memory."""

import hashlib
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from pilot.model.job import Template
from pilot.server.entities.job import Job, SharedEnvironment, SharedTemplate
from pilot.server.store.reader import StoreReader
from pilot.server.store.writer import StoreWriter

T = TypeVar("T")


class Templates:
    def __init__(self, writer: StoreWriter, reader: StoreReader) -> None:
        self._writer = writer
        self._reader = reader
        self._last_template: int = reader.meta("last_template", 0)
        self._latest = 0  # the id of the template that was shared last
        self._last_environment = reader.last_environment()
        self._templates: WeakValueDictionary[int, SharedTemplate] = WeakValueDictionary()
        self._environments: WeakValueDictionary[int, SharedEnvironment] = WeakValueDictionary()
        self._by_value: WeakValueDictionary[bytes, SharedEnvironment] = WeakValueDictionary()

    def share(self, template: Template) -> SharedTemplate:
        """Stores it, unless it is stored already."""
        latest = self._templates.get(self._latest)
        if latest and latest.value == template:  # as when a loop submits
            return latest
        environment = self._share_environment(template.environment)
        body = self._writer.pack(template._replace(environment=b""))
        digest = _digest(environment.digest + body)
        number = self._reader.template_with(digest)
        if number is None:
            number = self._last_template = self._last_template + 1
            self._writer.put_meta("last_template", number)
            self._writer.put_template(number, digest, body, environment.id)
        shared = self._templates.get(number)
        if shared is None:
            shared = self._templates[number] = SharedTemplate(number, template, environment)
        self._latest = number
        return shared

    def load(self, number: int) -> SharedTemplate:
        shared = self._templates.get(number)
        if shared is None:
            template, environment = self._reader.template(number)
            shared = SharedTemplate(number, template, self._load_environment(environment))
            self._templates[number] = shared
        return shared

    def is_stored(self, template: SharedTemplate) -> bool:
        """One that no job has may be dropped between two slices."""
        return template.id in self._templates

    def dropped(self, table: str, ids: list[int]) -> None:
        for number in ids:
            (self._templates if table == "templates" else self._environments).pop(number, None)

    def _share_environment(self, value: bytes) -> SharedEnvironment:
        known = self._by_value.get(value)
        if known and known.id in self._environments:
            return known
        digest = _digest(value)
        number = self._reader.environment_with(digest)
        if number is None:
            number = self._last_environment = self._last_environment + 1
            self._writer.put_environment(number, digest, value)
        return self._remember(SharedEnvironment(number, digest, value))

    def _load_environment(self, number: int) -> SharedEnvironment:
        known = self._environments.get(number)
        return known or self._remember(SharedEnvironment(number, *self._reader.environment(number)))

    def _remember(self, environment: SharedEnvironment) -> SharedEnvironment:
        self._environments[environment.id] = self._by_value[environment.value] = environment
        return environment


class TemplateChanger:
    """Makes changed templates. It remembers the last, as jobs in a row mostly share theirs."""

    def __init__(self, templates: Templates) -> None:
        self._templates = templates
        self._last: tuple[object, SharedTemplate] | None = None
        self._units = 0

    def share(self, job: Job, change: Callable[[Template, T], Template], how: T) -> SharedTemplate:
        key = (job.template, how)
        if not (self._last and self._last[0] == key and self._templates.is_stored(self._last[1])):
            self._last = key, self._templates.share(change(job.template.value, how))
            self._units = self._last[1].units
        return self._last[1]

    def take_units(self) -> int:
        units, self._units = self._units, 0
        return units


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=20).digest()
