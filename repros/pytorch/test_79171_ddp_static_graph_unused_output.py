"""DDP with static_graph=True rejects a static model that returns an output the loss ignores.

Cause: in the first iteration DDP passes every output through one autograd node, so the unused
head is recorded as used. Later iterations wait for its gradient in vain.
"""

import pytest
import torch
from hypothesis import example, given
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, inputs):
        return self.first(inputs), self.second(inputs)


def check_training(steps, heads_in_loss):
    model = DistributedDataParallel(TwoHeads(), static_graph=True)
    for _ in range(steps):
        model.zero_grad()
        torch.cat(model(torch.ones(1, 4))[:heads_in_loss]).sum().backward()
    assert model.module.first.weight.grad.eq(1).all()


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/79171",
    expect="exception",
    match="Expected to have finished reduction",
)
@example(steps=3)
@given(steps=sizes(1, 4))
def test_unused_output(process_group, steps):
    check_training(steps, heads_in_loss=1)


@pytest.mark.control
@given(steps=sizes(1, 4))
def test_both_outputs_used(process_group, steps):
    check_training(steps, heads_in_loss=2)
