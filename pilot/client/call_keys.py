"""The identities by which the calls of an executor with a key find those of an earlier run."""

import hashlib
import threading
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from pilot.client import sent_classes
from pilot.client.fingerprints.libraries import DERIVED
from pilot.client.future import Future
from pilot.client.identity import fingerprint, version_of_modules
from pilot.client.packing import Value
from pilot.model.job import Template

_IDENTITY_BYTES = 20
_WITHOUT_EFFECT = DERIVED | {"__doc__"}  # that of a dataclass may hold addresses
_OF_VALUES: "WeakKeyDictionary[Value[object], tuple[object, bytes]]" = WeakKeyDictionary()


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
        version, known = version_of_modules(), _OF_VALUES.get(value)
        if known is None or known[0] is not version:
            known = _OF_VALUES[value] = version, _of_put(value)
        return known[1]
    return None


def _of_put(value: Value[object]) -> bytes:
    """It carries the script's classes as they were then, which this program's may no longer be."""
    carried = []

    def define(kind: type, state: Any, is_nested: bool) -> None:
        sent_classes.define(kind, state, is_nested)
        carried.append({n: each for n, each in state[0].items() if n not in _WITHOUT_EFFECT})

    return digest((value._load(define), carried))
