"""Nearest interpolation in channels_last leaves the last samples of a huge output as zeros.

Cause: the channels_last kernel counts output elements in 32 bits.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="14GiB")]

SAMPLE = (256, 512, 512)


def check_last_sample(batch, layout, device):
    torch.cuda.empty_cache()
    images = torch.empty(batch, *SAMPLE, dtype=torch.bfloat16, device=device, memory_format=layout)
    assert F.interpolate(images.fill_(1), scale_factor=2)[-1].eq(1).all()


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/141831",
    expect="wrong-result",
    fixed_in={"torch": "2.7"},
)
@example(batch=17)
@given(batch=sizes(1, 17))
def test_channels_last(cuda_device, batch):
    check_last_sample(batch, torch.channels_last, cuda_device)


@pytest.mark.control
@settings(max_examples=5)
@example(batch=17)
@given(batch=sizes(1, 17))
def test_contiguous(cuda_device, batch):
    check_last_sample(batch, torch.contiguous_format, cuda_device)
