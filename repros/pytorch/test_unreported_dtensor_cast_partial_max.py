"""A sharded DTensor's maximum is wrong after a cast to an unsigned type.

Cause: a Partial(max) or Partial(min) is kept through every cast but that to bool. A cast to an
unsigned or a narrower integer wraps around, and so changes which rank's value is the largest.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
_to_copy Partial max min dtype cast monotonic", "[DTensor] Partial placement preserved on dtype
conversion wrong results" and "[DTensor] Partial(max) narrowing integer cast uint8 overflow".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_cast(dtype):
    whole = torch.tensor([-1, 5])
    largest = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(0)]).max()
    assert_close(largest.to(dtype).full_tensor(), whole.max().to(dtype))


@pytest.mark.repro("pytorch/dtensor-cast-partial-max", expect="wrong-result")
def test_unsigned(process_group):
    check_cast(torch.uint8)


@pytest.mark.control
def test_signed(process_group):
    check_cast(torch.int8)
