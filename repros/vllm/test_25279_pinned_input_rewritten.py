"""With async scheduling, one step can compute with the inputs of the next.

Cause: a non-blocking copy reads its pinned source only when the stream reaches it, and by then the
host has refilled that buffer. The tests rebuild vLLM's pattern with torch alone, and the control is
its fix.
"""

import pytest
import torch

pytestmark = [pytest.mark.cuda_isolated(env={"CUDA_LAUNCH_BLOCKING": None}), pytest.mark.gpu]

DELAY = 10**9  # GPU cycles: about half a second


def check_upload(device, wait):
    staging = torch.ones(2**20, dtype=torch.int32, pin_memory=True)
    inputs = staging.to(device)  # allocating during the race could synchronize
    uploaded = torch.cuda.Event()

    torch.cuda._sleep(DELAY)  # the previous step is still running
    inputs.copy_(staging, non_blocking=True)
    uploaded.record()
    if wait:
        uploaded.synchronize()
    staging.fill_(2)
    assert inputs.cpu().unique().tolist() == [1]


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/25279",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_refill_at_once(cuda_device):
    check_upload(cuda_device, wait=False)


@pytest.mark.control
def test_refill_after_the_event(cuda_device):
    check_upload(cuda_device, wait=True)
