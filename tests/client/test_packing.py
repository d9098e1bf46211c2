"""Calls as a client packs them and a runner loads them, with only the folder in between."""

import copy
import functools
import os
import pickle
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pilot import CallFailed, Refused
from pilot.client import packing, pickling
from pilot.client.session import Session
from pilot.model import limits
from pilot.protocol.calls import Packed
from pilot.values import files, pickles
from pilot.worker.calls.runner_values import Values, write_file
from tests.client.functions import echo

LARGE = 300_000


class Line:
    """One lease, and one runner."""

    def __init__(self, folder, lease="calls"):
        self.session, self.lease = Session(folder), lease
        self.session.folder.create()
        self.folder = Path(self.session.folder.values, lease)
        self.packer = packing.Packer(self.session, lease)
        self.runner = Values(1 << 30, lambda: None)

    def pack(self, function, *arguments, **keywords):
        call = self.packer.call(self.packer.function(function), arguments, keywords)
        self.packer.wait_until_stored()
        assert len(call.body) < 70_000 and {each.lease for each in call.values} <= {self.lease}
        return call

    def run(self, call):
        paths = [self.folder / each.digest.hex() for each in call.values]
        parents = [(pickle.dumps(parent.result), ()) for parent in call.parents]
        function, arguments, keywords = self.runner.load(call.body, list(map(str, paths)), parents)
        return function(*arguments, **keywords)

    def __call__(self, function, *arguments, **keywords):
        return self.run(self.pack(function, *arguments, **keywords))

    def put(self, value):
        return packing.Value(self.session, os.urandom(8).hex(), value)

    def stored(self):
        return sum(path.stat().st_size for path in self.folder.glob("*"))


class Finished(packing.Parent):
    def __init__(self, result):
        self.result = result


@pytest.fixture
def line(tmp_path):
    return Line(tmp_path / "pq")


def same(value):
    return value


def with_global(table):
    names = {"table": table, "__name__": "__main__"}
    exec("def function(): return table", names)
    return names["function"]


