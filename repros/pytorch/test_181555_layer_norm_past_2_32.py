"""layer_norm gives wrong rows once its input has more than 2^32 elements.

Cause: the vectorised kernel computes a row's offset in 32 bits.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="20GiB")]

WIDTH = 4096


def check_last_row(rows, device):
    values = torch.zeros(rows, WIDTH, dtype=torch.float16, device=device)
    values[-1] = torch.arange(WIDTH, device=device).sin()
    assert_close(F.layer_norm(values, [WIDTH])[-1], F.layer_norm(values[-1], [WIDTH]))


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/181555",
    expect="wrong-result",
    fixed_in={"torch": "2.13"},
)
@settings(max_examples=20)
@example(rows=2**20 + 8)
@given(rows=sizes(2**20 - 8, 2**20 + 8))
def test_past_2_32(cuda_device, rows):
    check_last_row(rows, cuda_device)


@pytest.mark.control
@settings(max_examples=20)
@given(rows=sizes(1, 2**18))
def test_fewer_rows(cuda_device, rows):
    check_last_row(rows, cuda_device)
