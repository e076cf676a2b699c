"""Flattening raises if two dimensions of the mesh shard the rows, and together do so unevenly.

Cause (a hypothesis): the rule checks that each dimension of the mesh divides the rows, and not that
their product does. It then asks a shard for a size that the shard does not have.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
view flatten same dim sharded on two mesh dims uneven shape is invalid for input of size", "DTensor
flatten divisibility check product of mesh dimensions" and "DTensor reshape Shard(0) Shard(0) uneven
nested sharding".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(4, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_flatten(rows):
    whole = torch.arange(rows * 3.0).view(3, rows).t()
    placements = [dt.Shard(0), dt.Partial()]
    mesh = init_device_mesh("cpu", (2, 2))
    part = whole.chunk(2)[mesh.get_local_rank(0)] / 2
    tensor = dt.DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())
    assert_close(tensor.reshape(-1).full_tensor(), whole.reshape(-1))


@pytest.mark.repro(
    "pytorch/dtensor-flatten-twice-sharded",
    expect="exception",
    match="is invalid for input of size",
    fixed_in={"torch": "2.14"},
    cause="hypothesis",
)
def test_six_rows(process_group):
    check_flatten(rows=6)


@pytest.mark.control
def test_eight_rows(process_group):
    check_flatten(rows=8)
