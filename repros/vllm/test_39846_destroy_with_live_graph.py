"""Shutdown hangs in NCCL while a CUDA graph that captured a collective is still alive.

Cause: NCCL does not end a communicator until every graph that uses it has been destroyed. The
tests rebuild vLLM's order of teardown with torch alone, whose groups hang in the same way
(https://github.com/pytorch/pytorch/issues/115388). They leave out the other hang of vLLM's report,
in which a peer has already exited.
"""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, backend="nccl", timeout=20, eager=True)

AT_DESTROY = r"\.py:30\b"  # the line that destroys the group


def check_shutdown(device, release_graph):
    total = torch.ones(4, device=device)
    dist.all_reduce(total)  # NCCL sets up its channels outside the capture
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a call by the watchdog's thread could spoil the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(total)
    graph.replay()
    assert total.tolist() == [4] * 4

    if release_graph:
        graph.reset()
    dist.destroy_process_group()
    assert not dist.is_initialized()


@pytest.mark.repro(
    "https://github.com/vllm-project/vllm/pull/39846",
    expect="hang",
    match=AT_DESTROY,
    cause="induced",
    rebuilt=True,
)
def test_graph_outlives_the_group(process_group):
    check_shutdown(process_group.device, release_graph=False)


@pytest.mark.control
def test_graph_released_first(process_group):
    check_shutdown(process_group.device, release_graph=True)
