"""What makes two calls equal, for `executor(key=...)`. docs/keys.md has the rules."""

from collections.abc import Callable

from pilot.client.fingerprints.imported import ImportedCode
from pilot.client.fingerprints.walk import Walk


def fingerprint(value: object, stand_in: Callable[[object], bytes | None]) -> bytes:
    """A digest that is equal in any process in which `value` means the same.

    `stand_in` gives the bytes that stand for one of pq's own objects, and None for any other.
    In a `value` of the form `(function, args, kwargs)`, the order of `kwargs` does not count.
    """
    if type(value) is tuple and tuple(map(type, value[1:])) == (tuple, dict):
        function, arguments, keywords = value
        if all(type(name) is str for name in keywords):
            value = function, arguments, dict(sorted(keywords.items()))
    return Walk(ImportedCode.current().digest, stand_in).digest(value)
