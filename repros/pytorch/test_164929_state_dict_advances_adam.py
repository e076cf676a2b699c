"""Reading a new optimizer's state for a checkpoint changes the training that follows.

Cause: get_optimizer_state_dict creates the state by a step with zero gradients, and that step
stays in Adam's count.
"""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

pytestmark = pytest.mark.ranks(1, backend="gloo")


def steps_counted_after_one(read_state):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    if read_state:
        get_optimizer_state_dict(model, optimizer)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return optimizer.state[model.weight]["step"]


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/164929", expect="wrong-result")
def test_state_read_first(process_group):
    assert steps_counted_after_one(read_state=True) == 1


@pytest.mark.control
def test_state_left_alone(process_group):
    assert steps_counted_after_one(read_state=False) == 1
