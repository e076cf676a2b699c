"""SwiGLU corrupts memory, or faults, once its input has more than 2^31 elements.

Cause: the kernel multiplies its 32-bit program id by the row stride, so the offset of a late row
wraps to a negative number. GeGLU has the same fault.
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

WIDTH = 32_768
ROWS_THAT_FIT = 2**16


def check_last_row(rows, device):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    values = torch.empty(rows, WIDTH, dtype=torch.float16, device=device)
    values[-1] = torch.arange(WIDTH, device=device).sin()
    gated = LigerSiLUMulFunction.apply(values, values)
    assert_close(gated[-1], F.silu(values[-1]) * values[-1], atol=0.01, rtol=0)


@pytest.mark.repro(
    "https://github.com/linkedin/Liger-Kernel/pull/251",
    expect=("illegal-memory-access", "wrong-result"),
    fixed_in={"liger_kernel": "0.3.1"},
)
def test_past_2_31(cuda_device):
    check_last_row(ROWS_THAT_FIT + 1, cuda_device)


@pytest.mark.control
def test_one_row_fewer(cuda_device):
    check_last_row(ROWS_THAT_FIT, cuda_device)
