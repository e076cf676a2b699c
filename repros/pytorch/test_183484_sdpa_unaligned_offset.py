"""Memory-efficient attention faults on inputs at an unaligned storage offset.

Cause: the kernel reads 16 bytes at a time, but its check of the address took 4 elements for 4
bytes. The thread shows compute-sanitizer's finding. With the fix, this backend refuses the input.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(capability=">=8.0")]

BACKEND = SDPBackend.EFFICIENT_ATTENTION


def check_attention(offset, device):
    ones = torch.ones(offset + 6 * 4 * 64 * 64, device=device)[offset:].view(6, 4, 64, 64)
    with sdpa_kernel(BACKEND):
        assert_close(F.scaled_dot_product_attention(ones, ones, ones), ones)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/183484",
    expect="misaligned-address",
    fixed_in={"torch": "2.13"},
)
@example(offset=1)
@given(offset=sizes(0, 8))
def test_any_offset(cuda_device, offset):
    try:
        check_attention(offset, cuda_device)
    except RuntimeError as error:
        if not (offset % 4 and re.search("No available kernel|No viable backend", str(error))):
            raise


@pytest.mark.control
@given(blocks=sizes(0, 8))
def test_aligned_offset(cuda_device, blocks):
    check_attention(4 * blocks, cuda_device)
