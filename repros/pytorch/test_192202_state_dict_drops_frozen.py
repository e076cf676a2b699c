"""set_optimizer_state_dict silently drops the state of parameters that are frozen just then.

Cause: loading keeps only the entries whose parameter has requires_grad set.
"""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict

pytestmark = pytest.mark.ranks(1, backend="gloo")


def new_trainer():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    return model, torch.optim.AdamW(model.parameters())


def check_restore(freeze):
    model, optimizer = new_trainer()
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    saved = state_dict.get_optimizer_state_dict(model, optimizer)

    model, optimizer = new_trainer()
    model[0].requires_grad_(not freeze)
    state_dict.set_optimizer_state_dict(model, optimizer, optim_state_dict=saved)
    assert len(optimizer.state) == 4


@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/192202", expect="wrong-result")
def test_one_layer_frozen(process_group):
    check_restore(freeze=True)


@pytest.mark.control
def test_nothing_frozen(process_group):
    check_restore(freeze=False)
