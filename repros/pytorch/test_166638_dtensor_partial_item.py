"""item() of a Partial DTensor gives the rank's own part, and not the value of the tensor.

Cause: the op behind item() skips sharding propagation, so the pending sum is never taken. In
pytorch#144054 this is called intended, and full_tensor() is advised.
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def partial_sum():
    mesh = init_device_mesh("cpu", (2,))
    return dt.distribute_tensor(torch.tensor([3.0, 4.0]), mesh, [dt.Shard(0)]).sum()


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/166638", expect="wrong-result")
def test_item(process_group):
    assert partial_sum().item() == 7


@pytest.mark.control
def test_item_of_the_full_tensor(process_group):
    assert partial_sum().full_tensor().item() == 7