TABLES = {
    "bytes": lambda: os.urandom(LARGE),
    "str": lambda: "é\udc80" * LARGE,
    "bytearray": lambda: bytearray(os.urandom(LARGE)),
    "array": lambda: np.arange(LARGE),
    "strided array": lambda: np.arange(LARGE)[::2],
    "dates": lambda: np.arange(LARGE).astype("datetime64[s]"),
    "records": lambda: [{"name": f"atom {n}", "mass": n / 2} for n in range(8000)],
    "mapping": lambda: {str(n): n for n in range(20_000)},
    "few long lines": lambda: [os.urandom(1000).hex() for _ in range(100)],
}
PLACES = {
    "argument": lambda table, other: (lambda _, table: table, other, table),
    "nested": lambda table, other: (lambda job: job["in"][1], {"in": (other, table)}),
    "partial": lambda table, other: (functools.partial(lambda _, table: table, other, table),),
    "closure": lambda table, other: (lambda: (other, table)[1],),
    "global": lambda table, other: (with_global(table),),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_large_value_is_stored_once_wherever_it_lies(tmp_path, kind):
    table = TABLES[kind]()
    for name, place in PLACES.items():
        line, sizes = Line(tmp_path / "pq", name), []
        for count in range(1, 5):
            arrived = line(*place(table, [str(n) for n in range(10, 10 + count)]))
            assert type(arrived) is type(table) and np.all(arrived == table)
            sizes.append(line.stored())
        assert sizes[0] > 100_000 and sizes[-1] < sizes[0] + 10_000, name


def test_files_are_private_and_leases_share_them(tmp_path):
    first, second = Line(tmp_path / "pq", "first"), Line(tmp_path / "pq", "second")
    data = os.urandom(LARGE)
    first(same, first.put(data))
    second(same, data)
    (path,) = second.folder.iterdir()
    assert path.stat().st_nlink == 3
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


@pytest.mark.parametrize("umask", [0, 0o222, 0o777])
def test_modes_do_not_depend_on_the_umask(line, umask):
    before = os.umask(umask)
    try:
        line(len, bytes(LARGE))
        line.runner.result(bytes(LARGE), f"{line.folder.parent}/other/.draft", write_file)
    finally:
        os.umask(before)
    made = [line.folder.parent, *line.folder.parent.rglob("*")]
    assert sorted(stat.S_IMODE(each.stat().st_mode) for each in made) == [0o600] * 2 + [0o700] * 3


def test_values_are_copied_on_a_file_system_without_hard_links(line, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    data, other = os.urandom(LARGE), Line(tmp_path / "pq", "other")
    assert line(same, line.put(data)) == other(same, data) == data


def test_a_put_is_copied_where_it_cannot_be_linked(line, tmp_path):
    data = os.urandom(LARGE)
    assert line(same, Line(tmp_path / "another server").put(data)) == data


def test_a_function_is_stored_from_its_second_call_and_keeps_its_globals(line):
    names = {"calls": [], "filler": os.urandom(5000), "__name__": "__main__"}
    exec("def count(): calls.append(filler); return len(calls)", names)
    assert (line(names["count"]), line.stored()) == (1, 0)
    calls = [line.pack(names["count"]) for _ in range(3)]
    assert list(map(line.run, calls)) == [2, 3, 4]
    assert len(calls[0].body) < 200 and 5000 < line.stored() < 10_000


@pytest.mark.parametrize("kind", ["bytearray", "array", "records"])
def test_a_change_between_calls_is_seen(line, kind):
    table, calls = TABLES[kind](), []
    for last in 1, 1, 1, 2, 1:
        table[-1] = last
        calls.append(line.pack(lambda table: table[-1], table))
    assert list(map(line.run, calls)) == [1, 1, 1, 2, 1]


@pytest.mark.parametrize(
    "make",
    [
        *(lambda: np.zeros(LARGE), lambda: np.zeros((999, 99), order="F").T[::2].T[:, 0:40]),
        *(lambda: np.ma.zeros(LARGE), lambda: np.zeros(LARGE, "timedelta64[s]")),
        *(lambda: bytearray(LARGE), lambda: [0] * LARGE, lambda: [0]),
    ],
)
def test_what_one_call_writes_reaches_no_other(line, make):
    def spoil(table):
        was_clean = not np.any(table[0])
        table[0] = 1
        return was_clean

    put = line.put(make())
    assert all(line(spoil, each) for each in (put, put, make(), make()))
    names = {"put": put, "spoil": spoil, "__name__": "__main__"}
    exec("def function(): return spoil(put)", names)
    assert line(names["function"]) and line(names["function"])


def test_calls_share_a_put_without_copies(line):
    text, array = line.put("x" * LARGE), line.put(np.arange(LARGE))
    assert line(same, text) is line(same, text)
    arrived = line(same, array)
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert any(e.startswith(f"{arrived.ctypes.data:x}-") and str(line.folder) in e for e in maps)


def test_a_runner_keeps_an_unused_string_only_if_it_has_come_back(line):
    first, second = line.put(os.urandom(LARGE)), line.put(os.urandom(LARGE))
    once, _, twice, _, thrice = (line(same, each) for each in (first, second) * 2 + (first,))
    assert once is not twice and twice is thrice


def test_aliases_stay_and_equal_objects_stay_apart(line):
    table, array = TABLES["records"](), np.zeros(LARGE)
    given, named = line(echo, table[5], table, [table, array], array, array.copy(), row=table[5])
    assert given[0] is given[1][5] is named["row"] and given[2][0] is given[1]
    assert given[2][1] is given[3] and not np.shares_memory(given[3], given[4])


def test_a_table_that_leads_back_to_its_owner_is_whole_when_the_owner_wakes(line):
    class Graph:
        def __setstate__(self, state):
            vars(self).update(state, count=len(state["nodes"]))

    graph = Graph()
    graph.nodes = [(graph, str(n)) for n in range(20_000)]
    assert line(same, graph).count == 20_000


@pytest.mark.parametrize("owner", ["dict", "object"])
def test_no_table_is_partly_filled_when_an_object_in_another_wakes(line, owner):
    class Counting:
        def __setstate__(self, state):
            vars(self).update(state, count=len(state["table"]))

    counter, world = Counting(), {}
    if owner == "dict":  # the first table leads to the second, through what holds both
        first = [(world, str(n)) for n in range(20_000)]
        counter.table, second = first, [counter] * 1000
    else:  # the longer table leads back to the object that holds it
        first = [counter] * 1000
        counter.table = second = [(counter, str(n)) for n in range(20_000)]
    world.update(first=first, second=second)
    arrived = line(same, world)
    assert arrived["second" if owner == "dict" else "first"][0].count == 20_000


def test_a_chain_that_pickles_from_one_end_only(line):
    chain = [[]]
    for n in range(20_000):
        chain.append([chain[-1], str(n)])
    forward, backward = line(echo, chain, [*chain[::-1], None])[0]
    assert backward[0] is forward[-1]


@pytest.mark.parametrize("size", [3, 30_000])
def test_a_method_and_its_arguments_share_their_objects(line, size):
    nodes = [[str(n)] for n in range(size)]

    def place_of(node):
        return [each is node for each in nodes].index(True)

    assert line(place_of, nodes[2]) == line(functools.partial(place_of), node=nodes[2]) == 2
    assert line({(key := object()): 1}.get, key) == 1
    assert not line.pack(place_of, [nodes[2][0], np.float64]).is_one


def test_a_buffer_can_grow_while_a_map_goes_on(line):
    data = bytearray(LARGE)
    packed = line.packer.function(functools.partial(len, data))
    data += b"more"
    call = line.packer.call(packed, (), {})
    line.packer.wait_until_stored()
    assert line.run(call) == LARGE


def test_many_arrays_and_many_arguments_make_few_files(line):
    arrays = [np.full(9000, n) for n in range(200)]
    assert all(map(np.array_equal, line(same, arrays), arrays))
    assert line(echo, *range(50_000))[0] == tuple(range(50_000))
    assert len(list(line.folder.iterdir())) < 25


def test_futures_and_puts_may_lie_anywhere(line):
    one, two, put = Finished([1]), Finished([2]), line.put({"inner": line.put(bytes(LARGE))})
    call = line.pack(lambda *given: (one, put, *given), {"two": two}, two, one, (put, put))
    assert call.parents == (one, two)
    first, whole, nested, second, again, puts = line.run(call)
    assert (first, second, again, whole) == ([1], [2], [1], {"inner": bytes(LARGE)})
    assert nested["two"] is second and puts[0] is puts[1]
    assert line(sum, [Finished(n) for n in range(10_000)]) == sum(range(10_000))


def test_futures_and_puts_are_refused_outside_a_call(line):
    put = line.put(1)
    for stand_in in put, Finished(1):
        with pytest.raises(pickle.PicklingError, match="only be pickled as part of a call"):
            pickle.dumps([stand_in])
    with pytest.raises(Refused, match="A future cannot be put"):
        line.put([Finished(1)])
    assert copy.deepcopy([put]) == [put]


def test_a_put_whose_folder_is_gone_says_so(line):
    put = line.put(bytes(LARGE))
    assert put._load() == bytes(LARGE)
    shutil.rmtree(line.session.folder.values)
    for use in put._load, lambda: line(same, put):
        with pytest.raises(Refused, match="Put it again"):
            use()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"x" * LARGE)])
