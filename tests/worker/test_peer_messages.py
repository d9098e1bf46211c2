"""Workers of different releases can share a multi-node task, so these frames never change."""

import typing

import pytest

from pilot.protocol import wire
from pilot.protocol.schema import Malformed
from pilot.worker.io import peer_messages as peer

# Each message, and the bytes that release 547b176 sends for it.
FRAMES = [
    (peer.Join(run=7), b"\x93\x01\xa4join\x07"),
    (peer.Start(port=20000, share_lines=("a|", "b|")), b"\x94\x01\xa5start\xcdN \x92\xa2a|\xa2b|"),
    (
        peer.Launch(process=1, code="true", environment={b"A": b"1"}, cwd="/w", agent="/a"),
        b"\x97\x01\xa6launch\x01\xa4true\x81\xc4\x01A\xc4\x011\xa2/w\xa2/a",
    ),
    (peer.Credit(size=3), b"\x93\x01\xa6credit\x03"),
    (peer.Dismiss(), b"\x92\x01\xa7dismiss"),
    (peer.Joined(share_line="b|"), b"\x93\x01\xa6joined\xa2b|"),
    (peer.Heartbeat(), b"\x92\x01\xa9heartbeat"),
    (peer.Output(stream=1, data=b"hi"), b"\x94\x01\xa6output\x01\xc4\x02hi"),
    (peer.Exited(process=2, status=-9), b"\x94\x01\xa6exited\x02\xf7"),
    (peer.Trouble(reason="memory", message="1G"), b"\x94\x01\xa7trouble\xa6memory\xa21G"),
    (peer.Trouble(reason="killed", message=None), b"\x94\x01\xa7trouble\xa6killed\xc0"),
    (peer.Ending(), b"\x92\x01\xa6ending"),
    (peer.Done(cpu_time=1.5, peak_mem=4), b"\x94\x01\xa4done\xcb?\xf8\x00\x00\x00\x00\x00\x00\x04"),
]


@pytest.mark.parametrize(("message", "frame"), FRAMES, ids=lambda value: type(value).__name__)
def test_a_frame_is_that_of_the_first_release(message, frame):
    assert wire.encode(peer.code_of(message), *message) == frame
    read = peer.read_message(*wire.decode(frame))
    assert (type(read), read) == (type(message), message)


def test_every_kind_is_pinned():
    assert {type(message) for message, _ in FRAMES} == set(typing.get_args(peer.Message))


def test_what_a_later_release_adds_is_ignored():
    assert peer.read_message("checkpoint", (1, 2)) is None
    for message, frame in FRAMES:
        code, fields = wire.decode(frame)
        assert peer.read_message(code, (*fields, "more", 1)) == message


@pytest.mark.parametrize(
    ("code", "fields"),
    [("exited", (1,)), ("output", (0, "text")), ("launch", (1, "true", {b"A": 1}, "/", "agent"))],
)
def test_a_known_kind_of_the_wrong_shape_is_refused(code, fields):
    with pytest.raises(Malformed):
        peer.read_message(code, fields)
