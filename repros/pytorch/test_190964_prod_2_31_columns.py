"""A bfloat16 prod over a short first dimension faults from 2^29 + 1 columns on.

Cause: once the reduction is split for 32-bit indexing, float32 accumulators are written into a
buffer sized for bfloat16. The overrun need not fault: it may land in another tensor.
"""

import pytest
import torch
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="36GiB")]


def check_product(columns, dtype, device):
    torch.cuda.empty_cache()
    values = torch.ones(2, columns, dtype=dtype, device=device)
    values[0, columns // 2 :] = 2  # a product of ones would hide any mix-up of the columns
    product, half = values.prod(dim=0), columns // 2
    assert product[:half].eq(1).all() and product[half:].eq(2).all()


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/190964",
    expect=("illegal-memory-access", "misaligned-address", "wrong-result"),
)
@settings(max_examples=20)
@example(columns=2**31)
@given(columns=sizes(2**28, 2**31))
def test_bfloat16(cuda_device, columns):
    check_product(columns, torch.bfloat16, cuda_device)


@pytest.mark.control
@settings(max_examples=5)
@example(columns=2**31)
@given(columns=sizes(2**28, 2**31))
def test_float32(cuda_device, columns):
    check_product(columns, torch.float32, cuda_device)
