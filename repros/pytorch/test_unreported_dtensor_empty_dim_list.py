"""On a sharded DTensor, amax() has a gradient of NaN and Inf, and a sum over dim=[] is wrong.

Cause: the kernels take an empty list of dimensions to mean all of them, and DTensor takes it to
mean none. So the ranks' sums are never added. The backward pass of amax() counts the maxima with
such a sum, and divides by the count.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor sum
empty dim list dim=[] wrong result", "DTensor amax backward NaN gradient sharded" and "DTensor
_infer_reduction_dims empty dims reduce all keepdim".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# On torch 2.5 the backward pass of amax raises, even in the control.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.7")]


def shard(whole):
    return dt.distribute_tensor(whole.detach(), init_device_mesh("cpu", (2,)), [dt.Shard(0)])


def check_sum(dim):
    whole = torch.tensor([3.0, 4.0])
    assert_close(shard(whole).sum(dim, keepdim=True).full_tensor(), whole.sum(dim, keepdim=True))


def check_amax_gradient(dim):
    sharded = shard(torch.tensor([3.0, 4.0])).requires_grad_()
    sharded.amax(dim).full_tensor().backward()
    assert_close(sharded.grad.full_tensor(), torch.tensor([0.0, 1.0]))


@pytest.mark.repro("pytorch/dtensor-empty-dim-list", expect="wrong-result")
def test_sum(process_group):
    check_sum(dim=[])


@pytest.mark.repro("pytorch/dtensor-empty-dim-list", expect="wrong-result")
def test_amax_gradient(process_group):
    check_amax_gradient(dim=[])  # This is the default.


@pytest.mark.control
def test_dimension_named(process_group):
    check_sum(dim=[0])
    check_amax_gradient(dim=[0])