def test_a_damaged_result_is_never_returned(line, harm):
    root = line.session.folder.values
    answer = line.runner.result(bytes(LARGE), f"{line.folder}/.draft", write_file)
    value = files.keep(f"{line.folder}/.draft.0", root, line.lease, lambda _: None)
    result = Packed(answer[4:], (value,))
    assert packing.value_of(line.session, 1, 2, result) == bytes(LARGE)
    harm(Path(files.path_of(root, value)))
    with pytest.raises(CallFailed, match=r"result of call 1\.2 is lost: .*(damaged|No such file)"):
        packing.value_of(line.session, 1, 2, result)


def test_a_call_for_an_older_server_keeps_its_limit():
    with pytest.raises(Refused, match="limit is 64M"):
        pickling.pickle_call(pickling.pickle_function(len), (bytes(limits.CALL_BYTES),), {})


def near_a_frame_s_size(make):
    return st.sampled_from([0, 3, 40_000, 65_525, 65_535, 65_536, 65_537, 140_000]).map(make)


# The last looks like the header of a large string.
LEAVES = st.one_of(
    *map(near_a_frame_s_size, (bytes, bytearray, "B".__mul__, lambda n: [0.5] * (n // 9))),
    st.sampled_from([None, 7, b"B\0\0\1\0"]),
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4)), min_size=1))
def test_any_pickle_survives_being_cut(values):
    cutter, stored = pickles.Cutter(), []
    pickler = pickle.Pickler(cutter, pickles.PROTOCOL, buffer_callback=cutter.keeps_in_band)
    for value in *values[::2], values:
        pickler.dump(value)
        cutter.cut()
    body = cutter.body(lambda chunks: stored.append(b"".join(chunks)) or len(stored) - 1)
    kinds = {pickles.TEXT: bytes.decode, pickles.BYTEARRAY: bytearray}
    loaded = pickles.load(body, stored, lambda data, kind: kinds.get(kind, bytes)(data))
    assert loaded == values and list(map(type, loaded)) == list(map(type, values))
