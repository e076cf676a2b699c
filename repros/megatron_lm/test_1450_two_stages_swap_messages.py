"""With two interleaved pipeline stages, the forward and the backward message swap places.

Cause: the previous and the next stage are the same peer, and NCCL pairs messages by their order
alone. Each rank sends backward first, but receives the forward message first. This is the
reporter's account. The tests rebuild Megatron-LM's exchange of shapes with torch alone.
"""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, backend="nccl")

SHAPES = {"activation": [96, 1, 512], "gradient": [64, 1, 512]}


def check_exchange(receive_order, group):
    peer = 1 - group.rank
    received = {name: torch.tensor([0, 0, 0], device=group.device) for name in SHAPES}
    batch = []
    for outgoing, incoming in zip(("gradient", "activation"), receive_order, strict=True):
        shape = torch.tensor(SHAPES[outgoing], device=group.device)
        batch.append(dist.P2POp(dist.isend, shape, peer))
        batch.append(dist.P2POp(dist.irecv, received[incoming], peer))
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert {name: shape.tolist() for name, shape in received.items()} == SHAPES


@pytest.mark.repro(
    "https://github.com/NVIDIA/Megatron-LM/issues/1450",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_activation_received_first(process_group):
    check_exchange(("activation", "gradient"), process_group)


@pytest.mark.control
def test_gradient_received_first(process_group):
    check_exchange(("gradient", "activation"), process_group)
