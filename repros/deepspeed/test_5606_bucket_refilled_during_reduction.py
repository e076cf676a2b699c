"""ZeRO stages 1 and 2 with overlap_comm give wrong gradients, which differ between runs.

Cause: two buffers take the gradients in turn. The reduction stream waits for the compute stream,
but not the reverse, so a buffer can be refilled before its reduction has ended.
"""

import pytest
import torch
from torch.distributed.elastic.agent.server import api as elastic_api

pytestmark = [
    pytest.mark.ranks(2, backend="nccl"),
    pytest.mark.sanitize("streams"),
    pytest.mark.versions(deepspeed=">=0.14"),
]


def train(device, overlap):
    # The faulty releases import this name, which torch 2.4 has dropped, and never call it here.
    vars(elastic_api).setdefault("_get_socket_with_port", None)
    import deepspeed

    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        # Each layer fills a bucket, so the third comes back to the first buffer.
        "zero_optimization": {"stage": 2, "overlap_comm": overlap, "reduce_bucket_size": 64},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 8, device=device)).sum())
    engine.step()


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/pull/5606",
    expect="race",
    match=r"default stream writes 256 bytes in aten\.copy_ at stage_1_and_2\.py",
    fixed_in={"deepspeed": "0.14.3"},
)
def test_with_overlap(process_group):
    train(process_group.device, overlap=True)


@pytest.mark.control
def test_without_overlap(process_group):
    train(process_group.device, overlap=False)
