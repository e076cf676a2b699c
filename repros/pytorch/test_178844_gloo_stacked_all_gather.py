"""gloo's all_gather_into_tensor rejects the stacked output layout that the docs allow.

Cause: gloo chunks the output along dimension 0, which leaves each chunk a dimension too many.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_all_gather(output, rank):
    values = torch.arange(float(output.numel()))
    dist.all_gather_into_tensor(output, values.chunk(2)[rank])
    assert_close(output.flatten(), values)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/pull/178844",
    expect="exception",
    match="invalid tensor size at index 0",
)
@example(length=3)
@given(length=sizes(1, 4096))
def test_stacked_output(process_group, length):
    check_all_gather(torch.empty(2, length), process_group.rank)


@pytest.mark.control
@given(length=sizes(1, 4096))
def test_concatenated_output(process_group, length):
    check_all_gather(torch.empty(2 * length), process_group.rank)
