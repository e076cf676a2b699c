"""The backward pass of group_norm raises for a DTensor that is sharded by batch.

Cause: the op takes the batch size as a number. DTensor replaces it with the size of the shard in
the forward pass, but not in the backward pass.
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# Older DTensor, such as that of torch 2.7, refuses group_norm.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(placement):
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(6.0).square().view(2, 3).requires_grad_()
    scale, shift = torch.tensor([1.0, 2.0, 4.0]), torch.zeros(3)
    F.group_norm(whole, 1, scale, shift).sum().backward()

    batch = dt.distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
    scale = dt.distribute_tensor(scale, mesh, [dt.Replicate()]).requires_grad_()
    shift = dt.distribute_tensor(shift, mesh, [dt.Replicate()]).requires_grad_()
    F.group_norm(batch, 1, scale, shift).sum().full_tensor().backward()
    assert_close(batch.grad.full_tensor(), whole.grad)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/pull/184825", expect="exception", match=r"== N \* C \* HxW"
)
def test_sharded_batch(process_group):
    check_gradient(dt.Shard(0))


@pytest.mark.control
def test_replicated_batch(process_group):
    check_gradient(dt.Replicate())
