"""What --begin means, at a fixed moment in a zone whose clocks change."""

import time
from datetime import date, datetime, timedelta, timezone

import pytest

from pilot.model.errors import Refused
from pilot.model.moments import seconds_until

NOW = datetime(2027, 1, 4, 11, tzinfo=timezone.utc).timestamp()  # noon in that zone
HOUR = 3600


@pytest.fixture(autouse=True)
def _central_europe(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("hours", "forms"),
    [
        (0, ["now", "0", "noon", timedelta()]),
        (1, ["1h", "+60m", "now+1hour", "NOW + 3600", "now+01:00:00", timedelta(hours=1)]),
        (6, ["18:00", "6pm", "6:00 PM", "T18:00:00", "today 18:00", "17:00Z", "17:00 UTC"]),
        (12, ["tomorrow", "midnight", "12am", "2027-01-05", date(2027, 1, 5)]),
        (20, ["8:00", "tomorrow 8am", "8:00 tomorrow", "2027-01-05T08:00", "2027-01-05 08:00:00"]),
        (20, ["2027-01-05T07:00:00.000Z", "2027-01-05 02:00 -0500", datetime(2027, 1, 5, 8)]),
        (20, ["2027-01-05T12:30+05:30", datetime(2027, 1, 5, 7, tzinfo=timezone.utc)]),
        (24, ["1d", "1-00:00:00", "tomorrow noon"]),
        (336, ["now+2weeks", "2w"]),
        (-12, ["today", "2027-01-04"]),
    ],
)
def test_forms(hours, forms):
    assert {form: seconds_until(form, NOW) for form in forms} == dict.fromkeys(forms, hours * HOUR)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("01:30:00", "Write T01:30:00 or 1h30m"),
        ("01/02/2027", "the day or the month"),
        ("2027-01-05-08:00", "a time or a zone"),
        ("18:00 CST", "no single time zone"),
        ("2027-03-28T02:30", "clocks change"),
        ("2027-10-31T02:30", "clocks change"),
        ("2027-02-30", "not a time"),
        ("25:00", "not a time"),
        ("13pm", "1 to 12"),
        ("today 8:00 tomorrow", "two days"),
        ("9999-01-01", "100 years"),
        *((value, "neither a duration nor a time") for value in (60, "1800", "", "soon", True)),
    ],
)
def test_nothing_is_guessed(value, said):
    with pytest.raises(Refused, match=said):
        seconds_until(value, NOW)
