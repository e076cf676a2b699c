"""logsumexp with keepdim=True of a sharded DTensor is labelled as sharded on the wrong dimension.

Cause: the rule looks for keepdim among the keyword arguments, where it never is. So it numbers the
output's dimensions as if the reduced one had been dropped.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
logsumexp keepdim wrong shard dimension", "[DTensor] logsumexp strategy" and "[DTensor] reduction
keepdim=True output placement Shard dim shifted single-dim strategy".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_logsumexp(keepdim):
    whole = torch.arange(8.0).view(2, 4)
    sharded = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(1)])
    result = sharded.logsumexp(0, keepdim)
    assert_close(result.full_tensor(), whole.logsumexp(0, keepdim))


@pytest.mark.repro("pytorch/dtensor-logsumexp-keepdim", expect="wrong-result")
def test_kept_dimension(process_group):
    check_logsumexp(keepdim=True)


@pytest.mark.control
def test_dropped_dimension(process_group):
    check_logsumexp(keepdim=False)
