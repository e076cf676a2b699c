"""The inference engine can load weights that their broadcast has not yet written.

Cause: the checkpoint engine waits only until the broadcast is enqueued, and the loader copies the
buffer on a stream of its own. The tests rebuild verl's pattern with torch alone, in place of Ray's
collectives. The control waits for the GPU, as its fix does.
"""

import pytest
import torch
import torch.distributed as dist

pytestmark = [pytest.mark.ranks(2, backend="nccl"), pytest.mark.sanitize("streams")]


def transfer(group, synchronize):
    buffer, loaded = torch.ones(2, 4, device=group.device)
    torch.cuda.synchronize()
    dist.broadcast(buffer, src=0)
    if synchronize:
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loaded.copy_(buffer)
    torch.cuda.synchronize()


@pytest.mark.repro(
    "https://github.com/verl-project/verl/pull/7083",
    expect="race",
    match=r"writes 16 bytes in broadcast",
    cause="induced",
    rebuilt=True,
)
def test_load_once_enqueued(process_group):
    transfer(process_group, synchronize=False)


@pytest.mark.control
def test_load_once_finished(process_group):
    transfer(process_group, synchronize=True)
