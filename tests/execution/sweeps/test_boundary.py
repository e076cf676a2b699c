import pytest

from pytest_cudarepro._execution.sweeps import boundary
from pytest_cudarepro._explain.text import describe_boundary

FAILING = {"n": 5, "m": 3, "dtype": "half"}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ([], "fails at n=5, m=3, dtype='half'; no passing example was found near it"),
        ([{"n": 4}, {"n": 4}], "fails at n=5, passes at n=4 (with m=3, dtype='half')"),
        ([{"m": 2}, {"n": 4}], "fails at n=5, m=3, passes at m=2 and at n=4 (with dtype='half')"),
        ([{"n": 1, "m": 1, "dtype": 0}], "fails at n=5, m=3, dtype='half', passes at n=1, m=1, dtype=0"),
    ],
)  # fmt: skip
def test_describe(changes, text):
    passing = [FAILING | change for change in changes]
    assert describe_boundary(boundary.describe(FAILING, passing)) == text


def test_the_nearest_example_differs_in_one_number():
    passing = [FAILING | each for each in ({"n": 1}, {"n": 3}, {"n": 9}, {"n": 4, "m": 2})]
    assert boundary.nearest(FAILING, passing, -1) == [FAILING | {"n": 3}]
    assert boundary.nearest(FAILING, passing, 1) == [FAILING | {"n": 9}]


def test_a_shape_with_its_sides_in_another_order_is_no_neighbour():
    assert not boundary.is_step_away({"shape": (1, 5)}, {"shape": (5, 1)})
    assert boundary.is_step_away({"shape": (1, 5)}, {"shape": (4, 1)})
