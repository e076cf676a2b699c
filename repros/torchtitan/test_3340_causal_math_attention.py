"""Causal attention on DTensors raises on the math backend, which breaks context parallelism.

Cause: that backend makes the causal mask as a plain tensor, and DTensor refuses to add it to the
scores. The fault is in torch, where pytorch#147793 reports it, so the test needs no torchtitan.
"""

import pytest
import torch
import torch.distributed.tensor as dt
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.5")]


def check_attention(is_causal):
    # The dimensions are batch, head, token and feature.
    whole = torch.arange(8.0).cos().view(1, 1, 4, 2)
    tokens = dt.distribute_tensor(whole, init_device_mesh("cpu", (2,)), [dt.Shard(2)])
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(whole, whole, whole, is_causal=is_causal)
        result = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=is_causal)
    assert_close(result.full_tensor(), expected)


@pytest.mark.repro(
    "https://github.com/pytorch/torchtitan/issues/3340",
    expect="exception",
    match="got mixed torch.Tensor and DTensor",
)
def test_causal(process_group):
    check_attention(is_causal=True)


@pytest.mark.control
def test_not_causal(process_group):
    check_attention(is_causal=False)
