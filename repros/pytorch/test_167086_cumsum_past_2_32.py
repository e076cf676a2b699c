"""cumsum over an outer dimension gives garbage past 2^32 elements.

Cause: the scan kernel computes offsets in 32 bits, so the rows beyond are never written.
"""

import pytest
import torch
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="42GiB")]


def check_sum_of_zeros(rows, device):
    torch.cuda.empty_cache()
    zeros = torch.zeros(rows, 1, 16_384, device=device)
    assert torch.cumsum(zeros, dim=1, out=torch.ones_like(zeros))[-1].max() == 0


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/167086",
    expect="wrong-result",
    fixed_in={"torch": "2.10"},
)
@settings(max_examples=20)
@example(rows=309_504)
@given(rows=sizes(2**18 - 8, 309_504))
def test_past_2_32(cuda_device, rows):
    check_sum_of_zeros(rows, cuda_device)


@pytest.mark.control
@settings(max_examples=20)
@given(rows=sizes(1, 2**17 - 1))
def test_fewer_rows(cuda_device, rows):
    check_sum_of_zeros(rows, cuda_device)
