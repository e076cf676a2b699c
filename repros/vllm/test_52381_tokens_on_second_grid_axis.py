"""A fused kernel fails to launch on 65,536 tokens, with "Triton Error [CUDA]: invalid argument".

Cause: the tokens lie along the grid's second axis, which CUDA limits to 65,535 programs. This file
rebuilds that launch with Triton alone, so no release can fix it.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(), pytest.mark.versions(triton=">=3")]

TOKENS = 65_536


def check_launch(device, token_axis):
    global tl  # Triton looks for it among a kernel's globals
    import triton
    import triton.language as tl

    @triton.jit
    def number_tokens(out, AXIS: tl.constexpr):
        token = tl.program_id(AXIS)
        tl.store(out + token, token)

    out = torch.zeros(TOKENS, dtype=torch.int32, device=device)
    grid = (1, TOKENS) if token_axis == 1 else (TOKENS, 1)
    number_tokens[grid](out, token_axis)
    assert_close(out, torch.arange(TOKENS, dtype=out.dtype, device=device))


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/52381",
    expect="invalid-argument",
    match=r"Triton Error \[CUDA\]: invalid argument",
    cause="induced",
    rebuilt=True,
)
def test_second_axis(cuda_device):
    check_launch(cuda_device, token_axis=1)


@pytest.mark.control
def test_first_axis(cuda_device):
    check_launch(cuda_device, token_axis=0)
