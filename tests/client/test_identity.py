"""What makes two calls equal. Programs run in processes of their own, as when one is run again."""

import collections
import datetime
import decimal
import functools
import importlib
import json
import os
import pickle
import random
import re
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest

from pilot.client.fingerprints import bytecode, source, walk
from pilot.client.identity import fingerprint
from tests.support import until


def of(value):
    return fingerprint(value, lambda _: None)


def test_values_that_a_function_can_tell_apart_differ():
    row, point = [0], collections.namedtuple("Point", "x")
    values = [
        *(None, 0, False, 0.0, -0.0, 1, 1.0, True, 1 + 0j, "1", b"1", bytearray(b"1"), 2**100),
        *("\udc80", "", b"", (), [], {}, set(), frozenset(), (1,), [1], {1}, {1.0}, {(1,)}),
        *([[], []], [[[]]], ["a", "b"], ["ab"], [b"a", b"b"], [b"ab", b""], point(1)),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}, collections.OrderedDict(a=1, b=2)),
        *([row, row], [[0], [0]], [(row,), (row,)], [([0],), ([0],)]),
        *([0] * 20, [0.0] * 20, [False] * 20, [(0,)] * 20, [(0.0,)] * 20, (0,) * 20),
        *(collections.defaultdict(list), collections.defaultdict(set), collections.deque([1])),
        *(Path("a"), Path("b"), re.compile("a"), re.compile("a", re.I), range(3), slice(3)),
        *(decimal.Decimal("1.0"), decimal.Decimal("1.00"), datetime.date(2020, 1, 1)),
        *(random.Random(1), random.Random(2), random.Random(1).random, random.random),
        *(min, max, int, float, "a".join, "b".join, str.join, os, sys, list[int], list[str]),
        *(functools.partial(pow, 2), functools.partial(pow, 3), functools.partial(pow, exp=2)),
        *(memoryview(b"abcd"), memoryview(b"abcd")[::2], memoryview(b"abcd").cast("I")),
        *(ValueError("a"), ValueError("b"), types.SimpleNamespace(a=1), types.SimpleNamespace(a=2)),
    ]
    digests = {}
    for value in values:
        assert digests.setdefault(of(value), value) is value


@pytest.mark.parametrize(
    "make",
    [
        lambda: "".join(["a", "b"]),
        lambda: tuple(range(3)),
        lambda: bytes(range(9)),
        lambda: Path("a"),
        lambda: frozenset(range(3)),
        lambda: datetime.datetime(2020, 1, 1),
    ],
)
@pytest.mark.parametrize("count", [2, 20])
def test_a_constant_counts_like_its_copy(make, count):
    shared = []
    copies = [make() for _ in range(count)]
    assert of([[make()] * count, shared, shared]) == of([copies, shared, shared])


def test_the_order_of_a_partials_keywords_does_not_count_but_that_of_a_dict_does():
    one, other = {"a": 1, "b": 2}, {"b": 2, "a": 1}
    assert of(functools.partial(print, **one)) == of(functools.partial(print, **other))
    assert of(functools.partial(print, one)) != of(functools.partial(print, other))


def test_a_stand_in_takes_the_place_of_its_object_at_any_depth():
    def named(name):
        lock = threading.Lock()
        return fingerprint([{"a": {lock}}], lambda each: name if each is lock else None)

    assert named(b"a") == named(b"a") != named(b"b")


def test_cycles_deep_nesting_and_dense_graphs():
    def nested(end):
        value = [end]
        value.append(value)
        for _ in range(5000):
            value = [{"a": (value,)}]
        return value

    def doubled(end):
        value = ([end],)
        for _ in range(100):
            value = value, value
        return value

    class Node:
        pass

    def graph(end):
        nodes = [Node() for _ in range(12)]
        for number, node in enumerate(nodes):
            node.number, node.neighbours = number or end, set(nodes)
        return set(nodes)

    for make in (nested, doubled, graph):
        assert of(make(-1)) == of(make(-1)) != of(make(-2))


def test_an_object_that_makes_new_parts_for_ever_is_refused(monkeypatch):
    class Endless:
        def __reduce__(self):
            return print, (Endless(),)

    monkeypatch.setattr(walk, "_DEEPEST", 100)
    with pytest.raises(RecursionError, match="nested without end"):
        of(Endless())


