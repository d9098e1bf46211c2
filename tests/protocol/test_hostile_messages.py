"""Any bytes give a value or a clear error, and cost the server nothing."""

import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilot.model.job import JobSpec, Template
from pilot.model.matching import Request
from pilot.protocol import messages as m
from pilot.protocol import wire
from pilot.protocol.schema import Malformed, read
from pilot.server.api.handlers import METHODS
from tests.simulation.user import User, world_with

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 5),
    st.sampled_from([-(2**63), 2**31, 2**53, 2**63 - 1, 2**64 - 1]),
    st.floats(),
    st.sampled_from(["", "1", "1-9", "all", "last", "cpu", "cpu.1", "\udc80", "a\0b", "²", "x.²"]),
    st.text(max_size=4),
    st.binary(max_size=4),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=8)

_ENDED = m.Ended(1, exit_code=0)
_PROFILE = m.Profile("stranger", "far", 1, 2, ("0",), 64, (("licence", 1),), ("tag",))
_TEMPLATE = Template(Request(resources=(("licence", 1),), time=5.0), "/", max_parallel=2)
_CALLS = {
    "submit": ["nonce", [_TEMPLATE], [JobSpec(0, ("x",), "job0", ((0, 3, 1),), after=(1,))]],
    "extend": [1, 0, [b"call"]],
    "add_calls": [[[1, 1, [b"call"]]]],
    "find_calls": [[b"identity"], [_TEMPLATE.request]],
    "call_results": [[[1, 0]]],
    "take_leases": [["a1"]],
    "end_leases": [["a1"], True],
    "watch": [["1"]],
    "watch_calls": [1, [0]],
    "jobs": [["all"], ["waiting"], 0],
    "tasks": ["1", 0, [], 0],
    "why": ["1", 0],
    "cancel": [[["1", 0]]],
    "withdraw": [1, [0]],
    "modify": ["1", ["cpu"], 1, 5.0],
    "events": [0, False],
    "stop_workers": [[1]],
    "load_queues": ["queues: {}", None],
    **{name: ["cpu"] for name in ("pause_queue", "check_queue", "retry", "output")},
    "test_queue": ["cpu", 1, 0],
    **{name: ["cpu.1"] for name in ("cancel_allocations", "allocation_logs", "tested_allocation")},
}
SOUND_FRAMES = [
    (1, wire.LINK, *m.Frame(1, 0, [m.Hello(_PROFILE, 9.0, (7,), (_ENDED,)), _ENDED]).fields()),
    *((1, wire.RPC, 1, method, arguments) for method, arguments in _CALLS.items()),
]


def _places(value, path=()):
    yield path
    for index, item in enumerate(value) if isinstance(value, list | tuple) else ():
        yield from _places(item, (*path, index))


def _replaced(value, path, new):
    if not path:
        return new
    return [_replaced(v, path[1:], new) if n == path[0] else v for n, v in enumerate(value)]


@st.composite
def damaged_frames(draw):
    frame = draw(st.sampled_from(SOUND_FRAMES + SOUND_FRAMES[:2] * 8))
    for _ in range(draw(st.integers(1, 2))):
        frame = _replaced(frame, draw(st.sampled_from(list(_places(frame)))), draw(VALUES))
    return wire.pack(frame)


CALLS = st.builds(
    lambda method, arguments: wire.encode(wire.RPC, 1, method, arguments),
    st.sampled_from(sorted(METHODS.keys() - {"stop", "leave"})),
    st.lists(VALUES, max_size=4),
)


@settings(max_examples=500)
@given(st.one_of(st.binary(max_size=40), damaged_frames()))
def test_the_decoder_gives_a_value_or_its_own_error(data):
    with contextlib.suppress(Malformed, wire.Incompatible):
        kind, fields = wire.decode(data)
        assert isinstance(kind, str)
        frame = m.read_frame(fields)
        assert m.read_frame(wire.unpack(wire.pack(frame.fields()))) == frame


def test_deep_nesting_is_malformed():
    for depth in (500, 100_000):
        with contextlib.suppress(Malformed):
            m.read_frame(wire.decode(b"\x95\x01\xa4link\x01\x00" + b"\x91" * depth + b"\x00")[1])
            raise AssertionError(f"a depth of {depth} was accepted")


@settings(max_examples=300)
@given(st.lists(st.one_of(damaged_frames(), damaged_frames(), CALLS), min_size=5, max_size=10))
def test_the_server_never_faults(frames):
    world = world_with(
        "queues: {cpu: {backend: slurm, cpus: 4, walltime: 1h, resources: {licence: 1}}}"
    )
    world.server.log = world.referee.bought = lambda _: None
    User(world).submit(tasks=3)
    machine = world.server.machine
    for data in frames:
        machine.received(b"stranger", data, world.now)  # a fault would be raised here
        world.now += 0.5
        machine.end_turn(world.now)
    world.server.crash()
    world.server.start()
    assert world.server.call("jobs", ["1-1"], (), 0)["cursor"] is None
    assert world.server.call("status")["jobs"]["finished"] == 0


@pytest.mark.parametrize("bad", [{"run": 2**63}, {"duration": math.nan}, {"age": -math.inf}])
def test_numbers_are_checked_in_a_report_of_a_familiar_shape(bad):
    assert read(m.Ended, tuple(_ENDED)) == read(m.Ended, tuple(_ENDED)) == _ENDED
    with pytest.raises(Malformed):
        read(m.Ended, tuple(_ENDED._replace(**bad)))
