"""The functional all_gather raises for gather_dim=-1 if each rank has one row.

Cause: the result is then made as a view, whose shape ends with shape[gather_dim + 1:]. For -1 that
is the whole shape, where it should be nothing.
"""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_gather(process_group, dim):
    row = torch.tensor([[0.0, 1.0]]) + 2 * process_group.rank
    gathered = collectives.all_gather_tensor(row, dim, process_group.group)
    assert gathered.tolist() == [[0, 1, 2, 3]]


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/194856",
    expect="exception",
    match="is invalid for input of size 4",
    introduced_in={"torch": "2.13"},
)
def test_negative_dimension(process_group):
    check_gather(process_group, dim=-1)


@pytest.mark.control
def test_positive_dimension(process_group):
    check_gather(process_group, dim=1)
