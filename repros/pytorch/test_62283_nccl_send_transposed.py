"""NCCL's send of a transposed tensor arrives scrambled in a contiguous one.

Cause: a dense tensor goes out in the order of its memory, and neither side knows the other's
strides. The collectives do the same where the ranks' layouts differ.
"""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(2, backend="nccl")


def transposed(device):
    return torch.arange(6.0, device=device).view(2, 3).t()


def check_transfer(values, rank):
    if rank == 0:
        dist.send(values, dst=1)
    else:
        received = torch.zeros(values.shape, device=values.device)
        dist.recv(received, src=0)
        assert_close(received, values)


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/62283", expect="wrong-result")
def test_transposed(process_group):
    check_transfer(transposed(process_group.device), process_group.rank)


@pytest.mark.control
def test_contiguous_copy(process_group):
    check_transfer(transposed(process_group.device).contiguous(), process_group.rank)
