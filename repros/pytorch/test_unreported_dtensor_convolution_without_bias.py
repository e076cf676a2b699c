"""On a mesh of two dimensions, the backward pass of a DTensor convolution without a bias raises.

Cause: the rule gives the bias's gradient a placement where the strategy that replicates everything
has none. DTensor then fails to combine the two, one for each dimension of the mesh.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
convolution_backward 2D mesh no bias strategy mixes None with placements across mesh dims", "DTensor
conv bias=False backward fails on 2D device mesh" and "DTensor expand_to_full_mesh_op_strategy None
output mixes None with placements".
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    x = dt.distribute_tensor(torch.ones(1, 1, 2), mesh)
    weight = dt.distribute_tensor(torch.ones(1, 1, 1), mesh).requires_grad_()
    F.conv1d(x.requires_grad_(), weight).full_tensor().sum().backward()
    assert_close(weight.grad.full_tensor(), torch.full((1, 1, 1), 2.0))


@pytest.mark.repro(
    "pytorch/dtensor-convolution-without-bias",
    expect="wrong-result",  # the error is an AssertionError of torch's own
    match="mixes None with placements",
    introduced_in={"torch": "2.14"},
)
def test_two_dimensions(process_group):
    check_gradient((2, 1))


@pytest.mark.control
def test_one_dimension(process_group):
    check_gradient((2,))
