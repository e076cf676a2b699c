"""The trainer's memory stays allocated after a weight update by CUDA IPC.

Cause (a hypothesis, as the thread does not say which side lets go first): a shared block that is
dropped before its consumer has released it is set aside, and that release does not free it. It
stays until `ipc_collect`, or until the next shared block is dropped. The tests rebuild that order
with torch alone, and the control is slime's fix.
"""

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

pytestmark = [
    pytest.mark.ranks(
        2, backend="gloo", env={"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}
    ),
    pytest.mark.gpu(memory="2GiB", compute_mode="default"),
]

BUCKET = 2**24  # 64 MiB


def check_update(rank, device, collect):
    # The trainer keeps only the handle, so it drops the bucket before the engine does.
    message = [reduce_tensor(torch.ones(BUCKET, device=device)) if rank == 0 else None]
    dist.broadcast_object_list(message, src=0)
    if rank == 1:
        rebuild, arguments = message[0]
        rebuild(*arguments).cpu()
    dist.barrier()
    if rank == 0:
        if collect:
            torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated(device) == 0


@pytest.mark.repro(
    "https://github.com/THUDM/slime/pull/1731",
    expect="wrong-result",
    cause="hypothesis",
    rebuilt=True,
)
def test_both_sides_drop_the_bucket(process_group, cuda_device):
    check_update(process_group.rank, cuda_device, collect=False)


@pytest.mark.control
def test_trainer_also_collects(process_group, cuda_device):
    check_update(process_group.rank, cuda_device, collect=True)
