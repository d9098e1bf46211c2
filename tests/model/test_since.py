from datetime import datetime, timezone

import pytest

from pilot.model.errors import Refused
from pilot.model.moments import start_of_past

NOW = datetime(2027, 1, 5, 8, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    ("text", "hours", "is_time"),
    [
        ("12h", 12, False),
        ("1w", 168, False),
        ("07:00 UTC", 1, True),
        ("18:00 UTC", 14, True),
        ("yesterday 6am UTC", 26, True),
        ("2027-01-03T08:00+01:00", 49, True),
    ],
)
def test_since_looks_back(text, hours, is_time):
    assert start_of_past(text, NOW) == (hours * 3600, is_time)


@pytest.mark.parametrize("text", ["", "12", "+1h", "today 9am UTC", "2027-02-30", "-1h"])
def test_what_is_no_past_time_is_refused(text):
    with pytest.raises(Refused):
        start_of_past(text, NOW)
