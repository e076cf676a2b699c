"""Cross-entropy gives a wrong loss, with no error, for logits whose first two axes are swapped.

Cause: the input is copied only if its last stride is not 1, yet the kernel steps through all rows
by the stride before that. This file rebuilds the check and the kernel with Triton alone, so no
release can fix it.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(), pytest.mark.versions(triton=">=3")]


def transposed_logits(device):
    torch.manual_seed(0)
    # The kernel runs past the logits. The spare half keeps it within the allocation.
    return torch.randn(2, 4, 2, 8, device=device)[0].transpose(0, 1)


def check_loss(logits):
    global tl  # Triton looks for it among a kernel's globals
    import triton
    import triton.language as tl

    @triton.jit
    def cross_entropy(logits, targets, losses, row_stride, VOCABULARY: tl.constexpr):
        row = tl.program_id(0)
        start = logits + row * row_stride
        total = tl.sum(tl.exp(tl.load(start + tl.arange(0, VOCABULARY))), axis=0)
        tl.store(losses + row, tl.log(total) - tl.load(start + tl.load(targets + row)))

    batch, length, vocabulary = logits.shape
    targets = torch.randint(vocabulary, (batch * length,), device=logits.device)
    losses = logits.new_zeros(batch * length)
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    cross_entropy[(batch * length,)](logits, targets, losses, logits.stride(-2), vocabulary)
    expected = F.cross_entropy(logits.flatten(0, 1), targets, reduction="none")
    assert_close(losses, expected, atol=1e-4, rtol=0)


@pytest.mark.repro(
    "https://github.com/NVIDIA/TransformerEngine/issues/2734",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_transposed(cuda_device):
    check_loss(transposed_logits(cuda_device))


@pytest.mark.control
def test_contiguous_copy(cuda_device):
    check_loss(transposed_logits(cuda_device).contiguous())
