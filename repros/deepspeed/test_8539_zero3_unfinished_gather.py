"""With gloo, ZeRO-3's GatheredParameters can show a parameter before its values have arrived.

Cause: it starts one asynchronous gather for each parameter and waits only for the last. Gloo runs
them on separate threads, so a small bias can overtake a large weight.
"""

import pytest
import torch

pytestmark = [
    pytest.mark.ranks(2, backend="gloo", env={"DS_ACCELERATOR": "cpu"}),
    pytest.mark.sanitize("streams"),
    pytest.mark.versions(deepspeed=">=0.18"),
]


def read_gathered_weight(with_bias):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    layer = torch.nn.Linear(8, 8)
    deepspeed.zero.Init(module=layer, dtype=torch.float32)
    parameters = [layer.weight, layer.bias] if with_bias else [layer.weight]
    with deepspeed.zero.GatheredParameters(parameters):
        layer.weight.detach().clone()


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/pull/8539",
    expect="race",
    match=r"gloo writes 256 bytes in all_gather",
    fixed_in={"deepspeed": "0.19.8"},
)
def test_weight_and_bias(process_group):
    read_gathered_weight(with_bias=True)


@pytest.mark.control
def test_weight_alone(process_group):
    read_gathered_weight(with_bias=False)
