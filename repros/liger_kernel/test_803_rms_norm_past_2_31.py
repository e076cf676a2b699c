"""RMSNorm makes an illegal memory access on a sequence of more than 2^19 tokens of width 4096.

Cause: the kernel multiplies its 32-bit program id by the row stride, which wraps at 2^31
elements. Where the wrapped address happens to be mapped, the row is silently wrong.
"""

import pytest
import torch
import torch.distributed.tensor  # Liger up to 0.8.0 uses it without an import
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [
    pytest.mark.cuda_isolated(),
    pytest.mark.gpu(memory="10GiB"),
    pytest.mark.versions(triton=">=3", liger_kernel=">=0.3"),
]

WIDTH = 4096
ROWS_THAT_FIT = 2**19


def check_last_row(rows, device):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    values = torch.empty(rows, WIDTH, dtype=torch.float16, device=device)
    values[-1] = torch.arange(WIDTH, device=device).sin()
    normed = LigerRMSNormFunction.apply(values, values.new_ones(WIDTH), 1e-6)
    assert_close(normed[-1], F.rms_norm(values[-1], [WIDTH], eps=1e-6), atol=0.01, rtol=0)


@pytest.mark.repro(
    "https://github.com/linkedin/Liger-Kernel/issues/803",
    expect=("illegal-memory-access", "wrong-result"),
    fixed_in={"liger_kernel": "0.6.1"},
)
def test_past_2_31(cuda_device):
    check_last_row(ROWS_THAT_FIT + 1, cuda_device)


@pytest.mark.control
def test_one_row_fewer(cuda_device):
    check_last_row(ROWS_THAT_FIT, cuda_device)
