"""Sending weights to the inference process gives "CUDA driver error: invalid argument".

Cause (a hypothesis, as the report has no log): the trainer has expandable segments on. By 2.9,
torch first asks for a fabric handle for each segment. A GPU without a fabric grants one, and then
refuses to export it for CUDA IPC (https://github.com/pytorch/pytorch/pull/173606). The first test
induces the same text at that call by making segments unexportable, so no fix can make it pass.
The second does as the report: a producer with expandable segments, and a consumer without.
"""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from torch.multiprocessing.reductions import reduce_tensor

from pytest_cudarepro.strategies import sizes

pytestmark = pytest.mark.gpu(memory="4GiB")

URL = "https://github.com/THUDM/slime/issues/1081"
DRIVER_ERROR = "CUDA driver error: invalid argument"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "PYTORCH_ALLOC_CONF": None}
FIXED_SIZE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False", "PYTORCH_ALLOC_CONF": None}
BUCKET = 2**28  # 512 MiB of bfloat16


def export_bucket(length, device):
    bucket = torch.ones(length, dtype=torch.bfloat16, device=device)
    torch.cuda.synchronize()
    return bucket, reduce_tensor(bucket)


def check_handover(length, rank, device):
    _bucket, handle = export_bucket(length, device) if rank == 0 else (None, None)
    message = [handle]
    dist.broadcast_object_list(message, src=0)
    if rank == 1:
        rebuild, arguments = message[0]
        assert rebuild(*arguments).eq(1).all()
    dist.barrier()


@pytest.mark.repro(
    URL, expect="invalid-argument", match=DRIVER_ERROR, cause="induced", rebuilt=True
)
@pytest.mark.cuda_isolated(env={**EXPANDABLE, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0"})
@pytest.mark.versions(torch=">=2.11")
@settings(max_examples=10)
@example(length=BUCKET)
@given(length=sizes(1, BUCKET))
def test_unexportable_segment(cuda_device, length):
    _bucket, (rebuild, _) = export_bucket(length, cuda_device)
    assert callable(rebuild)


@pytest.mark.repro(URL, expect="invalid-argument", match=DRIVER_ERROR, cause="hypothesis")
@pytest.mark.ranks(2, backend="gloo", env=FIXED_SIZE, rank_env={0: EXPANDABLE})
@pytest.mark.versions(torch=">=2.9")
@settings(max_examples=10)
@example(length=BUCKET)
@given(length=sizes(1, BUCKET))
def test_expandable_producer(process_group, cuda_device, length):
    try:
        check_handover(length, process_group.rank, cuda_device)
    except RuntimeError as error:
        if "pidfd_" not in str(error):
            raise
        pytest.skip(f"this host does not let processes share descriptors, another bug: {error}")


@pytest.mark.control
@pytest.mark.ranks(2, backend="gloo", env=FIXED_SIZE)
@settings(max_examples=10)
@given(length=sizes(1, BUCKET))
def test_fixed_size_segments(process_group, cuda_device, length):
    check_handover(length, process_group.rank, cuda_device)
