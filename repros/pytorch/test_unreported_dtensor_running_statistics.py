"""batch_norm of a DTensor that is sharded by channel does not update replicated running statistics.

Cause: the op's schema does not say that it writes to them. So DTensor redistributes them like any
input, and the kernel updates the copies.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
batch_norm running_mean running_var not updated", "[DTensor] native_batch_norm sharding strategy
running stats" and "[DTensor] mutated non-self argument redistributed, BatchNorm buffers mutation
lost".
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_running_mean(placement):
    mesh = init_device_mesh("cpu", (2,))
    batch, mean, variance = torch.arange(8.0).view(4, 2), torch.zeros(2), torch.ones(2)
    running = [dt.distribute_tensor(one.clone(), mesh, [placement]) for one in (mean, variance)]
    F.batch_norm(dt.distribute_tensor(batch, mesh, [dt.Shard(1)]), *running, training=True)
    F.batch_norm(batch, mean, variance, training=True)
    assert_close(running[0].full_tensor(), mean)


@pytest.mark.repro("pytorch/dtensor-running-statistics", expect="wrong-result")
def test_replicated_statistics(process_group):
    check_running_mean(dt.Replicate())


@pytest.mark.control
def test_sharded_statistics(process_group):
    check_running_mean(dt.Shard(0))
