"""gather of DTensors reads the wrong rows if a sharded index has fewer rows than the input.

Cause: the rule shards both on any dimension but the gathered one, without comparing their sizes
there. A rank's rows of the index then meet other rows of the input. The gradients of scatter and
scatter_add are such a gather.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
gather replicated input sharded index wrong values", "[DTensor] gather strategy index sharded on
non-gather dim incorrect" and "[DTensor] fix aten.gather scatter sharding rule silent correctness".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gather(placement):
    mesh = init_device_mesh("cpu", (2,))
    whole, index = torch.arange(6.0).view(3, 2), torch.tensor([[0, 1], [0, 1]])
    spread = dt.distribute_tensor(index, mesh, [placement])
    result = dt.distribute_tensor(whole, mesh).gather(1, spread)
    assert_close(result.full_tensor(), whole.gather(1, index))


@pytest.mark.repro("pytorch/dtensor-gather-sharded-index", expect="wrong-result")
def test_sharded_by_rows(process_group):
    check_gather(dt.Shard(0))


@pytest.mark.control
def test_sharded_where_it_gathers(process_group):
    check_gather(dt.Shard(1))
