"""Speculative decoding with overlap dies of a device-side assert, "index out of bounds".

Cause: the indices are allocated on the default stream and read on the forward stream. They lose
their last reference before that read has run, and the allocator gives their block to the next
tensor. The tests rebuild SGLang's pattern with torch alone, and the control is its fix.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(
        env={
            "CUDA_LAUNCH_BLOCKING": None,
            "CUDA_DEVICE_MAX_CONNECTIONS": None,
            "PYTORCH_CUDA_ALLOC_CONF": None,
            "PYTORCH_ALLOC_CONF": None,
        }
    ),
    pytest.mark.gpu,
]

DELAY = 10**9  # GPU cycles: about half a second


def look_up(table, forward, delay, record_stream):
    indices = torch.full((8,), 3, device=table.device)
    forward.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(forward):
        torch.cuda._sleep(delay)
        if record_stream:
            indices.record_stream(forward)
        found = table[indices]
    del indices
    _next_tensor = torch.full((8,), 2**30, device=table.device)
    torch.cuda.synchronize()
    return found.tolist()


def check_look_up(device, record_stream):
    table, forward = torch.arange(16, device=device), torch.cuda.Stream()
    # Loading a kernel or allocating a segment can synchronize, which would hide the race.
    look_up(table, forward, 0, record_stream=True)
    assert look_up(table, forward, DELAY, record_stream) == [3] * 8


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/pull/18958",
    expect="device-side-assert",
    cause="induced",
    rebuilt=True,
)
def test_stream_not_recorded(cuda_device):
    check_look_up(cuda_device, record_stream=False)


@pytest.mark.control
def test_stream_recorded(cuda_device):
    check_look_up(cuda_device, record_stream=True)
