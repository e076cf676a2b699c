"""Whether two views share a byte, against listing the bytes of each."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_cudarepro._inprocess.sanitizers import spans

DIMENSIONS = st.lists(st.tuples(st.integers(1, 4), st.integers(-24, 24)), max_size=3)
VIEWS = st.tuples(st.integers(1000, 1030), DIMENSIONS, st.sampled_from([1, 2, 4]))


def span_and_bytes(start, dimensions, item_size):
    shape, strides = [length for length, _ in dimensions], [stride for _, stride in dimensions]
    covered = set()
    for indices in product(*map(range, shape)):
        first = start + sum(index * stride for index, stride in zip(indices, strides, strict=True))
        covered.update(range(first, first + item_size))
    return spans.strided(start, shape, strides, item_size), covered


@settings(max_examples=500, derandomize=True, deadline=None)
@given(VIEWS, VIEWS)
def test_overlap_is_exact(one, other):
    (span, covered), (other_span, others) = span_and_bytes(*one), span_and_bytes(*other)
    assert (span[0], span[1]) == (min(covered), max(covered) + 1)
    assert spans.overlap(span, other_span) is bool(covered & others)
    if spans.covers(span, other_span):
        assert others <= covered


def test_columns_of_a_huge_matrix_are_told_apart_and_have_their_own_size():
    def column(number):
        return spans.strided(4096 + 4 * number, [1 << 30], [4 << 12], 4)

    assert spans.overlap(column(0), column(1)) is False
    assert spans.overlap(column(0), column(1 << 12)) is True
    assert spans.size_of(column(0)) == 4 << 30


def test_a_question_that_would_take_long_has_no_answer():
    even, odd = (
        spans.strided(start, [10**6] * 2, [step, 4], 1) for start, step in ((0, 6), (1, 10))
    )
    assert spans.overlap(even, odd) is None
