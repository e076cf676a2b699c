"""The gradient of mse_loss on a sharded DTensor is too large by the number of ranks.

Cause: mse_loss_backward has no sharding rule, so DTensor derives one from its decomposition, in
which the number of elements is only a constant. The kernel then runs on each shard, and divides by
the size of that shard.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
mse_loss backward gradient wrong scaled by world size sharded mean reduction", "pytorch DTensor
mse_loss_backward huber_loss smooth_l1_loss sharding strategy local numel" and "DTensor MSELoss
gradients differ from single device".
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# Older DTensor, such as that of torch 2.7, refuses mse_loss.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(reduction):
    mesh = init_device_mesh("cpu", (2,))
    whole, target = torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(2)
    F.mse_loss(whole, target, reduction=reduction).backward()

    sharded = dt.distribute_tensor(whole.detach(), mesh, [dt.Shard(0)]).requires_grad_()
    sharded_target = dt.distribute_tensor(target, mesh, [dt.Shard(0)])
    F.mse_loss(sharded, sharded_target, reduction=reduction).backward()
    assert_close(sharded.grad.full_tensor(), whole.grad)


@pytest.mark.repro("pytorch/dtensor-loss-gradient", expect="wrong-result")
def test_mean(process_group):
    check_gradient("mean")


@pytest.mark.control
def test_sum(process_group):
    check_gradient("sum")
