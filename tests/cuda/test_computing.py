"""The stand-in itself: its ops and NCCL's calls give the values that the CPU and gloo give."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

pytestmark = pytest.mark.ranks(2, reuse=True, timeout=120)

OPS = {
    "scalars": lambda x: (2 - x * 3) % 5,
    "in place on a view": lambda x: x[:, 1::2].mul_(2).sum() + x,
    "out": lambda x: torch.cumsum(x, 0, out=x.new_empty(0)),
    "strided copy": lambda x: x.T.contiguous().half(),
    "products": lambda x: x @ x.T + torch.vdot(x[0], x[1]),
    "shape from values": lambda x: x[x > 0].sort(),
    "random": lambda x: torch.rand_like(x) + torch.randperm(6, device=x.device),
    "lists": lambda x: torch._foreach_add([x, x.T], 1),
    "widening": lambda x: x.half().softmax(0, dtype=torch.float32),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "backward": lambda x: torch.autograd.grad(x.requires_grad_().tanh().sum(), x),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(process_group, name):
    def on(device):
        torch.manual_seed(0)
        return OPS[name](torch.randn(4, 6).to(device))

    assert_close(on(process_group.device), on("cpu"), check_device=False)


def test_an_op_without_a_twin_is_refused(process_group):
    values = torch.ones(1, 1, 8, 8, dtype=torch.half, device=process_group.device)
    with pytest.raises(NotImplementedError, match="the stand-in cannot compute"):
        torch.ops.aten._scaled_dot_product_flash_attention(values, values, values)


def test_a_process_that_the_test_starts_computes_too(process_group):
    if process_group.rank == 0:
        script = "import torch; print(torch.arange(4, device='cuda').square().tolist())"
        assert subprocess.check_output([sys.executable, "-c", script]) == b"[0, 1, 4, 9]\n"


def of_rank(rank, dtype=torch.float32):
    # An int64 as large as this would lose its last digits in a double.
    start = 2**60 + 1 if dtype == torch.int64 else 1
    return (torch.tensor([[0, 5], [7, 2]]).roll(rank) + start + rank).to(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "half", "bfloat16", "double"])
def test_reductions(process_group, dtype):
    rank, device, dtype = process_group.rank, process_group.device, getattr(torch, dtype)
    a, b = (of_rank(each, dtype) for each in range(2))
    results = {"SUM": a + b, "PRODUCT": a * b, "MIN": a.minimum(b), "MAX": a.maximum(b)}
    if dtype.is_floating_point:
        results["AVG"] = (a + b) / 2
    for name, expected in results.items():
        op, own = getattr(dist.ReduceOp, name), of_rank(rank, dtype).to(device)
        dist.all_reduce(everywhere := own.clone(), op)
        dist.reduce_scatter_tensor(row := own.new_empty(1, 2), own, op)
        dist.reduce(at_root := own.clone(), 1, op)
        assert_close(everywhere.cpu(), expected)
        assert_close(row[0].cpu(), expected[rank])
        assert_close(at_root.cpu(), expected if rank == 1 else a)


@pytest.mark.parametrize("on_the_device", [False, True])
def test_each_rank_has_its_own_factor(process_group, on_the_device):
    rank, device = process_group.rank, process_group.device
    factor = torch.tensor([rank + 2.0], device=device) if on_the_device else rank + 2.0
    dist.all_reduce(total := of_rank(rank).to(device), dist._make_nccl_premul_sum(factor))
    assert_close(total.cpu(), 2 * of_rank(0) + 3 * of_rank(1))


def test_moves(process_group):
    rank, device = process_group.rank, process_group.device
    both = torch.stack([of_rank(0), of_rank(1)]).to(device)
    own, other = both[rank], both[1 - rank]
    dist.all_gather_into_tensor(gathered := torch.empty_like(both), own)
    dist.broadcast(sent := own.clone(), 1)
    dist.all_to_all_single(exchanged := torch.empty_like(own), own)
    # These two send to their own rank too.
    dist.all_to_all(parts := [torch.empty_like(own[0]) for _ in range(2)], list(own))
    dist.scatter(part := torch.empty_like(own), list(both) if rank == 0 else None, 0)
    ends = [(dist.isend, own), (dist.irecv, received := torch.empty_like(own))]
    for work in dist.batch_isend_irecv([dist.P2POp(*end, 1 - rank) for end in ends]):
        work.wait()
    assert_close(
        [gathered, sent, exchanged, torch.stack(parts), part, received],
        [both, both[1], both[:, rank], both[:, rank], own, other],
    )


def with_fsdp(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model)


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


def with_tensor_parallelism(model):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)


def loss_after_training(model, batch, whole_batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model(whole_batch).square().mean().item()


@pytest.mark.parametrize(
    "wrap", [DistributedDataParallel, with_fsdp, with_fsdp2, with_tensor_parallelism]
)
def test_training_reaches_the_loss_of_one_cpu_process(process_group, wrap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
    batch = torch.randn(8, 4)
    expected = loss_after_training(copy.deepcopy(model), batch, batch)
    batch = batch.to(process_group.device)
    own = batch if wrap is with_tensor_parallelism else batch.chunk(2)[process_group.rank]
    loss = loss_after_training(wrap(model.to(process_group.device)), own, batch)
    assert loss == pytest.approx(expected, rel=1e-5)
