"""Viewing a Partial DTensor as another dtype gives the sum of the ranks' bit patterns.

Cause: view(dtype) has the sharding rule of clone, which leaves a pending sum pending. The ranks'
floats are then added as integers.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
view dtype Partial placement wrong", "DTensor aten.view.dtype bitcast must not propagate Partial"
and "pytorch DTensor reinterpret partial sum as int32 view(torch.int32) silent incorrect".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# Older DTensor has no rule for view(dtype).
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.7")]


def check_bits(reduce_first):
    whole = torch.tensor([0.25, 0.5])
    total = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(0)]).sum()
    if reduce_first:
        total = total.redistribute(placements=[dt.Replicate()])
    assert_close(total.view(torch.int32).full_tensor(), whole.sum().view(torch.int32))


@pytest.mark.repro("pytorch/dtensor-view-dtype-partial", expect="wrong-result")
def test_partial(process_group):
    check_bits(reduce_first=False)


@pytest.mark.control
def test_replicated(process_group):
    check_bits(reduce_first=True)