def test_arrays():
    table = np.arange(12.0).reshape(3, 4)
    arrays = [
        *(table, table.T, table.T.copy(), table.reshape(4, 3), table.view("i8"), table[:, ::2]),
        *(table[:, 1::2], table.astype(object), table.astype(str), table.view("M8[s]"), table[:0]),
        *(np.array(1.0), np.float64(1), 1.0, np.ma.array(table), np.ma.masked_less(table, 1)),
        *(np.longdouble([1]), np.longdouble([2]), np.rec.array([(1, 2)]), np.rec.array([(1, 3)])),
        *(np.random.default_rng(1), np.random.default_rng(2)),
    ]
    assert len(set(map(of, arrays))) == len(arrays)
    assert of(table[:, ::2]) == of(table[:, ::2].copy())
    assert of([table, table + 1]) == of([pickle.loads(pickle.dumps(table)), table + 1])


def test_the_gaps_in_an_arrays_records_do_not_count():
    def records(filler):
        kind = np.dtype([("a", "i1"), ("b", "f8")], align=True)
        array = np.full(32, filler, "u1").view(kind)
        array["a"], array["b"] = 1, 2
        return array

    assert of(records(0)) == of(records(255))


def test_large_buffers_are_not_copied():
    values = [bytes(8 << 20), bytearray(8 << 20), np.ones(1 << 20), np.ones(1 << 21)[::2]] * 3
    of(values)
    tracemalloc.start()
    try:
        of((print, tuple(values), {}))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


# Programs, and edits to them.

CODE = """
import collections, dataclasses, enum, functools, logging, re, threading, typing
from abc import ABC, abstractmethod
from pathlib import Path
from random import random

log = logging.getLogger("science")
PATTERN = re.compile("a+")
SCALE = 101
NAMES = {"alpha", "beta", "gamma", "delta"}
FOLDER = Path("/data/102")
Point = collections.namedtuple("Point", "x y103")
T = typing.TypeVar("T")
UNUSED = 901

class Colour(enum.Flag):
    RED = 1
    BLUE = 128

@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float = 104.0
    tags: frozenset = frozenset(("a", "b", "c"))
    act: typing.Callable = lambda x: x + 105

class Base(ABC, typing.Generic[T]):
    limit = 106
    @abstractmethod
    def run(self): ...
    @property
    def size(self): return 107
    @staticmethod
    def fixed(): return 108
    @classmethod
    def make(cls): return cls(109)

class Solver(Base[int]):
    def __init__(self, n): super().__init__(); self.n = n
    def run(self): return helper(self.n) + 110

def timed(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args) + 111
    return wrapper

@timed
def helper(n, step=112, *, bias=113): return odd(n) + 114

def even(n): return n == 0 or odd(n - 1) or 115
def odd(n): return n != 0 and even(n - 1)
def unused(): return 902

@functools.lru_cache(maxsize=None)
def cached(n): return n + 116

@functools.singledispatch
def shown(value): return 117
@shown.register(int)
def _(value): return 118

def adder(n): return lambda x: x + n
add = adder(119)
bound = Solver(120).run
halved = functools.partial(pow, 121)
REGISTRY = {}
def register(function): REGISTRY[function.__name__] = function
@register
def plugin(): return 122

def f(x):
    from lazy import late
    log.info("%s", x in {"p", "q", "r"})
    parts = [SCALE for _ in NAMES], PATTERN, FOLDER, Point, Colour.RED, Settings(), random()
    return parts, Solver.make(), cached(1), shown(x), add, bound, halved, REGISTRY[x], late, 123
"""
OTHERS = {
    "lazy.py": "import kit.deep\ndef late(): return kit.deep.value() + 124\ndef early(): pass\n",
    "kit/__init__.py": "",
    "kit/deep.py": "from . import deeper\ndef value(): return deeper.VALUE\n",
    "kit/deeper.py": "VALUE = 125\n",
}
COUNTED = [*range(101, 126), 128]

# It loads each version into a child, which is much quicker than starting Python for each.
RUNNER = """
import json, os, sys, traceback
from pilot.client.identity import fingerprint
for script in json.loads(sys.argv[1]):
    if os.fork():
        assert os.wait()[1] == 0
        continue
    os.chdir(os.path.dirname(script))
    sys.path.insert(0, os.getcwd())
    exec(compile(open(script).read(), script, "exec"))
    print(fingerprint(call, lambda _: None).hex(), flush=True)
    os._exit(0)
"""


@pytest.fixture
def digests(tmp_path):
    """Of the global `call` in each program's last file."""
    folders = (tmp_path / str(number) for number in range(1000))

    def run(*programs, seed=0):
        scripts = []
        for files, folder in zip(programs, folders, strict=False):
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(textwrap.dedent(text))
            scripts.append(str(folder / name))
        command = [sys.executable, "-B", "-c", RUNNER, json.dumps(scripts)]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output(command, env=env, text=True).split()

    return run


