"""linalg.cross of DTensors raises on one rank if an operand's batch is broadcast.

Cause: the rule shards the batch dimension of both operands, even where one has a size of 1 that
stands for all. The second rank then gets none of it.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
solve_triangular broadcast batch dimension sharding", "[DTensor] linalg ops batch dim sharding
strategies broadcasting" and "[DTensor] linalg_cross size-1 broadcast dim sharded wrong local
shape".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_cross(rows):
    mesh = init_device_mesh("cpu", (2,))
    many, few = torch.arange(12.0).view(4, 3), torch.ones(rows, 3)
    sharded = [dt.distribute_tensor(one, mesh, [dt.Shard(0)]) for one in (few, many)]
    assert_close(torch.linalg.cross(*sharded).full_tensor(), torch.linalg.cross(few, many))


@pytest.mark.repro(
    "pytorch/dtensor-broadcast-batch",
    expect="exception",
    match="must match the size",
    introduced_in={"torch": "2.14"},
)
def test_one_row_for_all(process_group):
    check_cross(rows=1)


@pytest.mark.control
def test_a_row_for_each(process_group):
    check_cross(rows=4)
