"""What makes two calls equal, for `executor(key=...)`. docs/keys.md has the rules."""

from collections.abc import Callable

from pilot.client.fingerprints.imported import ImportedCode
from pilot.client.fingerprints.walk import Walk


def version_of_modules() -> object:
    """Another object after each edit or reload, which may change any fingerprint."""
    return ImportedCode.current().version


def fingerprint(value: object, stand_in: Callable[[object], bytes | None]) -> bytes:
    """A digest that is equal in any process in which `value` means the same.

    `stand_in` gives the bytes that stand for one of pq's own objects, and None for any other.
    """
    return Walk(ImportedCode.current().digest, stand_in).digest(value)
