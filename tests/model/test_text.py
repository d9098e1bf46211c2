import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.model.text import decode_text

TEXT = "café à 5 €\n\nsecond line\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_however_it_was_saved(encoding, ending):
    assert decode_text(TEXT.replace("\n", ending).encode(encoding)) == TEXT


@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16, codecs.BOM_UTF32]), st.binary())
def test_any_bytes_are_text_that_can_be_sent(mark, data):
    assert b"\r" not in decode_text(mark + data).encode()
