"""arange never writes the elements from index 2^32 on.

Cause: the kernel computes each element's index in 32 bits.
"""

import pytest
import torch
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="36GiB")]


def check_last(length, device):
    # Filled first, as an element that is never written could hold the right value by chance.
    values = torch.full((length,), -1, device=device)
    last = torch.arange(length, out=values)[-1].item()
    del values
    torch.cuda.empty_cache()
    assert last == length - 1


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/197673", expect="wrong-result")
@settings(max_examples=20)
@example(length=2**32 + 5)
@given(length=sizes(2**32 - 64, 2**32 + 64))
def test_past_2_32(cuda_device, length):
    check_last(length, cuda_device)


@pytest.mark.control
@settings(max_examples=10)
@given(length=sizes(2**31 - 64, 2**31 + 64))
def test_past_2_31(cuda_device, length):
    check_last(length, cuda_device)
