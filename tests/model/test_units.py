import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.units import (
    PARTS,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
    signal_name,
    to_parts,
)

PIECES = [*"0123456789.:- dhmsKMGTPiB+e_\n", "٣", "²", "inf", "nan", "9" * 30, "min", "\ud800"]
ANY_TEXT = st.text() | st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90s", 90), ("2h30m", 9000), ("1.5h", 5400), ("01:30:00", 5400), ("1-00:00:00", 86400)],
        *[(" 2H 30M ", 9000), ("10 minutes", 600), ("48:00:00", 172800), ("0", 0), (".5s", 0.5)],
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [("500M", 500 << 20), ("1.5g", 3 << 29), ("4GB", 4 << 30), ("4 GiB", 4 << 30), ("7B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("parse", "text", "readings"),
    [
        (parse_duration, "10", "10m or 10s"),
        (parse_duration, "10:00", "10m0s or 10h0m"),
        (parse_size, "4000", "4000 megabytes, PBS 4000 bytes"),
    ],
)
def test_what_is_ambiguous_is_refused_with_both_readings(parse, text, readings):
    with pytest.raises(Refused, match=readings):
        parse(text)


@pytest.mark.parametrize("text", ["", "-1h", "1h1h", "1,5h", "500ms", "1:60:00", "36501d", "4XB"])
@pytest.mark.parametrize("parse", [parse_duration, parse_size])
def test_nonsense_is_refused(parse, text):
    with pytest.raises(Refused):
        parse(text)


@given(ANY_TEXT)
def test_any_text_is_a_value_within_the_limit_or_a_refusal_that_quotes_it(text):
    for parse, most in (parse_duration, limits.DURATION_SECONDS), (parse_size, limits.SIZE_BYTES):
        try:
            assert 0 <= parse(text) <= most
        except Refused as error:
            assert text in str(error)


@given(st.integers(0, limits.DURATION_SECONDS))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@given(st.integers(0, limits.SIZE_BYTES))
def test_a_printed_size_reads_back_nearly(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


def test_equal_shares_fit_in_one():
    assert all(count * to_parts(1 / count) <= PARTS for count in range(1, 200))
    assert [to_parts(n / 100) for n in range(101)] == list(range(0, PARTS + 1, PARTS // 100))


def test_a_signal_without_a_name_is_shown_by_number():
    assert (signal_name(15), signal_name(40)) == ("SIGTERM", "signal 40")
