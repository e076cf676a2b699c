"""SGLang's scheduler dies in mem_get_info with "busy or unavailable" under verl.

Cause (a hypothesis, as the report does not show the mode): the GPU is in exclusive-process mode,
and the trainer already holds its one context. The test reads the mode and never sets it.
Here `set_device` makes the context, so the error should come one line before `mem_get_info`.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.ranks(2, backend="gloo")


def check_second_process(length, rank, device):
    _weights = torch.zeros(length, device=device) if rank == 0 else None
    # Not a barrier, which may itself start CUDA.
    dist.all_reduce(torch.zeros(1))
    if rank == 1:
        torch.cuda.set_device(device)
        free, total = torch.cuda.mem_get_info(device)
        assert 0 < free <= total
    dist.all_reduce(torch.zeros(1))


@pytest.mark.repro(
    "https://github.com/verl-project/verl/issues/1049",
    expect="device-unavailable",
    cause="hypothesis",
    rebuilt=True,
)
@pytest.mark.gpu(compute_mode="exclusive-process", alone=True)
@settings(max_examples=3)
@example(length=1)
@given(length=sizes(1, 2**20))
def test_exclusive_process_mode(process_group, cuda_device, length):
    check_second_process(length, process_group.rank, cuda_device)


@pytest.mark.control
@pytest.mark.gpu(compute_mode="default")
@settings(max_examples=10)
@given(length=sizes(1, 2**20))
def test_default_mode(process_group, cuda_device, length):
    check_second_process(length, process_group.rank, cuda_device)
