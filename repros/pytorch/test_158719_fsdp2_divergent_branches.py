"""FSDP2 aborts or hangs in backward when ranks use different parameters.

Cause: each rank reduces only the gradients that it has, so the ranks' buffers differ in size.
torch 2.13 has an opt-in remedy, set_reduce_scatter_unused_params.
"""

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

pytestmark = [
    pytest.mark.ranks(2, backend="gloo", timeout=60),
    pytest.mark.versions(torch=">=2.6"),
]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)])

    def forward(self, inputs, branches):
        return sum(layer(inputs) for layer in self.layers[:branches])


def check_backward(branches):
    model = Branches()
    fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model(torch.ones(1, 4), branches).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/issues/158719", expect="crash", match="EnforceNotMet"
)
def test_one_rank_skips_a_branch(process_group):
    check_backward(branches=2 - process_group.rank)


@pytest.mark.control
def test_same_branches(process_group):
    check_backward(branches=2)
