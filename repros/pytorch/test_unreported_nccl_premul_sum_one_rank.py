"""In an NCCL group of one rank, reduce_scatter drops the factor of a pre-multiplied sum.

Cause (a hypothesis): for a single rank, torch copies the input and never calls NCCL. A complex
input, which it refuses for two ranks, is then accepted too.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "NCCL
reduce_scatter world size 1 PREMUL_SUM factor ignored", "ProcessGroupNCCL single rank reduce_scatter
copy shortcut" and "FSDP2 gradient divide factor wrong with shard group of size 1 premul sum".
"""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(1, backend="nccl")


@pytest.mark.repro("pytorch/nccl-premul-sum-one-rank", expect="wrong-result", cause="hypothesis")
def test_reduce_scatter(process_group):
    values = torch.ones(2, device=process_group.device)
    output = torch.empty_like(values)
    dist.reduce_scatter(output, [values], dist._make_nccl_premul_sum(0.5))
    assert_close(output, values / 2)


@pytest.mark.control
def test_all_reduce(process_group):
    values = torch.ones(2, device=process_group.device)
    output = values.clone()
    dist.all_reduce(output, dist._make_nccl_premul_sum(0.5))
    assert_close(output, values / 2)
