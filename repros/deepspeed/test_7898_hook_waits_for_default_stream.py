"""ZeRO stage 3 reduces gradients that are not yet written, and the weights turn to NaN.

Cause: the hook that copies a gradient waits for the default stream, but backward runs on the stream
of its forward. The tests rebuild DeepSpeed's pattern with torch alone, and the control is its fix.
Here the early copy finds the previous step's gradient, and not uninitialised memory.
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


def accumulate_gradient(weight, compute, delay):
    compute.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(compute):
        output = 3 * weight
        output.register_hook(lambda _: torch.cuda._sleep(delay))
        output.sum().backward()
    torch.cuda.synchronize()


def check_bucket(device, awaited_stream):
    weight = torch.ones(4, device=device, requires_grad=True)
    weight.grad, bucket = torch.zeros_like(weight), torch.zeros_like(weight)
    compute, reduction = torch.cuda.Stream(), torch.cuda.Stream()

    def copy_to_bucket(parameter):
        reduction.wait_stream(awaited_stream())
        with torch.cuda.stream(reduction):
            bucket.copy_(parameter.grad)

    weight.register_post_accumulate_grad_hook(copy_to_bucket)
    # Loading a kernel or allocating a segment can synchronize, which would hide the race.
    accumulate_gradient(weight, compute, 0)
    accumulate_gradient(weight, compute, DELAY)
    assert bucket.tolist() == [6] * 4


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/pull/7898",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_wait_for_default_stream(cuda_device):
    check_bucket(cuda_device, torch.cuda.default_stream)


@pytest.mark.control
def test_wait_for_current_stream(cuda_device):
    check_bucket(cuda_device, torch.cuda.current_stream)
