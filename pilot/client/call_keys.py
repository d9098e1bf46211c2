"""The identities by which the calls of an executor with a key find those of an earlier run."""

import hashlib
import threading
from collections import Counter
from weakref import WeakKeyDictionary

from pilot.client.future import Future
from pilot.client.identity import fingerprint
from pilot.client.packing import Value
from pilot.model.job import Template

_IDENTITY_BYTES = 20
_OF_VALUES: "WeakKeyDictionary[Value[object], bytes]" = WeakKeyDictionary()


class CallKeys:
    def __init__(self, key: str) -> None:
        self._key = key
        self._seen: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def of_options(self, template: Template, initializer: object) -> bytes:
        """Those count that can change a result. Where and for how long a call runs cannot."""
        assert template.interpreter
        request, ranks = template.request, None
        if template.interpreter.each_rank:
            ranks = request.nodes, template.ranks_per_node or (request.cpus, request.gpus)
        return digest((self._key, template.cwd, sorted(template.env), ranks, initializer))

    def next_identity(self, *parts: bytes) -> bytes:
        """Equal calls within one run are numbered, so that each of them runs."""
        call = hashlib.blake2b(b"".join(parts), digest_size=_IDENTITY_BYTES).digest()
        with self._lock:
            self._seen[call] += 1
            number = self._seen[call].to_bytes(8, "big")
        return hashlib.blake2b(call + number, digest_size=_IDENTITY_BYTES).digest()


def digest(value: object) -> bytes:
    return fingerprint(value, _stand_in)


def _stand_in(value: object) -> bytes | None:
    if isinstance(value, Future):
        return value._identity or f"task {value.task}".encode()
    if isinstance(value, Value):
        if value not in _OF_VALUES:
            _OF_VALUES[value] = digest(value._load())
        return _OF_VALUES[value]
    return None