def program(place, edit=lambda text: text, before=""):
    call = "call = f, ({Colour.RED, Colour.BLUE, Settings(), ('a', Settings(2))},), {}"
    if place == "script":
        files = {"run.py": f"{CODE}\n{before}\n{call}"}
    else:
        start = "import model\nfrom model import Colour, Settings, Solver, cached, shown, random"
        script = f"{start}\n{before}\ndef f(x): return model.f(x)\n{call}"
        files = {"model.py": CODE, "run.py": script}
    return {name: edit(text) for name, text in (OTHERS | files).items()}


def replaced(old, new):
    return lambda text: text.replace(str(old), str(new))


def moved(text):
    for line in ("def odd(n): return n != 0 and even(n - 1)\n", "def early(): pass\n"):
        text = line + text.replace(line, "") if line in text else text
    return "# A comment.\n\n" + text.replace("\n    def ", "\n\n    # Another.\n    def ")


@pytest.mark.parametrize("place", ["script", "module"])
def test_a_program_matches_itself_whatever_does_not_reach_the_call(digests, place):
    used = """
import copy, lazy, pickle, cloudpickle
cached(5), shown(1.5), random(), Colour.RED | Colour.BLUE, ~Colour.RED, copy.copy(Solver(1))
isinstance(1, Solver), Solver.__annotations__, cloudpickle.dumps((Settings(), Solver))
"""
    found = digests(program(place), seed=1) + digests(
        program(place),
        program(place, moved),
        program(place, replaced(901, 0)),
        program(place, replaced(902, 0)),
        program(place, replaced("import collections,", "import collections, math,")),
        program(place, before=used),
        seed=2,
    )
    assert found == found[:1] * 7


@pytest.mark.parametrize("place", ["script", "module"])
def test_each_edit_that_the_call_reaches_counts(digests, place):
    edits = [replaced(number, 256) for number in COUNTED]
    edits += [replaced("a+", "b+"), replaced("gamma", "zeta"), replaced("n - 1", "n + 1")]
    original, *edited = digests(program(place), *(program(place, edit) for edit in edits))
    assert len(edited) == len(edits)
    assert [number for number, digest in enumerate(edited) if digest == original] == []


def with_model(model, script="", **others):
    files = {name.replace("__", "/", 1) + ".py": text for name, text in others.items()}
    return files | {"model.py": model, "run.py": f"import model\n{script}\ncall = model.f"}


def test_what_the_program_does_to_an_imported_module_does_not_count(digests):
    model = """
        import collections, random, sqlite3, threading, time
        began = time.time()
        lock, database, rng = threading.Lock(), sqlite3.connect(":memory:"), random.Random()
        log_file = open("log", "a")
        cache, counts, calls, loaded = {}, collections.Counter(), 0, None
        def f(x):
            global calls, loaded, late
            with lock:
                calls += 1
                counts[x] += 1
                loaded = late = cache[x] = rng.random(), late if calls > 9 else 0
            print(database, began, file=log_file, flush=True)
        if __name__ == "__main__":
            f(0)
    """
    fresh, used = digests(with_model(model), with_model(model, "model.f(1)"))
    assert fresh == used


