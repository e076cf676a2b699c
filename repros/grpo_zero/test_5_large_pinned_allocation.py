"""zeros_like(pin_memory=True) of a large parameter gives "CUDA error: invalid argument".

Cause (a hypothesis, from the kernel's source): torch rounds the 1.16 GiB request up to 2 GiB, and
an unpatched Linux 6.11 cannot pin that much in one call. The reported size is borderline; one
byte over 2 GiB becomes 4 GiB, and should always fail there. Linux 6.12 has the fix, and so
do some builds of 6.11. The larger case needs 4 GiB of host memory that can be pinned.
"""

import pytest
import torch
from hypothesis import given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = [pytest.mark.cuda_isolated(), pytest.mark.gpu(memory="2GiB")]


def check_optimizer_state(rows, pinned, device):
    parameter = torch.empty(rows, 2048, dtype=torch.bfloat16, device=device)
    state = torch.zeros_like(parameter, device="cpu", dtype=torch.float32, pin_memory=pinned)
    assert not state.any()
    assert state.is_pinned() == pinned


@pytest.mark.repro(
    "https://github.com/policy-gradient/GRPO-Zero/issues/5",
    expect="invalid-argument",
    match="CUDA error: invalid argument",
    introduced_in={"linux": "6.11"},
    fixed_in={"linux": "6.12"},
    cause="hypothesis",
    hazard="on Linux 6.11 a failed pin can leak its RAM until reboot",
)
@pytest.mark.parametrize("rows", [151_936, 2**18 + 1], ids=["as-reported", "over-2GiB"])
def test_pinned(cuda_device, rows):
    check_optimizer_state(rows, True, cuda_device)


@pytest.mark.control
def test_unpinned(cuda_device):
    check_optimizer_state(151_936, False, cuda_device)


@pytest.mark.control
@settings(max_examples=20)
@given(rows=sizes(1, 2**15))
def test_pinned_in_pieces_of_256_mib(cuda_device, rows):
    check_optimizer_state(rows, True, cuda_device)
