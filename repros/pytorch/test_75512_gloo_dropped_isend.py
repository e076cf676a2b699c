"""Dropping the handle of a gloo isend loses the message, and the receiver hangs.

Cause: the handle owns gloo's send buffer, so the send ends with it. The docs say to wait on the
handle, so this is arguably the caller's error; but nothing tells the caller.
"""

import time

import pytest
import torch
import torch.distributed as dist


def check_transfer(rank, keep_handle):
    if rank == 0 and keep_handle:
        dist.isend(torch.ones(4, 4), dst=1).wait()
    elif rank == 0:
        dist.isend(torch.ones(4, 4), dst=1)
    else:
        time.sleep(0.5)
        received = torch.zeros(4, 4)
        dist.recv(received, src=0)
        assert received.eq(1).all()
    dist.barrier()


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/75512", expect="hang")
@pytest.mark.ranks(2, backend="gloo", timeout=4)
def test_handle_dropped(process_group):
    check_transfer(process_group.rank, keep_handle=False)


@pytest.mark.control
@pytest.mark.ranks(2, backend="gloo")
def test_handle_awaited(process_group):
    check_transfer(process_group.rank, keep_handle=True)
