"""A function is pickled once for many submits, but no change between them may be missed."""

import sys
import types

import cloudpickle
import pytest

from pilot.client import packing
from pilot.client.session import Session
from pilot.values import pickles

SCRIPT = """
import math
from os import getpid
FACTOR, PAIR = 2, (1, "a")
def helper(x=1, *, y=10): return x + y
def plain(n: int = 3): return (FACTOR * helper() * n, PAIR, math.floor(1.5), getpid() > 0)
TABLE, NESTED = [1], ([1],)
def with_list(): return TABLE[0]
def with_nested(): return NESTED[0][0]
def with_default(seen=[1]): return seen[0]
def later(): return globals().get("LATE") and LATE
class Settings: value = 1
def with_class(): return Settings.value
def enclosing():
    value = 1
    def inner(): return value
    return inner
closure = enclosing()
"""


@pytest.fixture
def packer(tmp_path):
    session = Session(tmp_path)
    session.folder.create()
    return packing.Packer(session, "calls")


@pytest.fixture
def script():
    names = {"__name__": "__main__"}
    exec(SCRIPT, names)
    return names


def test_an_unchanged_function_is_pickled_once(packer, script):
    for function in script["plain"], pickles.loads:
        packer.function(function)  # which may import something
        assert packer.function(function) is packer.function(function)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("plain", "FACTOR = 3"),
        ("plain", "FACTOR = 2.0"),
        ("plain", "PAIR = (True, 'a')"),
        ("plain", "del FACTOR"),
        ("plain", "def helper(): return 0"),
        ("plain", "helper.__code__ = (lambda x, *, y: 0).__code__"),
        ("plain", "helper.__defaults__ = (5,)"),
        ("plain", "helper.__kwdefaults__['y'] = 5"),
        ("plain", "helper.note = 1"),
        ("plain", "plain.__annotations__['n'] = float"),
        ("plain", "plain.__name__ = 'other'"),
        ("plain", "import cmath as math"),
        ("with_list", "TABLE[0] = 2"),
        ("with_nested", "NESTED[0][0] = 2"),
        ("with_default", "with_default.__defaults__[0][0] = 2"),
        ("later", "LATE = 2"),
        ("with_class", "Settings.value = 2"),
        ("closure", "closure.__closure__[0].cell_contents = 2"),
    ],
)
def test_any_change_is_in_the_next_pickle(packer, script, name, change):
    packer.function(script[name])
    before = packer.function(script[name]).body
    exec(change, script)
    assert packer.function(script[name]).body != before


def test_so_is_a_change_from_sending_by_name_to_sending_by_value(packer, monkeypatch):
    module = types.ModuleType("made_up")
    exec("def answer(): return 4711", vars(module))
    monkeypatch.setitem(sys.modules, "made_up", module)
    by_name = packer.function(module.answer).body
    cloudpickle.register_pickle_by_value(module)
    try:
        assert len(packer.function(module.answer).body) > 2 * len(by_name)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    assert packer.function(module.answer).body == by_name
