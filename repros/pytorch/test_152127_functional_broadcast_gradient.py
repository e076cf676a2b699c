"""The backward pass of the functional broadcast sends no gradient to the source.

Cause: the op has no backward formula, and autograd goes on without one. The issue asks that every
collective without a formula raise an error.
"""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close

# In older torch, such as 2.7, the control's all_reduce has no backward formula either.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(rank, broadcast):
    value = torch.ones(1, requires_grad=True)
    broadcast(value, 0, dist.group.WORLD).sum().backward()
    # Both ranks have used the value of rank 0, and neither has used that of rank 1.
    assert_close(value.grad, torch.tensor([2.0 if rank == 0 else 0.0]))


def masked_all_reduce(value, source, group):
    share = value if group.rank() == source else value * 0
    return collectives.all_reduce(share, "sum", group)


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/152127", expect="wrong-result")
def test_broadcast(process_group):
    check_gradient(process_group.rank, collectives.broadcast)


@pytest.mark.control
def test_masked_all_reduce(process_group):
    check_gradient(process_group.rank, masked_all_reduce)
