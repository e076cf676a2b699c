"""A convolution of DTensors loses output channels if its weight is sharded by them.

Cause: the sharding rule asks for a replicated weight, but the convolution has a handler of its own,
which never redistributes. It runs on the shards, and labels the result as replicated. The pull
request describes this for depthwise convolutions.
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_convolution(weight_placement):
    mesh = init_device_mesh("cpu", (2,))
    image, weight, bias = torch.ones(1, 1, 1, 1), torch.arange(2.0).view(2, 1, 1, 1), torch.ones(2)
    result = F.conv2d(
        dt.distribute_tensor(image, mesh, [dt.Replicate()]),
        dt.distribute_tensor(weight, mesh, [weight_placement]),
        dt.distribute_tensor(bias, mesh, [weight_placement]),
    )
    assert_close(result.full_tensor(), F.conv2d(image, weight, bias))


@pytest.mark.repro("https://github.com/pytorch/pytorch/pull/186129", expect="wrong-result")
def test_sharded_weight(process_group):
    check_convolution(dt.Shard(0))


@pytest.mark.control
def test_replicated_weight(process_group):
    check_convolution(dt.Replicate())
