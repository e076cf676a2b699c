"""Replaying a CUDA graph gives an illegal memory access after a larger batch has run eagerly.

Cause: the graph holds the address of a buffer of zeros, which the larger batch replaces. The old
block is unmapped once memory runs short, for which `empty_cache` stands here. The tests rebuild
vLLM's pattern with torch alone, and the control is its fix.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(env={"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}),
    pytest.mark.gpu(memory="2GiB"),
]

CAPTURED = 2**24  # 64 MiB, so that the buffer shares its segment with nothing
LARGEST = 2**25


def check_replay(first_length, device):
    hidden = torch.ones(CAPTURED, device=device)
    residual = torch.zeros(first_length, device=device)
    hidden.add_(residual[:CAPTURED])  # loads the kernel before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        hidden.add_(residual[:CAPTURED])

    if len(residual) < LARGEST:
        residual = torch.zeros(LARGEST, device=device)
    torch.cuda.empty_cache()
    graph.replay()
    torch.cuda.synchronize()  # before another allocation can map the old address again
    assert hidden.eq(1).all()


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/50386",
    expect="illegal-memory-access",
    cause="induced",
    rebuilt=True,
)
def test_buffer_grows_after_capture(cuda_device):
    check_replay(CAPTURED, cuda_device)


@pytest.mark.control
def test_largest_buffer_from_the_start(cuda_device):
    check_replay(LARGEST, cuda_device)
