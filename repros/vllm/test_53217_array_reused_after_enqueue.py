"""A worker receives values that the scheduler wrote only after it had sent the message.

Cause: MessageQueue.enqueue gives a large buffer to ZeroMQ without a copy, and returns while that
is still being sent. The report has a tensor and a reader on another host. An array that does not
fit the shared ring is sent in the same way to a reader on this host.
"""

import pytest
import torch

pytestmark = [pytest.mark.ranks(2, backend="gloo"), pytest.mark.versions(vllm=">=0.24")]

MIB = 2**20


def check_message(process_group, chunk_bytes):
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    queue = MessageQueue.create_from_process_group(process_group.group, chunk_bytes, max_chunks=1)
    if process_group.rank == 0:
        message = torch.ones(32 * MIB, dtype=torch.uint8).numpy()
        queue.enqueue(message)
        message[-1] = 2
    else:
        assert queue.dequeue()[-1] == 1
    torch.distributed.barrier()  # The writer must outlive its message.


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/53217", expect="wrong-result", repeat=3
)
def test_larger_than_the_ring(process_group):
    check_message(process_group, chunk_bytes=24 * MIB)


@pytest.mark.control
def test_fits_the_ring(process_group):
    check_message(process_group, chunk_bytes=33 * MIB)
