"""mse_loss on a DTensor is wrong when the shards differ in size.

Cause: DTensor derives the rule from the loss's decomposition, on a mesh of one rank. Every size is
even there, so it averages the ranks' own means. The fix of pytorch#162692, for mean itself, does
not take effect.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
mse_loss uneven sharding wrong mean Partial(avg)", "DTensor decomposition sharding propagation mean
uneven shards incorrect loss" and "pytorch DTensor mse_loss_backward huber_loss smooth_l1_loss
sharding strategy local numel".
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# Older DTensor, such as that of torch 2.7, refuses mse_loss.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_loss(length):
    mesh = init_device_mesh("cpu", (2,))
    prediction, target = torch.arange(float(length)), torch.zeros(length)
    loss = F.mse_loss(
        dt.distribute_tensor(prediction, mesh, [dt.Shard(0)]),
        dt.distribute_tensor(target, mesh, [dt.Shard(0)]),
    )
    assert_close(loss.full_tensor(), F.mse_loss(prediction, target))


@pytest.mark.repro("pytorch/dtensor-loss-uneven-shards", expect="wrong-result")
def test_uneven_shards(process_group):
    check_loss(length=3)


@pytest.mark.control
def test_even_shards(process_group):
    check_loss(length=4)
