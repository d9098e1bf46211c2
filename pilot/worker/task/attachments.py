"""Gives each packet of a client's to its attachment, and each new attachment to its run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pilot.protocol import interactive as talk
from pilot.protocol import wire
from pilot.protocol.rpc import Place
from pilot.protocol.schema import Malformed, read
from pilot.worker.io.log import log
from pilot.worker.task.attachment import Attachment
from pilot.worker.task.services import Services
from pilot.worker.task.terminal_node import TerminalNode
from pilot.worker.task.visit import Visit

_LOOK_INTERVAL = 0.05  # at a run that is starting or ending
_MOST_LOOKS = 1200
_REMEMBERED = 1000


class Attachments:
    def __init__(
        self,
        services: Services,
        send: Callable[..., object],
        running: Mapping[int, object],
        first_run_of_call: Callable[[int], int | None],
    ) -> None:
        """`running` has the nodes of the runs that are not calls."""
        self._services, self._send = services, send
        self._running, self._first_run_of_call = running, first_run_of_call
        self._attachments: dict[bytes, Attachment] = {}
        self._past: dict[bytes, None] = {}  # an `Open` that is sent again must start nothing

    def received(self, fields: tuple[Any, ...]) -> None:
        try:
            self._receive(*read(tuple[bytes, Place, bytes | None], fields))
        except Malformed as error:
            log(f"A client sent something unreadable: {error}.")

    def _receive(self, token: bytes, place: Place, packet: bytes | None) -> None:
        attachment = self._attachments.get(token)
        transmit = partial(self._send, wire.FROM_TASK, token)
        if packet is None:
            if attachment:
                attachment.hang_up()
        elif attachment:
            attachment.take(packet)
        elif token in self._past or not talk.is_first(packet):
            transmit(None)
        else:
            attachment = self._attachments[token] = Attachment(
                self._services, transmit, partial(self._open, place), partial(self._forget, token)
            )
            attachment.take(packet)

    def _open(self, place: Place, attachment: Attachment, asked: talk.Open, looks: int = 0) -> None:
        if attachment.has_ended:
            return
        node = self._running.get(place.run)
        run = place.run if node else self._first_run_of_call(place.run)
        if run is None:
            attachment.end(None)
        elif asked.is_own:
            if not (isinstance(node, TerminalNode) and node.attach(attachment, asked)):
                attachment.end(None)
        elif resources := self._services.visits.open_runs.get(run):
            Visit(self._services, resources, attachment).start(run, place, asked)
        elif looks < _MOST_LOOKS:
            again = partial(self._open, place, attachment, asked, looks + 1)
            self._services.loop.after(_LOOK_INTERVAL, again)
        else:
            stuck = f"The task is stuck in starting or ending on {place.host}"
            attachment.end(None, f"{stuck}. See `pq why {place.name}`.")

    def _forget(self, token: bytes) -> None:
        del self._attachments[token]
        self._past[token] = None
        if len(self._past) > _REMEMBERED:
            del self._past[next(iter(self._past))]
