from itertools import combinations

import pytest

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.ranking import PrintedError, position_of_the_cause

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


def cause(*errors):
    """Each error is a kind and a rank, in the order of printing."""
    every = [
        PrintedError(kind=kind, rank=rank, order=order) for order, (kind, rank) in enumerate(errors)
    ]
    return position_of_the_cause(every)


def test_in_a_log_the_sort_of_error_counts_before_its_place():
    for (likely, of_likely), (other, of_other) in combinations(LIKELIEST_FIRST, 2):
        pair = [
            PrintedError(kind=other, rank=0, order=0, **of_other),
            PrintedError(kind=likely, rank=1, order=1, **of_likely),
        ]
        assert position_of_the_cause(pair) == 1, pair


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
