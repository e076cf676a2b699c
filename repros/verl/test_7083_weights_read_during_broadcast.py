"""The inference engine can load weights that their broadcast has not yet written.

Cause: the checkpoint engine waits only until the broadcast is enqueued, and the loader copies the
buffer on a stream of its own. The tests rebuild verl's pattern with torch alone, in place of Ray's
collectives. The control waits for the GPU, as its fix does.
"""

import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(
    2, backend="nccl", env={"CUDA_LAUNCH_BLOCKING": None, "CUDA_DEVICE_MAX_CONNECTIONS": None}
)


def transfer(buffer, loaded, loader, synchronize):
    dist.broadcast(buffer, src=0)
    if synchronize:
        torch.cuda.synchronize()
    with torch.cuda.stream(loader):
        loaded.copy_(buffer)
    torch.cuda.synchronize()


def check_weights(group, synchronize):
    buffer, loaded = torch.zeros(2, 4, device=group.device)
    loader = torch.cuda.Stream()
    # The first broadcast blocks the host while NCCL connects, which would hide the race.
    transfer(buffer, loaded, loader, synchronize=True)
    if group.rank == 0:
        buffer.copy_(torch.ones(4))
        time.sleep(1)
    transfer(buffer, loaded, loader, synchronize)
    if group.rank == 1:
        assert loaded.tolist() == [1] * 4


@pytest.mark.repro(
    "https://github.com/verl-project/verl/pull/7083",
    expect="wrong-result",
    cause="induced",
    rebuilt=True,
)
def test_load_once_enqueued(process_group):
    check_weights(process_group, synchronize=False)


@pytest.mark.control
def test_load_once_finished(process_group):
    check_weights(process_group, synchronize=True)
