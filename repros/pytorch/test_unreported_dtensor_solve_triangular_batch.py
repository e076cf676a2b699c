"""solve_triangular of DTensors solves each rank's right-hand sides against all of the matrices.

Cause: a rule keeps the matrices replicated beside right-hand sides that are sharded by batch. That
is right only if the matrices lack that dimension, which the rule does not check. A rank with one
right-hand side broadcasts it.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
solve_triangular broadcast batch dimension sharding", "[DTensor] linalg ops batch dim sharding
strategies broadcasting" and "[DTensor] linalg_cross size-1 broadcast dim sharded wrong local
shape".
"""

import pytest
import torch
import torch.distributed.tensor as dt
from torch.distributed.device_mesh import init_device_mesh
from torch.linalg import solve_triangular
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_solve(matrices):
    mesh, sides = init_device_mesh("cpu", (2,)), torch.tensor([1.0, 2.0]).view(2, 1, 1)
    sharded = dt.distribute_tensor(sides, mesh, [dt.Shard(0)])
    result = solve_triangular(dt.distribute_tensor(matrices, mesh), sharded, upper=True)
    wanted = solve_triangular(matrices, sides, upper=True)
    assert_close(result.to_local(), wanted.chunk(2)[mesh.get_rank()])


@pytest.mark.repro("pytorch/dtensor-solve-triangular-batch", expect="wrong-result")
def test_a_matrix_for_each(process_group):
    check_solve(torch.tensor([2.0, 8.0]).view(2, 1, 1))


@pytest.mark.control
def test_one_matrix_for_all(process_group):
    check_solve(torch.tensor([[2.0]]))
