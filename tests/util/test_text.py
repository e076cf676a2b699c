import pytest

from pytest_cudarepro._util.text import first_few, in_natural_order, name_ranks, without_colour


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "rank 3"),
        ([1, 0], "ranks 0, 1"),
        ([0, 1, 2, 3, 4, 6, 7], "ranks 0-4, 6, 7"),
        (range(64), "ranks 0-63"),
        ([0, 2, 4, 6], "ranks 0, 2, 4, 6"),
        (range(5, 64, 8), "ranks 5, 13, ..., 61"),
        ([0, 2, 4, 6, 9], "ranks 0, 2, 4, 6, 9"),
    ],
)
def test_ranks_as_ranges(ranks, text):
    assert name_ranks(ranks) == text


@pytest.mark.parametrize(
    ("most", "shown"), [(None, "a b c d"), (3, "a b c d"), (2, "a b +2"), (0, "+4")]
)
def test_the_first_few(most, shown):
    assert first_few(("a", "b", "c", "d"), most, "+{}") == shown.split()


def test_numbers_sort_as_numbers():
    assert sorted(["a#100", "b#1", "a#99"], key=in_natural_order) == ["a#99", "a#100", "b#1"]


def test_a_pasted_colour_goes_and_a_duration_stays():
    assert without_colour("[36m[0mtook [5m], [10ms], [2min]") == "took [5m], [10ms], [2min]"
