"""NCCL's scatter writes into a strided output as if it were contiguous.

Cause: scatter, gather and reduce_scatter_tensor hand an output to NCCL as a pointer and a length,
and do not check that it has no gaps.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "NCCL
scatter non-contiguous output tensor silently wrong", "dist.gather NCCL gather_list strided views
wrong result no contiguity check" and "reduce_scatter_tensor non-contiguous output NCCL incorrect".
"""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(2, backend="nccl")


def check_scatter(output, rank):
    shares = [torch.ones(2, device=output.device)] * 2
    dist.scatter(output, shares if rank == 0 else None, src=0)
    assert_close(output, shares[rank])


@pytest.mark.repro("pytorch/nccl-strided-output", expect="wrong-result")
def test_column(process_group):
    check_scatter(torch.zeros(2, 2, device=process_group.device)[:, 0], process_group.rank)


@pytest.mark.control
def test_row(process_group):
    check_scatter(torch.zeros(2, 2, device=process_group.device)[0], process_group.rank)
