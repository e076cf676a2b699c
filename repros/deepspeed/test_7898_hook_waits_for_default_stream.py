"""ZeRO stage 3 reduces gradients that are not yet written, and the weights turn to NaN.

Cause: the hook that copies a gradient waits for the default stream, but backward runs on the stream
of its forward.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.ranks(2, backend="nccl"),
    pytest.mark.sanitize("streams"),
    pytest.mark.versions(deepspeed=">=0.18"),
]


def train(device, stream):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "overlap_comm": True, "reduce_bucket_size": 1000},
    }
    with torch.cuda.stream(stream):
        model = torch.nn.Linear(8, 8, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        torch.cuda.synchronize()
        engine.backward(engine(torch.ones(1, 8, device=device)).sum())


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/pull/7898",
    expect="race",
    match=r"reads 256 bytes in aten\.copy_ at stage3\.py",
    fixed_in={"deepspeed": "0.18.8"},
)
def test_on_a_side_stream(process_group):
    train(process_group.device, torch.cuda.Stream())


@pytest.mark.control
def test_on_the_default_stream(process_group):
    train(process_group.device, torch.cuda.default_stream())
