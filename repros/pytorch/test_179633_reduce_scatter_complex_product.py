"""The functional reduce_scatter gives a wrong product of complex numbers.

Cause: it reduces them as pairs of reals, which is right only for a sum or an average. The pull
request describes this for the plain reduce_scatter, and has it refuse the call as all_reduce does.
On gloo the plain form refuses already.
"""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives

# Older functional collectives, such as those of torch 2.7, take no complex numbers.
pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(torch=">=2.13")]

NUMBER = 1 + 2j


def reduce_scatter(op, group):
    return collectives.reduce_scatter_tensor(torch.full((2,), NUMBER), op, 0, group).tolist()


@pytest.mark.repro("https://github.com/pytorch/pytorch/pull/179633", expect="wrong-result")
def test_product(process_group):
    try:
        product = reduce_scatter("product", process_group.group)
    except (RuntimeError, ValueError) as refusal:
        assert "complex" in str(refusal)
    else:
        assert product == [NUMBER * NUMBER]


@pytest.mark.control
def test_sum(process_group):
    assert reduce_scatter("sum", process_group.group) == [NUMBER + NUMBER]
