"""Flash and memory-efficient attention cannot launch with a batch of 65,536.

Cause: the batch is laid along a grid axis that ends at 65,535. The fix splits the batch, for the
memory-efficient kernel only. CUDA 13 words the error as "invalid argument".
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(capability=">=8.0", memory="2GiB")]

URL = "https://github.com/pytorch/pytorch/issues/146704"
LAUNCH_ERRORS = ("invalid-configuration", "invalid-argument")
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def check_attention(batch, backend, device):
    ones = torch.ones(batch, 8, 4, 64, dtype=torch.float16, device=device)
    with sdpa_kernel(backend):
        assert F.scaled_dot_product_attention(ones, ones, ones).sub_(1).abs_().max() < 0.01


@pytest.mark.repro(URL, expect=LAUNCH_ERRORS)
@example(batch=65_536)
@given(batch=sizes(1, 70_000))
def test_flash(cuda_device, batch):
    check_attention(batch, FLASH, cuda_device)


@pytest.mark.repro(URL, expect=LAUNCH_ERRORS, fixed_in={"torch": "2.8"})
@example(batch=65_536)
@given(batch=sizes(1, 70_000))
def test_memory_efficient(cuda_device, batch):
    check_attention(batch, EFFICIENT, cuda_device)


@pytest.mark.control
@settings(max_examples=50)
@given(batch=sizes(1, 65_535), flash=st.booleans())
def test_batch_within_the_grid(cuda_device, batch, flash):
    check_attention(batch, FLASH if flash else EFFICIENT, cuda_device)
