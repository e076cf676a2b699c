"""With async scheduling, the host can read stale counts of accepted tokens.

Cause: the counts come to a pinned buffer by a non-blocking copy, and nothing waits between that
copy and the read. The tests rebuild vLLM's pattern with torch alone, and the control is its fix.
"""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("streams")]


def check_download(device, wait):
    accepted = torch.tensor([3, 1, 2], device=device)
    on_host, downloaded = torch.zeros(3, dtype=accepted.dtype, pin_memory=True), torch.cuda.Event()
    on_host.copy_(accepted, non_blocking=True)
    downloaded.record()
    if wait:
        downloaded.synchronize()
    assert on_host.tolist() == [3, 1, 2]


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/36013",
    expect="race",
    match=r"race \(pinned\)",
    cause="induced",
    rebuilt=True,
)
def test_read_at_once(cuda_device):
    check_download(cuda_device, wait=False)


@pytest.mark.control
def test_read_after_the_event(cuda_device):
    check_download(cuda_device, wait=True)
