"""RMSNorm reads and writes at wrong addresses when it has more than 2^23 rows of width 256.

Cause: many narrow rows go to a second kernel, which takes them in blocks. It kept its 32-bit row
offsets when those of the first were widened (https://github.com/linkedin/Liger-Kernel/pull/804).
"""

import pytest
import torch
import torch.distributed.tensor  # Liger up to 0.8.0 uses it without an import
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [
    pytest.mark.cuda_isolated(),
    pytest.mark.gpu(memory="10GiB"),
    pytest.mark.versions(triton=">=3", liger_kernel=">=0.6"),
]

WIDTH = 256
ROWS_THAT_FIT = 2**23


def check_last_row(rows, device):
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    values = torch.empty(rows, WIDTH, dtype=torch.float16, device=device)
    values[-1] = torch.arange(WIDTH, device=device).sin()
    normed = LigerRMSNormFunction.apply(values, values.new_ones(WIDTH), 1e-6)
    assert_close(normed[-1], F.rms_norm(values[-1], [WIDTH], eps=1e-6), atol=0.01, rtol=0)


@pytest.mark.repro(
    "https://github.com/linkedin/Liger-Kernel/issues/1483",
    expect=("illegal-memory-access", "wrong-result"),
    fixed_in={"liger_kernel": "0.8.4"},
)
def test_past_2_31(cuda_device):
    check_last_row(ROWS_THAT_FIT + 1, cuda_device)


@pytest.mark.control
def test_one_row_fewer(cuda_device):
    check_last_row(ROWS_THAT_FIT, cuda_device)
