"""gather raises if two dimensions of the mesh shard the dimension that it gathers from.

Cause: for an index of length 1, each rank masks the entries that it does not hold. Both dimensions
of the mesh get the same placement, and so keep their different masks in one buffer.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
gather 2D mesh MaskBuffer has been materialized with conflicting data", "DTensor MaskPartial shared
mask buffer two mesh dimensions gather embedding" and "pytorch MaskBuffer materialized conflicting
data RuntimeError".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(4, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gather(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    whole, index = torch.arange(16.0).view(4, 4), torch.tensor([[0, 1, 2, 3]])
    sharded = dt.distribute_tensor(whole, mesh, [dt.Shard(0)] * mesh.ndim)
    result = sharded.gather(0, dt.distribute_tensor(index, mesh))
    assert_close(result.full_tensor(), whole.gather(0, index))


@pytest.mark.repro(
    "pytorch/dtensor-gather-mask-buffer", expect="exception", match="with conflicting data"
)
def test_two_by_two(process_group):
    check_gather((2, 2))


@pytest.mark.control
def test_four_in_a_row(process_group):
    check_gather((4,))
