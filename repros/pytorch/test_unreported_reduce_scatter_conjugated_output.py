"""reduce_scatter leaves an output that is a conjugate view unwritten.

Cause (a hypothesis): the op's schema does not say that it writes to its outputs. So the dispatcher
resolves the conjugation into a copy, as for any input, and the result goes there.

No report was found in PyTorch's issues and pull requests (January 2027), searching for
"torch.distributed reduce_scatter conjugated output tensor not written conj bit", "c10d ops
conjugate fallback lazy conj collective silently copies" and "pytorch distributed complex tensor
is_conj view collective wrong result".
"""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]


def check_reduce_scatter(output):
    dist.reduce_scatter(output, [torch.tensor([1j]), torch.tensor([1j])])
    assert_close(output, torch.tensor([2j]))


@pytest.mark.repro(
    "pytorch/reduce-scatter-conjugated-output", expect="wrong-result", cause="hypothesis"
)
def test_conjugate_view(process_group):
    check_reduce_scatter(torch.zeros(1, dtype=torch.complex64).conj())


@pytest.mark.control
def test_plain_output(process_group):
    check_reduce_scatter(torch.zeros(1, dtype=torch.complex64))
