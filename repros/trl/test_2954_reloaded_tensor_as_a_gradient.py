"""With activation offloading, a fused loss's gradient can be overwritten while it is being read.

Cause: such a loss works out its gradient in the forward pass, and its backward returns that saved
tensor itself. OffloadActivations notices only new views of a reloaded tensor, so it does not call
record_stream, and its copy stream reloads a later activation into the same block. No report of
this was found, so the address is that of the change which brought offloading to TRL.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.cuda_isolated(env={"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}),
    pytest.mark.gpu,
    pytest.mark.sanitize("streams"),
    pytest.mark.versions(trl=">=1.0"),
]


class SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, copies):
        context.save_for_backward(2 * hidden)
        context.copies = copies
        return hidden.square().sum()

    @staticmethod
    def backward(context, _):
        [gradient] = context.saved_tensors
        return gradient.clone() if context.copies else gradient, None


def train(device, copies):
    from trl.models.activation_offloading import OffloadActivations

    hidden = torch.ones(32, 64, device=device, requires_grad=True)
    offloading = OffloadActivations(use_streams=True, max_fwd_stash_size=1)
    with offloading:
        for _ in range(8):
            hidden = hidden.sin()
        loss = SumOfSquares.apply(hidden, copies)
    loss.backward()


@pytest.mark.repro(
    "https://github.com/huggingface/trl/pull/2954",
    expect="race",
    match=r"race \(reuse\)(?s:.*)writes 8,192 bytes in aten\._to_copy at activation_offloading\.py",
)
def test_saved_tensor_returned(cuda_device):
    train(cuda_device, copies=False)


@pytest.mark.control
def test_copy_returned(cuda_device):
    train(cuda_device, copies=True)
