"""The infinity norm of a sharded DTensor's column maxima is too large.

Cause: the norm's rule lets a Partial(max) through, as that of amax does. But the norm first takes
absolute values, so a rank's own negative maximum, which has lost to another rank's, wins after all.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
linalg_vector_norm inf Partial max incorrect", "[DTensor] infinity norm Partial(max) abs not
monotonic" and "[DTensor] norm strategy inf -inf Partial input reduction_linear NormPartial".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_norm(rows):
    whole = torch.tensor(rows)
    maxima = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(0)]).amax(0)
    assert_close(maxima.norm(torch.inf).full_tensor(), whole.amax(0).norm(torch.inf))


@pytest.mark.repro("pytorch/dtensor-infinity-norm-partial-max", expect="wrong-result")
def test_a_negative_row(process_group):
    check_norm([[-9.0], [1.0]])


@pytest.mark.control
def test_positive_rows(process_group):
    check_norm([[9.0], [1.0]])
