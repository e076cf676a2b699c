"""A request with a tiny temperature trips a device-side assert in sampling.

Cause: float16 logits overflow when they are divided by the temperature, so their softmax is NaN.
The tests rebuild vLLM's sampler with torch alone. The report's assert is in the kernel that
samples; a newer torch asserts a step earlier, where it checks the probabilities. That pull request
was closed, and the fix came with https://github.com/vllm-project/vllm/pull/2937.
"""

import pytest
import torch

pytestmark = [pytest.mark.cuda_isolated, pytest.mark.gpu, pytest.mark.versions(torch=">=2.6")]


def check_sample(dtype, device):
    logits = torch.tensor([[3.0, 11.0, -2.0]], dtype=dtype, device=device)
    probabilities = torch.softmax(logits / 1e-4, dim=-1, dtype=torch.float32)
    assert torch.multinomial(probabilities, 1, replacement=True).item() == 1


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/890",
    expect="device-side-assert",
    cause="induced",
    rebuilt=True,
)
def test_float16_logits(cuda_device):
    check_sample(torch.float16, cuda_device)


@pytest.mark.control
def test_float32_logits(cuda_device):
    check_sample(torch.float32, cuda_device)
