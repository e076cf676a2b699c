"""max() of a DTensor raises on a rank whose shard is empty, and the other ranks wait for it.

Cause: each rank first takes the maximum of its own shard, and an empty tensor has none.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor max
empty shard Expected reduction dim to be specified for input.numel() == 0", "DTensor max min
reduction fails on rank with empty local shard" and "FSDP2 DTensor infinity norm amax zero-size
shard error hang".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_max(length):
    whole = torch.arange(float(length))
    sharded = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(0)])
    assert_close(sharded.max().full_tensor(), whole.max())


@pytest.mark.repro(
    "pytorch/dtensor-max-empty-shard",
    expect="exception",
    match="Expected reduction dim to be specified",
)
def test_fewer_elements_than_ranks(process_group):
    check_max(length=1)


@pytest.mark.control
def test_one_element_for_each_rank(process_group):
    check_max(length=2)
