"""The functional permute_tensor raises for a matrix with more than one column.

Cause: it gives all_to_all_single the number of elements as the size of a split, which is counted in
rows.
"""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_swap(process_group, columns):
    rank = process_group.rank
    matrices = torch.arange(2.0 * columns).view(2, 1, columns)
    received = collectives.permute_tensor(matrices[rank], [1, 0], process_group.group)
    assert received.tolist() == matrices[1 - rank].tolist()


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/pull/165711",
    expect="exception",
    match="Split sizes doesn't match total dim 0 size",
)
def test_two_columns(process_group):
    check_swap(process_group, columns=2)


@pytest.mark.control
def test_one_column(process_group):
    check_swap(process_group, columns=1)
