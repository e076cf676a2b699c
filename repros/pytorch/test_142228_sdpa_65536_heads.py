"""Memory-efficient attention cannot launch with 65,536 heads.

Cause: the heads are laid along the grid's y axis, which ends at 65,535. CUDA 13 words the
error as "invalid argument".
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.cuda_isolated()

BACKEND = SDPBackend.EFFICIENT_ATTENTION


def check_attention(heads, device):
    ones = torch.ones(1, heads, 10, 16, device=device)
    with sdpa_kernel(BACKEND):
        assert_close(F.scaled_dot_product_attention(ones, ones, ones), ones)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/142228",
    expect=("invalid-configuration", "invalid-argument"),
)
@example(heads=65_536)
@given(heads=sizes(1, 70_000))
def test_many_heads(cuda_device, heads):
    check_attention(heads, cuda_device)


@pytest.mark.control
@given(heads=sizes(1, 65_535))
def test_heads_within_the_grid(cuda_device, heads):
    check_attention(heads, cuda_device)
