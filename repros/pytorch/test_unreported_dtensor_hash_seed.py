"""Ranks choose different shardings for one DTensor op, by their hash seeds, and then hang.

Cause: for an op with no rule of its own, DTensor lists the candidates by going through a set of
placements, and takes the first of those that cost the same. The hash of a Partial is that of a
string, which differs from process to process unless PYTHONHASHSEED is set.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "DTensor
decomposition sharding propagation set order PYTHONHASHSEED hang", "DTensor
_get_candidate_placements nondeterministic across ranks" and "DTensor ranks choose different
strategies Partial hash deadlock".
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.versions(torch=">=2.13")


def check_that_ranks_agree():
    mesh = init_device_mesh("cpu", (2,))
    batch = dt.distribute_tensor(torch.ones(2, 4, 1), mesh, [dt.Shard(0)])
    least, total = batch.amin(0).requires_grad_(), batch.sum(0).requires_grad_()
    F.mse_loss(least, total).full_tensor().backward()
    chosen = [None, None]
    dist.all_gather_object(chosen, str([least.grad.placements, total.grad.placements]))
    assert chosen[0] == chosen[1]


@pytest.mark.repro("pytorch/dtensor-hash-seed", expect="wrong-result")
@pytest.mark.ranks(
    2,
    backend="gloo",
    rank_env={0: {"PYTHONHASHSEED": "2780357381"}, 1: {"PYTHONHASHSEED": "2780357382"}},
)
def test_two_hash_seeds(process_group):
    check_that_ranks_agree()


@pytest.mark.control
@pytest.mark.ranks(2, backend="gloo", env={"PYTHONHASHSEED": "2780357381"})
def test_one_hash_seed(process_group):
    check_that_ranks_agree()
