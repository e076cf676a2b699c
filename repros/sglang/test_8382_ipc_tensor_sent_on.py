"""A scheduler cannot pass a tensor that came by CUDA IPC on to the other ranks.

Cause: torch exports a handle only for memory that the process itself has allocated. That is a
stated limit of torch, and the tests meet it with torch alone. Their ranks stand for SGLang's
tokenizer, its first scheduler and its second.
"""

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

pytestmark = [
    pytest.mark.ranks(
        3, backend="gloo", env={"PYTORCH_CUDA_ALLOC_CONF": None, "PYTORCH_ALLOC_CONF": None}
    ),
    pytest.mark.gpu(memory="4GiB", compute_mode="default"),
]


def check_relay(rank, device, clone):
    features = torch.tensor([1, 2, 3], device=device) if rank == 0 else None
    for sender in (0, 1):
        message = [reduce_tensor(features) if rank == sender else None]
        dist.broadcast_object_list(message, src=sender)
        if rank == sender + 1:
            rebuild, arguments = message[0]
            features = rebuild(*arguments).clone() if clone else rebuild(*arguments)
    assert features.tolist() == [1, 2, 3]
    dist.barrier()  # a sender must outlive the use of its memory


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/pull/8382",
    expect="exception",
    match="Attempted to send CUDA tensor received from another process",
    cause="induced",
    rebuilt=True,
)
def test_received_tensor(process_group, cuda_device):
    check_relay(process_group.rank, cuda_device, clone=False)


@pytest.mark.control
def test_clone_of_received_tensor(process_group, cuda_device):
    check_relay(process_group.rank, cuda_device, clone=True)
