"""Replaying a CUDA graph gives an illegal memory access after a larger batch has run eagerly.

Cause: the graph holds the address of a buffer of zeros, which the larger batch replaces. The old
block goes to other tensors, and is unmapped once memory runs short. The tests rebuild vLLM's
pattern with torch alone, and the control is its fix.
"""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize("streams")]

CAPTURED, LARGEST = 256, 512


def replay(first_length, device):
    hidden = torch.ones(CAPTURED, device=device)
    residual = torch.zeros(first_length, device=device)
    hidden.add_(residual[:CAPTURED])  # loads the kernel before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden.add_(residual[:CAPTURED])

    if len(residual) < LARGEST:
        residual = torch.zeros(LARGEST, device=device)
    graph.replay()
    torch.cuda.synchronize()


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/50386",
    expect="race",
    match=r"race \(graph\)",
    cause="induced",
    rebuilt=True,
)
def test_buffer_grows_after_capture(cuda_device):
    replay(CAPTURED, cuda_device)


@pytest.mark.control
def test_largest_buffer_from_the_start(cuda_device):
    replay(LARGEST, cuda_device)
