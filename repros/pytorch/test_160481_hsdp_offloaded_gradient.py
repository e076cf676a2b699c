"""With HSDP and CPU offloading, the optimizer can step with gradients that have not yet arrived.

Cause: FSDP2 downloads each gradient on its all-reduce stream, but records the event that the host
waits for on its reduce-scatter stream. Without replicas, the two are one stream.
"""

import pytest
import torch
from torch.distributed._composable.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.device_mesh import init_device_mesh

pytestmark = [pytest.mark.ranks(2, backend="nccl"), pytest.mark.sanitize("streams")]


def train(device, mesh):
    model = torch.nn.Linear(8, 8, bias=False, device=device)
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(1, 8, device=device)).sum().backward()
    optimizer.step()


@pytest.mark.repro(
    "https://github.com/pytorch/pytorch/pull/160481",
    expect="race",
    match=r"race \(pinned\)(?s:.*)writes 256 bytes in aten\._to_copy at _fsdp_collectives\.py",
    fixed_in={"torch": "2.9"},
)
def test_replicated(process_group):
    mesh = init_device_mesh("cuda", (2, 1), mesh_dim_names=("replicas", "shards"))
    train(process_group.device, mesh)


@pytest.mark.control
def test_only_sharded(process_group):
    train(process_group.device, init_device_mesh("cuda", (2,)))