# In each, X is changed.
REACHED = {
    "a default that the program overwrites": with_model("N = X\ndef f(): N", "model.N = 5"),
    "a function that it replaces": with_model("def g(): return X\ndef f(): g()", "model.g = min"),
    "a setting": with_model("import decimal\ndecimal.getcontext().prec = X\ndef f(): pass"),
    "another module's setting": with_model(
        "import setup\ndef f(): pass", setup="import os\nos.environ['N'] = 'X'"
    ),
    "a seed": with_model("import random\nS = X\nrng = random.Random(S)\ndef f(): rng"),
    "a file read by the import": with_model("N = open('n.py').read()\ndef f(): N", n="X"),
    "the same, by a function": with_model(
        "N = None\ndef load():\n global N\n N = open('n.py').read()\nok = load()\ndef f(): N", n="X"
    ),
    "the same, in a class": with_model("class C:\n n = open('n.py').read()\ndef f(): C.n", n="X"),
    "a plugin": with_model(
        "ALL = {}\ndef add(g): ALL[1] = g; return g\ndef f(): ALL\nimport plug",
        plug="from model import add as put\n@put\ndef g(): return X",
    ),
    "a subclass that registers itself": with_model(
        "class A:\n all = []\n def __init_subclass__(c): A.all.append(c)\n"
        "class B(A):\n n = X\ndef f(): A.all"
    ),
    "any subclass": with_model("class A: pass\nclass B(A): n = X\ndef f(): A.__subclasses__()"),
    "globals()": with_model("def g(): return X\ndef f(name): globals()[name]()"),
    "getattr": with_model("import b\ndef f(name): getattr(b, name)", b="def g(): return X"),
    "a star": with_model("from b import *\ndef f(): g()", b="def g(): return X"),
    "a package's member": with_model(
        "import p.q\ndef f(): p.q.g()", p__q="from .r import g", p__r="def g(): return X"
    ),
    "a late import from a namespace": with_model(
        "def f():\n from p import q", p__q="def g():\n from . import r", p__r="N = X"
    ),
    "import_module": with_model("import importlib\ndef f(): importlib.import_module('b')", b="N=X"),
    "a fallback": with_model(
        "try:\n from absent import g\nexcept ImportError:\n from b import g\ndef f(): g()",
        b="def g(): return X",
    ),
    "a module's __getattr__": with_model(
        "import b\ndef f(): b.n", b="def __getattr__(n): return X"
    ),
    "a very long formula": with_model(f"import b\ndef f(x): return b.n{' + x' * 1500}", b="n = X"),
    "a module sent by value": with_model(
        "N = 0\ndef f(): N",
        "import cloudpickle\ncloudpickle.register_pickle_by_value(model)\nmodel.N = X",
    ),
    "a closure, which takes its globals along": with_model(
        "N = 0\ndef make(): return lambda: N", "model.N = X\nmodel.f = model.make()"
    ),
}


def test_indirect_ways_to_reach_a_change(digests):
    versions = [
        {name: text.replace("X", number) for name, text in files.items()}
        for files in REACHED.values()
        for number in "112"
    ]
    found = iter(digests(*versions))
    results = {name: (next(found), next(found), next(found)) for name in REACHED}
    assert [name for name, (one, same, other) in results.items() if not one == same != other] == []


def test_a_library_counts_by_name_unless_it_was_installed_from_a_folder(digests, tmp_path):
    def installed(number, origin):
        return {
            "site-packages/thing/__init__.py": f"def f(): return {number}",
            "site-packages/thing-1.dist-info/RECORD": "thing/__init__.py,,",
            "site-packages/thing-1.dist-info/direct_url.json": json.dumps(
                {"url": origin.as_uri(), "dir_info": {}}
            ),
            "run.py": "sys.path.append('site-packages')\nfrom thing import f as call",
        }

    origins = tmp_path / "built-elsewhere", tmp_path
    found = digests(*(installed(number, origin) for origin in origins for number in (1, 2)))
    assert found[0] == found[1]
    assert found[2] != found[3]


# Within one process.


@pytest.fixture
def write_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (tmp_path / "keyed_model.py").write_text
    sys.modules.pop("keyed_model", None)


def test_code_is_read_once_and_a_changed_global_is_seen(write_model, monkeypatch):
    write_model("def g(): return 1")
    names = {"model": importlib.import_module("keyed_model"), "table": [1]}
    exec("def f(): return model.g() + table[0]", names)
    first = of(names["f"])
    with monkeypatch.context() as patch:
        patch.delattr(bytecode, "_summarise")
        patch.delattr(source.Source, "_read")
        assert of(names["f"]) == first
        names["table"][0] = 2
        assert of(names["f"]) != first


def test_a_reload_is_seen(write_model):
    write_model("def f(): return 1")
    model = importlib.import_module("keyed_model")
    first = of(model.f)
    assert of(importlib.reload(model).f) == first
    write_model("def f(): return 22")
    assert of(importlib.reload(model).f) != first


def test_an_edit_is_seen_without_a_reload_since_new_processes_run_it(write_model):
    def late():
        import keyed_model

        return keyed_model

    seen = [of(late)]
    for text in ("N = 1", "N = 22", "N = 1"):
        write_model(text)
        importlib.invalidate_caches()
        until(lambda: of(late) not in seen)
        seen.append(of(late))
    assert "keyed_model" not in sys.modules


def test_after_an_edit_a_call_matches_neither_version_since_either_may_run_it(write_model):
    text = "N = {}\ndef f(): return N\ndef g(): return 0"
    write_model(text.format(1))
    model = importlib.import_module("keyed_model")
    old, unaffected = of(model.f), of(model.g)
    write_model(text.format(22))
    until(lambda: of(model.f) != old)
    mixed = of(model.f)
    assert of(model.g) == unaffected
    assert of(importlib.reload(model).f) not in (old, mixed)
