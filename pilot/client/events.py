"""Reads the server's log of events, a page at a time."""

import time
from datetime import datetime, timezone
from typing import Any

from pilot.client.background import Absence
from pilot.client.channel import Channel
from pilot.model.errors import ServerUnavailable
from pilot.protocol.folder import Folder

_PATIENCE = 2.0
_LOOK_INTERVAL = 0.2


class EventFeed:
    """A cursor in the log. It has its own connection, as an answer may be delayed for seconds."""

    def __init__(self, folder: Folder, follow: bool) -> None:
        self._channel = Channel(folder, _PATIENCE)
        self._follow = follow
        self._cursor = 0
        self._begun = False
        self._absence = Absence()

    def read(self) -> list[dict[str, Any]] | None:
        """The next events, which may be none for now; None after the last."""
        try:
            page = self._channel.api.events(self._cursor, self._follow)
        except ServerUnavailable as error:
            if not (self._follow and self._begun):
                raise
            self._absence.note(error)
            time.sleep(_LOOK_INTERVAL)
            return []
        self._absence.end()
        self._begun, self._cursor = True, page["cursor"]
        if not page["rows"] and not self._follow:
            self._channel.close()
            return None
        return [_converted(event) for event in page["rows"]]


def _converted(event: dict[str, Any]) -> dict[str, Any]:
    found = {key: list(value) if type(value) is tuple else value for key, value in event.items()}
    return found | {"time": datetime.fromtimestamp(event["time"], timezone.utc)}
