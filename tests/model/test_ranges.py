import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.model import limits
from pilot.model.errors import Refused
from pilot.model.ranges import TaskIds, parse_array

PIECES = [*"0123456789,-:% ", "٣", "9" * 18, "9" * 19, "1-", ",2"]
RANGES = st.tuples(st.integers(0, 60), st.integers(0, 30), st.integers(1, 7))


@given(st.lists(RANGES, min_size=1, max_size=5))
def test_ranges_in_any_order_give_each_id_once_in_rising_order(ranges):
    text = ",".join(f"{first}-{first + length}:{step}" for first, length, step in ranges)
    expected = sorted(
        {task for first, length, step in ranges for task in range(first, first + length + 1, step)}
    )
    ids = TaskIds(parse_array(text))
    assert [ids.at(position) for position in range(ids.count)] == expected
    for task in range(100):
        assert ids.position(task) == (expected.index(task) if task in expected else None)


@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_text_is_an_array_within_the_limits_or_a_refusal(text):
    try:
        ids = TaskIds(parse_array(text))
    except Refused as error:
        assert str(error).endswith(".")
    else:
        assert 0 < ids.count <= limits.ARRAY_TASKS
        assert ids.at(ids.count - 1) < limits.TASK_ID


def test_the_longest_array_stays_one_span():
    assert parse_array(f"1-{limits.ARRAY_TASKS}") == ((1, limits.ARRAY_TASKS + 1, 1),)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a range"),
        ("5-1", "Count upwards"),
        ("1-5:0", "steps of 1"),
        ("1-100%4", "--max-parallel"),
        (f"0-{limits.ARRAY_TASKS}", "Split it"),
        (str(limits.TASK_ID), "must lie between"),
        ("1-90000000,5-7", "overlap"),
    ],
)
def test_refusals(text, words):
    with pytest.raises(Refused, match=words):
        parse_array(text)
