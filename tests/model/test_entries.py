import codecs
import io
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.model import entries, entry_file
from pilot.model.entry_file import EntryFile
from pilot.model.errors import Refused


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"M\xc3\xbcller\nold\xe9\n", ("Müller", "old\udce9")),
        (codecs.BOM_UTF8 + b"plain\r\nold\xe9", ("plain", "old\udce9")),
        (b"caf\xe9\n5 \x80\n", ("café", "5 €")),
        (b"5 \x80\nodd\x81\n", ("5 €", "odd\x81")),
    ],
)
def test_an_odd_byte_affects_only_its_line(data, expected):
    assert entries.lines(data) == expected


def test_an_odd_byte_affects_only_its_json_string():
    assert entries.items(b'["M\xc3\xbcller", "old\xe9"]') == ('"Müller"', '"old\udce9"')
    assert entries.items(b'["5 \x80", "odd\x81"]') == ('"5 €"', '"odd\x81"')


def test_a_listing_of_files_keeps_its_bytes():
    listing = EntryFile(io.BytesIO(b"new\xe9\n old\xe9\n"), {b"old\xe9"}.__contains__)
    assert entries.lines(listing) == ("new\udce9", "old\udce9")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_blocks_may_end_anywhere(encoding, monkeypatch):
    for size in range(4, 12):
        monkeypatch.setattr(entry_file, "_BLOCK_BYTES", size)
        assert entries.lines("café €\r\n\r\né\rlast".encode(encoding)) == ("café €", "é", "last")
        with pytest.raises(Refused, match="line 4 holds a NUL"):
            entries.lines("first é\r\n\r\nthird\r\n\0".encode(encoding))


@pytest.mark.parametrize(
    "item",
    ["1.10", "1e400", "-0", "1E+2", "0." + "123" * 10, "9" * 5000, r'"\ud800 \udce9"'],
    ids=lambda item: item[:12],
)
def test_json_keeps_its_numbers_and_lone_surrogates(item):
    data = f'[ {item},\n{{"a ,:" :[{item} ,null]}}]'.encode()
    assert entries.items(data) == (item, f'{{"a ,:": [{item}, null]}}')


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_a_json_file_gives_what_its_items_give(items, indent, is_ascii):
    data = json.dumps(items, indent=indent, ensure_ascii=is_ascii).encode()
    assert entries.items(data) == entries.items(items)


@pytest.mark.parametrize("read", [entries.lines, entries.items])
@pytest.mark.parametrize(
    ("item", "words"),
    [("x", "over 5,000 entries"), ("", "over 5,000"), ("x" * 10**5, "256M")],
    ids=["short", "empty", "long"],
)
def test_an_endless_iterable_is_refused(read, item, words, monkeypatch):
    monkeypatch.setattr(entry_file, "MOST_ENTRIES", 5000)
    with pytest.raises(Refused, match=words):
        read(itertools.repeat(item))
