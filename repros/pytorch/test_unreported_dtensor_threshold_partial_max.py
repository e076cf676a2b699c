"""threshold of a sharded DTensor's maximum is wrong if the fill value is above the threshold.

Cause: DTensor lists threshold among the ops that never decrease, and so applies it to each rank's
own maximum before it takes the largest. That holds only for a fill value up to the threshold, which
the rule does not check. The Bessel functions k0 and k1 are likewise listed as monotonic, although
they are NaN for a rank's negative value.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
threshold Partial(max) incorrect result", "DTensor monotonic unary pointwise rules P(max) P(min)
threshold" and "pytorch DTensor aten.threshold not monotonic when value above threshold sharding
rule".
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

# Older DTensor, such as that of torch 2.7, refuses threshold.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_threshold(value):
    whole = torch.tensor([-2.0, 2.0])
    largest = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(0)]).max()
    result = F.threshold(largest, threshold=0, value=value)
    assert_close(result.full_tensor(), F.threshold(whole.max(), threshold=0, value=value))


@pytest.mark.repro("pytorch/dtensor-threshold-partial-max", expect="wrong-result")
def test_value_above_the_threshold(process_group):
    check_threshold(value=9)


@pytest.mark.control
def test_value_below_the_threshold(process_group):
    check_threshold(value=-9)
