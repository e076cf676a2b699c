"""NCCL's gather returns wrong values for a strided input.

Cause: unlike the other collectives, gather did not check that its input is contiguous. The fix
refuses one that is not.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="nccl")


def column(rows, device):
    return torch.arange(rows * 2.0, device=device).view(rows, 2)[:, 0]


def check_gather(sent, rank):
    gathered = [sent.new_empty(len(sent)) for _ in range(2)] if rank == 0 else None
    dist.gather(sent, gathered, dst=0)
    if rank == 0:
        assert_close(gathered, [sent, sent])


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/159548",
    expect="wrong-result",
    fixed_in={"torch": "2.9"},
)
@example(rows=2)
@given(rows=sizes(1, 4096))
def test_strided_input(process_group, rows):
    try:
        check_gather(column(rows, process_group.device), process_group.rank)
    except (RuntimeError, ValueError) as error:
        if "must be contiguous" not in str(error):
            raise


@pytest.mark.control
@given(rows=sizes(1, 4096))
def test_contiguous_input(process_group, rows):
    check_gather(column(rows, process_group.device).contiguous(), process_group.rank)
