"""The digests in the table of keys. They must stay the same from one release to the next."""

import hashlib

from pilot.model.job import JobSpec, Template
from pilot.model.script import Script
from pilot.protocol import features
from pilot.server.store.writer import StoreWriter

_NOT_COMPARED = ("request", "template", "scratch_used", "begin", *features.CAPTURED)


def key_digest(writer: StoreWriter, template: Template, spec: JobSpec) -> bytes:
    """What a `--key` is compared by: the command, the folder and the options.

    What was captured is left out, as it differs from one login to the next, and so is `begin`.
    So is a script's body, unless it has no file. Defaults are left out, so that digests survive
    new options.
    """
    script = template.script
    script = Script("", script.body, 1) if script and not script.path else None
    template = template._replace(environment=b"", script=script, placeholders=False)
    parts = (template.request, template, spec._replace(check=True))
    chosen = [
        (name, value)
        for part in parts
        for name, value in part._asdict().items()
        if name not in _NOT_COMPARED and value != part._field_defaults.get(name)
    ]
    return hashlib.blake2b(writer.pack(chosen), digest_size=20).digest()
