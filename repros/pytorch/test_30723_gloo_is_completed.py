"""A gloo isend or irecv never reports completion, so a loop that polls it never ends.

Cause: only wait() marks gloo's send and receive work as completed.
"""

import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, backend="gloo")


def start_transfer(rank):
    return dist.isend(torch.ones(4), dst=0) if rank == 1 else dist.irecv(torch.empty(4), src=1)


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/30723", expect="wrong-result")
def test_polling(process_group):
    work = start_transfer(process_group.rank)
    deadline = time.monotonic() + 2
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert work.is_completed()


@pytest.mark.control
def test_waiting(process_group):
    work = start_transfer(process_group.rank)
    work.wait()
    assert work.is_completed()
