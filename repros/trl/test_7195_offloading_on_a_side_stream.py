"""Activation offloading can save an activation before it has been computed.

Cause: OffloadActivations has its copy stream wait for the default stream, which it has looked up
once. A model that runs on any other stream is not waited for.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.sanitize("streams"),
    pytest.mark.versions(trl=">=1.0"),
]


def train(device, stream):
    from trl.models.activation_offloading import OffloadActivations

    with torch.cuda.stream(stream):
        weight = torch.ones(32, 64, device=device, requires_grad=True)
        with OffloadActivations(use_streams=True):
            loss = (2 * weight).sin().sum()
            loss.backward()


@pytest.mark.repro(
    "https://github.com/huggingface/trl/pull/7195",
    expect="race",
    match=r"race \(stream\)(?s:.*)reads 8,192 bytes in aten\.copy_ at activation_offloading\.py",
    fixed_in={"trl": "1.14"},
)
def test_on_a_side_stream(cuda_device):
    train(cuda_device, torch.cuda.Stream())


@pytest.mark.control
def test_on_the_default_stream(cuda_device):
    train(cuda_device, torch.cuda.default_stream())
