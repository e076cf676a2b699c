"""ZeRO stages 1 and 2 with overlap_comm give wrong gradients, which differ between runs.

Cause: two buffers take the gradients in turn. The reduction stream waits for the compute stream,
but not the reverse, so a buffer is refilled before a slow reduction has read it. The tests rebuild
DeepSpeed's pattern with torch alone, with a delayed copy as the reduction. The control is its fix.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(
        env={"CUDA_LAUNCH_BLOCKING": None, "CUDA_DEVICE_MAX_CONNECTIONS": None}
    ),
    pytest.mark.gpu,
]

DELAY = 10**9  # GPU cycles: about half a second


def reduce_buckets(buffers, reduced, reduction, delay, wait_both_ways):
    compute = torch.cuda.current_stream()
    for bucket, result in enumerate(reduced):
        buffer = buffers[bucket % 2].fill_(bucket + 1)
        reduction.wait_stream(compute)
        if wait_both_ways:
            compute.wait_stream(reduction)
        with torch.cuda.stream(reduction):
            torch.cuda._sleep(delay)
            result.copy_(buffer)
    torch.cuda.synchronize()


def check_buckets(device, wait_both_ways):
    buffers, reduced = torch.zeros(2, 4, device=device), torch.zeros(3, 4, device=device)
    reduction = torch.cuda.Stream()
    # Loading a kernel can synchronize, which would hide the race.
    reduce_buckets(buffers, reduced, reduction, 0, wait_both_ways)
    reduce_buckets(buffers, reduced, reduction, DELAY, wait_both_ways)
    assert reduced.tolist() == [[1] * 4, [2] * 4, [3] * 4]


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/pull/5606",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_only_the_reduction_waits(cuda_device):
    check_buckets(cuda_device, wait_both_ways=False)


@pytest.mark.control
def test_both_streams_wait(cuda_device):
    check_buckets(cuda_device, wait_both_ways=True)
