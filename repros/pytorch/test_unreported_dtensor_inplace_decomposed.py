"""index_add_ on a sharded DTensor loses its write, and leaves the shard labelled as the whole.

Cause: the op has no sharding rule, so DTensor derives one from its decomposition. That path, unlike
the others, does not tell the search that the op is in place. So a gathered copy is written to, and
the tensor then gets the copy's placements.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
in-place op decomposition redistributes self write lost", "DTensor index_add_ index_copy_ wrong
result placement changed" and "DTensor inplace op silently wrong when redistribution is needed".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_index_add(add):
    mesh = init_device_mesh("cpu", (2,))
    whole, index, rows = torch.zeros(2, 2), torch.tensor([1]), torch.ones(1, 2)
    sharded = dt.distribute_tensor(whole.clone(), mesh, [dt.Shard(0)])
    result = add(sharded, 0, dt.distribute_tensor(index, mesh), dt.distribute_tensor(rows, mesh))
    assert_close(result.full_tensor(), whole.index_add(0, index, rows))


@pytest.mark.repro("pytorch/dtensor-inplace-decomposed", expect="wrong-result")
def test_in_place(process_group):
    check_index_add(torch.Tensor.index_add_)


@pytest.mark.control
def test_out_of_place(process_group):
    check_index_add(torch.Tensor.index_add)
