"""max_pool2d reads far out of bounds with an enormous dilation.

Cause: the window's position overflows 32 bits as it steps by the dilation. The thread shows the
read under compute-sanitizer; it may raise nothing without.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("memcheck")]


def check_pooling(dilation, device):
    values = torch.zeros(5, 10, 24, 24, device=device)
    assert_close(F.max_pool2d(values, 1, dilation=dilation, ceil_mode=True), values)


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/189664",
    expect="sanitizer-finding",
    match="Invalid __global__ read",
)
def test_largest_dilation(cuda_device):
    check_pooling(2**31 - 1, cuda_device)


@pytest.mark.control
def test_no_dilation(cuda_device):
    check_pooling(1, cuda_device)
