"""fill_ on a Partial DTensor gives the value times the number of ranks.

Cause: the placement is kept, and every rank fills its own part with the whole value. The gradient
of addcdiv, and cosine_embedding_loss, come down to such a fill.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
fill_ Partial sum multiplied by world size", "[DTensor] fill_ zero_ on Partial placement incorrect"
and "[DTensor] aten.fill_.Scalar propagates Partial, constant value wrong after reduce".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_fill(value):
    total = dt.distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [dt.Shard(0)]).sum()
    assert_close(total.fill_(value).full_tensor(), torch.tensor(value))


@pytest.mark.repro("pytorch/dtensor-fill-partial", expect="wrong-result")
def test_three(process_group):
    check_fill(3.0)


@pytest.mark.control
def test_zero(process_group):
    check_fill(0.0)
