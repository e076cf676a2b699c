"""The fused MoE layer makes an illegal memory access when more than 2^20 rows are routed.

Cause: the up projection multiplies 32-bit row numbers by the stride of its output, here 2048, so
it stores the late rows in front of that buffer. Only the backward pass reads them, so the trigger
can pass if that memory happens to be mapped. The hidden size plays no part, and is small here.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [
    pytest.mark.cuda_isolated(),
    pytest.mark.gpu(capability=">=8.0", memory="10GiB"),
    pytest.mark.versions(triton=">=3", liger_kernel=">=0.8"),
]

EXPERTS, HIDDEN, INTERMEDIATE = 8, 64, 1024
TOO_MANY_TOKENS = 135_000
TOKENS_THAT_FIT = 131_000


def check_last_token(tokens, device):
    from liger_kernel.ops import fused_moe_kernels
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    from triton.runtime import Autotuner

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            del kernel.configs[1:]  # compiling all of them takes minutes

    torch.manual_seed(0)
    inputs = torch.randn(tokens, HIDDEN, device=device).half()
    gate_up = torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN, device=device).half() / HIDDEN**0.5
    down = torch.randn(EXPERTS, HIDDEN, INTERMEDIATE, device=device).half() / INTERMEDIATE**0.5
    # Every token goes to every expert, with equal weights.
    routes = torch.arange(EXPERTS, dtype=torch.int32, device=device).repeat(tokens, 1)
    weights = inputs.new_full(routes.shape, 1 / EXPERTS)
    mixed = LigerFusedMoEFunction.apply(inputs, gate_up, down, routes, weights)

    gate, up = (gate_up.float() @ inputs[-1].float()).chunk(2, dim=1)
    expected = torch.einsum("ehi,ei->h", down.float(), F.silu(gate) * up) / EXPERTS
    assert_close(mixed[-1].float(), expected, atol=0.01, rtol=0)


@pytest.mark.repro(
    "https://github.com/linkedin/Liger-Kernel/pull/1248",
    expect=("illegal-memory-access", "wrong-result"),
    fixed_in={"liger_kernel": "0.8.1"},
)
def test_past_2_31(cuda_device):
    check_last_token(TOO_MANY_TOKENS, cuda_device)


@pytest.mark.control
def test_fewer_tokens(cuda_device):
    check_last_token(TOKENS_THAT_FIT, cuda_device)
