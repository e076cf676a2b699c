"""The functional all_gather sometimes raises for a complex tensor that requires a gradient.

Cause (a hypothesis): the result is a complex view of a real buffer, which gloo's thread fills in
place. If it does so before the view is used, autograd takes that for a forbidden write.

No report was found in PyTorch's issues and pull requests (January 2027), searching for "functional
collectives all_gather_tensor complex requires_grad view modified inplace", "DTensor complex dtype
functional collectives view_as_real autograd error" and "functional collectives support complex
tensors DTensor redistribute".
"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_gradient(dtype):
    x = torch.ones(1, dtype=dtype, requires_grad=True)
    for _ in range(500):
        x.grad = None
        functional.all_gather_tensor(x, 0, dist.group.WORLD).real.sum().backward()
        assert_close(x.grad, torch.full_like(x, 2))


@pytest.mark.repro(
    "pytorch/functional-complex-gradient",
    expect="exception",
    match="has been modified inplace",
    cause="hypothesis",
)
def test_complex(process_group):
    check_gradient(torch.complex64)


@pytest.mark.control
def test_real(process_group):
    check_gradient(torch.float32)
