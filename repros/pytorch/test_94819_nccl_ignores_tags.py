"""NCCL ignores the tags of sends and receives, so two messages land in each other's buffers.

Cause: NCCL matches messages by their order alone. Upstream documents this as a limit rather than
a fault, but a tag is still accepted in silence.
"""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, backend="nccl")


def check_tags(receive_order, group):
    if group.rank == 0:
        sent = {tag: torch.full((4,), tag, device=group.device) for tag in (1, 2)}
        for work in [dist.isend(values, dst=1, tag=tag) for tag, values in sent.items()]:
            work.wait()
    else:
        received = {tag: torch.full((4,), 0, device=group.device) for tag in receive_order}
        for work in [dist.irecv(values, src=0, tag=tag) for tag, values in received.items()]:
            work.wait()
        assert {tag: values[0].item() for tag, values in received.items()} == {1: 1, 2: 2}


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/94819", expect="wrong-result")
def test_other_order(process_group):
    check_tags((2, 1), process_group)


@pytest.mark.control
def test_same_order(process_group):
    check_tags((1, 2), process_group)
