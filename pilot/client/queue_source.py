"""The text of a queue file, from its path or from a mapping that stands for one."""

import json
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from pilot.model.errors import Refused
from pilot.model.values import shown
from pilot.queuefile.source import read_queue_file


def text_and_path(source: object) -> tuple[str, str | None]:
    if isinstance(source, str | os.PathLike):
        path = os.path.abspath(os.path.expanduser(source))
        return read_queue_file(path), path
    if not isinstance(source, Mapping):
        raise Refused(f"{shown(source)} is neither a path nor a mapping like {{'queues': {{}}}}.")
    try:
        return json.dumps(source, indent=2, ensure_ascii=False, default=_plain), None
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"The mapping cannot stand for a queue file: {error}.") from None


def _plain(value: Any) -> object:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    if hasattr(value, "__float__"):
        return str(value)
    raise TypeError(f"{shown(value)} is neither text, a number, a list nor a mapping")
