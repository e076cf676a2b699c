from itertools import combinations

import pytest

from pytest_cudarepro._diagnosis import evidence
from pytest_cudarepro._diagnosis.evidence import Evidence
from pytest_cudarepro._facts.kinds import Kind

LIKELIEST_FIRST = [
    (Kind.SANITIZER_FINDING, {}),
    (Kind.ILLEGAL_MEMORY_ACCESS, {}),
    (Kind.CUDNN_ERROR, {}),
    (Kind.CUDA_ERROR, {"is_vague": True}),
    (Kind.CRASH, {"signal": "SIGSEGV"}),
    (Kind.EXCEPTION, {}),
    (Kind.CRASH, {"signal": "SIGKILL"}),
    (Kind.NCCL_ERROR, {}),
    (Kind.COLLECTIVE_TIMEOUT, {}),
    (Kind.CRASH, {"signal": "SIGABRT"}),
    (Kind.PEER_LOST, {}),
]


def cause(*errors, is_dated=False):
    """Each error is a kind and a rank, in the order of printing."""
    every = [Evidence(kind, rank, order) for order, (kind, rank) in enumerate(errors)]
    return evidence.cause(every, is_dated=is_dated)


def test_in_a_log_the_sort_of_error_counts_before_its_place():
    for (likely, of_likely), (other, of_other) in combinations(LIKELIEST_FIRST, 2):
        pair = [Evidence(other, 0, 0, **of_other), Evidence(likely, 1, 1, **of_likely)]
        assert evidence.cause(pair, is_dated=False) == 1, pair


@pytest.mark.parametrize(
    ("errors", "position"),
    [
        ([(Kind.CUBLAS_ERROR, 0), (Kind.OUT_OF_MEMORY, 1)], 0),
        ([(Kind.PEER_LOST, 0), (Kind.CRASH, 0)], 0),
        ([(Kind.NCCL_ERROR, 0), (Kind.PEER_LOST, 0)], 1),
        ([(Kind.PEER_LOST, None), (Kind.EXCEPTION, None), (Kind.EXCEPTION, None)], 2),
        ([(Kind.EXCEPTION, None), (Kind.COLLECTIVE_TIMEOUT, 0)], 1),
        ([(Kind.EXCEPTION, 1), (Kind.EXCEPTION, 0)], 0),
        ([(Kind.NCCL_ERROR, 0), (Kind.PEER_LOST, 1), (Kind.PEER_LOST, 0)], 2),
    ],
)
def test_a_log(errors, position):
    assert cause(*errors) == position


def test_among_live_ranks_the_first_fault_of_their_own_counts():
    waits = [(Kind.PEER_LOST, 0), (Kind.COLLECTIVE_TIMEOUT, 1), (Kind.NCCL_ERROR, 2)]
    errors = [*waits, (Kind.EXCEPTION, 3), (Kind.ILLEGAL_MEMORY_ACCESS, 4)]
    assert [cause(*errors[:n], is_dated=True) for n in range(1, 6)] == [0, 1, 2, 3, 3]


@pytest.mark.parametrize(("waiting", "absent"), [({0, 2}, 1), ({0}, None), ({0, 1, 2}, None)])
def test_the_absent_rank(waiting, absent):
    assert evidence.absent_rank(range(3), waiting) == absent


@pytest.mark.parametrize(
    ("states", "odd"),
    [("aba", 1), ("baa", 0), ("ab", None), ("aaa", None), ("aabb", None), ("aabc", None)],
)
def test_the_odd_rank(states, odd):
    assert evidence.odd_rank(dict(enumerate(states))) == odd
