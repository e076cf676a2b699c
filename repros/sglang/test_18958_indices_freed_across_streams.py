"""Speculative decoding with overlap dies of a device-side assert, "index out of bounds".

Cause: the indices are allocated on the default stream and read on the forward stream. They lose
their last reference before that read has run, and the allocator gives their block to the next
tensor. The tests rebuild SGLang's pattern with torch alone, and the control is its fix.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(env={"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}),
    pytest.mark.gpu,
    pytest.mark.sanitize("streams"),
]


def look_up(device, record_stream):
    table, forward = torch.arange(16, device=device), torch.cuda.Stream()
    indices = torch.full((8,), 3, device=device)
    forward.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(forward):
        if record_stream:
            indices.record_stream(forward)
        table[indices]
    del indices
    torch.full((8,), 5, device=device)
    torch.cuda.synchronize()


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/pull/18958",
    expect="race",
    match=r"race \(reuse\)",
    cause="induced",
    rebuilt=True,
)
def test_stream_not_recorded(cuda_device):
    look_up(cuda_device, record_stream=False)


@pytest.mark.control
def test_stream_recorded(cuda_device):
    look_up(cuda_device, record_stream=True)
