"""RowwiseParallel fails on a Linear whose input width the ranks do not divide.

Cause: each rank takes the input's whole width to be its own share times the number of ranks.
"""

import pytest
import torch
from hypothesis import example, given, settings
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_linear(width, rank):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(width, 3), torch.rand(2, width)
    expected = layer(inputs)
    parallelize_module(layer, init_device_mesh("cpu", (2,)), RowwiseParallel())
    assert_close(layer(inputs.chunk(2, dim=1)[rank]), expected)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/141335",
    expect="exception",
    match="a and b must have same reduction dim",
)
@example(width=5)
@given(width=sizes(2, 64))
def test_any_width(process_group, width):
    check_linear(width, process_group.rank)


@pytest.mark.control
@settings(max_examples=20)
@given(half=sizes(1, 32))
def test_even_width(process_group, half):
    check_linear(2 * half, process_group.rank)
