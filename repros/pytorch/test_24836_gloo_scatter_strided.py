"""gloo's scatter sends the neighbouring storage in place of a strided input.

Cause: each input goes out as a pointer and a length, and its strides are ignored.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


def every_other(length):
    return [(torch.arange(length * 2.0) + 100 * rank)[::2] for rank in range(2)]


def check_scatter(inputs, rank):
    received = torch.empty(len(inputs[rank]))
    dist.scatter(received, inputs if rank == 0 else None, src=0)
    assert_close(received, inputs[rank])


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/24836", expect="wrong-result")
@example(length=4)
@given(length=sizes(1, 4096))
def test_strided_inputs(process_group, length):
    check_scatter(every_other(length), process_group.rank)


@pytest.mark.control
@given(length=sizes(1, 4096))
def test_contiguous_inputs(process_group, length):
    check_scatter([each.contiguous() for each in every_other(length)], process_group.rank)
