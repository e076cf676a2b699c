"""A convolution gives a wrong input gradient for a DTensor that is sharded by width.

Cause: a new rule for convolution_backward, which knew only sharding by batch, took precedence over
the old one. The kernel still ran on the shards, so its result got a wrong placement.
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_gradient(sharded_dim):
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(8.0).view(2, 1, 1, 4).requires_grad_()
    weight, bias = torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1)
    F.conv2d(whole, weight, bias, stride=2).sum().backward()

    images = dt.distribute_tensor(whole.detach(), mesh, [dt.Shard(sharded_dim)]).requires_grad_()
    weight = dt.distribute_tensor(weight, mesh, [dt.Replicate()]).requires_grad_()
    bias = dt.distribute_tensor(bias, mesh, [dt.Replicate()]).requires_grad_()
    F.conv2d(images, weight, bias, stride=2).sum().backward()
    assert_close(images.grad.full_tensor(), whole.grad)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/191926",
    expect="wrong-result",
    introduced_in={"torch": "2.13"},
    fixed_in={"torch": "2.14"},
)
def test_sharded_by_width(process_group):
    check_gradient(sharded_dim=3)


@pytest.mark.control
def test_sharded_by_batch(process_group):
    check_gradient(sharded_dim=0)
