"""With gradient accumulation, a loss term that bypasses the engine gets too large a gradient.

Cause: the engine divided by the number of micro-batches in a hook on its own outputs. A term that
came from calling the model directly never passed that hook.
"""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [
    pytest.mark.ranks(2, backend="gloo", env={"DS_ACCELERATOR": "cpu"}),
    pytest.mark.versions(deepspeed=">=0.18"),
]


def check_step(bypass):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    layer = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100},
    }
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
    forward = engine.module if bypass else engine
    for _micro_batch in range(2):
        # The gradients of the terms are 1 and 3, so their sum is 4 in each micro-batch.
        main_term = engine(torch.full((1, 4), 1.0)).sum()
        extra_term = forward(torch.full((1, 4), 3.0)).sum()
        engine.backward(main_term + extra_term)
        engine.step()
    assert_close(layer.weight, torch.full((1, 4), -4.0))


@pytest.mark.repro(
    "https://github.com/deepspeedai/DeepSpeed/issues/8224",
    expect="wrong-result",
    match="Tensor-likes are not close",
    fixed_in={"deepspeed": "0.19.6"},
)
def test_term_from_the_module(process_group):
    check_step(bypass=True)


@pytest.mark.control
def test_both_terms_from_the_engine(process_group):
    check_step(bypass=False)
