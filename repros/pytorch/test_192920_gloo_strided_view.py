"""gloo's broadcast sends a strided view's storage in place of its values.

Cause: gloo is handed the view's data pointer and length, as if the elements were packed.
The copy that repaired gather never reached the other collectives.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from torch.testing import assert_close

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


def column(rows, rank):
    return (torch.arange(rows * 2.0) + 100 * rank).view(rows, 2)[:, 0]


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/192920", expect="wrong-result")
@example(rows=4)
@given(rows=sizes(1, 4096))
def test_strided_view(process_group, rows):
    received = column(rows, process_group.rank)
    dist.broadcast(received, src=0)
    assert_close(received, column(rows, rank=0))


@pytest.mark.control
@given(rows=sizes(1, 4096))
def test_contiguous_copy(process_group, rows):
    received = column(rows, process_group.rank).contiguous()
    dist.broadcast(received, src=0)
    assert_close(received, column(rows, rank=0))
