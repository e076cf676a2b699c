"""With async scheduling, one step can compute with the inputs of the next.

Cause: a non-blocking copy reads its pinned source only when the stream reaches it, and by then the
host has refilled that buffer. The tests rebuild vLLM's pattern with torch alone, and the control is
its fix.
"""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("streams")]


def upload_and_refill(device, wait):
    staging = torch.ones(8, dtype=torch.int32, pin_memory=True)
    inputs, uploaded = torch.empty_like(staging, device=device), torch.cuda.Event()
    inputs.copy_(staging, non_blocking=True)
    uploaded.record()
    if wait:
        uploaded.synchronize()
    staging.fill_(2)


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/25279",
    expect="race",
    match=r"race \(pinned\)",
    cause="induced",
    rebuilt=True,
)
def test_refill_at_once(cuda_device):
    upload_and_refill(cuda_device, wait=False)


@pytest.mark.control
def test_refill_after_the_event(cuda_device):
    upload_and_refill(cuda_device, wait=True)
