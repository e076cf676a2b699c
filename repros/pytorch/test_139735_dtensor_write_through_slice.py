"""A write to a slice of a DTensor's sharded dimension is silently lost.

Cause: DTensor gathers that dimension before it slices, so the slice is a view of a copy.
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_write(sharded_dim):
    whole = torch.ones(2, 2)
    mesh = init_device_mesh("cpu", (2,))
    sharded = dt.distribute_tensor(whole.clone(), mesh, [dt.Shard(sharded_dim)])
    sharded[:1].zero_()
    whole[:1].zero_()
    assert_close(sharded.full_tensor(), whole)


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/139735", expect="wrong-result")
def test_slice_of_sharded_dimension(process_group):
    check_write(sharded_dim=0)


@pytest.mark.control
def test_slice_of_whole_dimension(process_group):
    check_write(sharded_dim=1)
