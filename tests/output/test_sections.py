from hypothesis import given
from hypothesis import strategies as st

from pilot.output.attempts import NOBODY, UNKNOWN, Section, sections


@given(
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=6),
)
def test_no_byte_is_given_to_the_wrong_attempt(held_before, attempts):
    writers, extents = [NOBODY] * held_before, []
    for number, (size, knows_start, knows_end) in enumerate(attempts, 1):
        start = len(writers) if knows_start else None
        writers += [number] * size
        extents.append((number, (start, len(writers) if knows_end else None)))
    found = sections(extents, "append" if held_before else None)
    assert [each for start, end, *_ in found for each in writers[start:end]] == writers
    for start, end, first, last in found:
        assert all(first <= each <= last for each in writers[start:end])
    for number, extent in extents:
        assert any(each.first <= number <= each.last for each in found)
        assert None in extent or Section(*extent, number, number) in found


def test_a_lost_attempt_lies_between_its_neighbours():
    assert Section(4, 9, 2, 2) in sections([(1, (0, 4)), (2, UNKNOWN), (3, (9, 12))], None)
    assert sections([(1, UNKNOWN), (2, UNKNOWN)], None) == [Section(0, None, 1, 2)]


def test_an_emptied_file_holds_no_earlier_attempt():
    assert sections([(1, (0, 4)), (2, (0, 6))], None) == [
        Section(0, 6, 2, 2),
        Section(6, None, NOBODY, NOBODY),
    ]
    assert sections([(1, (0, 4)), (2, UNKNOWN)], "truncate") == [Section(0, None, 2, 2)]
