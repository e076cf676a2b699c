"""local_map gives each rank a different global shape when the shards are uneven.

Cause: each rank takes the global shape to be its own shard's times the number of ranks.
The issue is closed, but the fault remains.
"""

import pytest
import torch
import torch.distributed.tensor as dt
from hypothesis import example, given, settings
from torch.distributed.device_mesh import init_device_mesh

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_doubling(rows):
    from torch.distributed.tensor.experimental import local_map

    mesh, by_rows = init_device_mesh("cpu", (2,)), [dt.Shard(0)]
    double = local_map(lambda shard: 2 * shard, by_rows, in_placements=(by_rows,), device_mesh=mesh)
    assert double(dt.distribute_tensor(torch.ones(rows, 2), mesh, by_rows)).shape == (rows, 2)


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/172812", expect="wrong-result")
@example(rows=5)
@given(rows=sizes(2, 4096))
def test_any_row_count(process_group, rows):
    check_doubling(rows)


@pytest.mark.control
@settings(max_examples=20)
@given(rows_per_rank=sizes(1, 2048))
def test_even_shards(process_group, rows_per_rank):
    check_doubling(2 * rows_per_rank)
