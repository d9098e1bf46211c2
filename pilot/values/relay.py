"""The server's end of the way for values to and from hosts that lack its folder."""

from typing import Any

from pilot.model.errors import Refused


def receive(root: str, operation: Any) -> Any:
    raise Refused("Values cannot be relayed.")
