"""Programs for two gloo ranks, each with a fault unless `is_fixed`, and healthy ones.

A comment names the line that a finding must name.
"""

import torch
import torch.distributed as dist
from torch import nn

ALIVE = []
"""torch 2.13 can hang as it frees a DDP model."""


def ddp(model=None):
    torch.manual_seed(0)
    ALIVE.append(nn.parallel.DistributedDataParallel(model or nn.Sequential(nn.Linear(4, 4))))
    return ALIVE[-1], torch.optim.SGD(ALIVE[-1].parameters(), lr=0.1)


def rows():
    return torch.arange(8.0).view(2, 4) / 8 + dist.get_rank()


# streams


def read_before_the_wait(is_fixed):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    if is_fixed:
        work.wait()
    total.sum()  # read_before_the_wait
    work.wait()


def handle_dropped(is_fixed):
    total = torch.ones(4)
    dist.all_reduce(total, async_op=True)
    if is_fixed:
        dist.barrier()
    total.tolist()  # handle_dropped
    dist.barrier()


def read_through_numpy(is_fixed):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    array = total.numpy()
    if is_fixed:
        work.get_future().wait()
    array[0] + 1  # read_through_numpy
    work.wait()


def sent_buffer_refilled(is_fixed):
    buffer = torch.ones(4)
    if dist.get_rank() == 0:
        dist.recv(buffer, 1)
        return
    work = dist.isend(buffer, 0)
    buffer.sum()
    if is_fixed:
        work.wait()
    buffer.fill_(1)  # sent_buffer_refilled
    if not is_fixed:
        work.wait()


def functional_input_refilled(is_fixed):
    from torch.distributed import _functional_collectives as functional

    part = torch.ones(4)
    whole = functional.all_gather_tensor(part, 0, dist.group.WORLD)
    if is_fixed:
        whole + 1
    part.fill_(1)  # functional_input_refilled
    whole + 1


@torch.inference_mode()
def converted_in_inference_mode(is_fixed):
    total = torch.ones(2, 2)
    work = dist.all_reduce(total, async_op=True)
    total.to(torch.float32).reshape(4).contiguous()  # which are all views
    if is_fixed:
        work.wait()
    total.to(torch.float64)  # converted_in_inference_mode
    work.wait()


# collectives


def column_reduced(is_fixed):
    table = rows()
    dist.all_reduce(table[:, 1].clone() if is_fixed else table[:, 1])  # column_reduced


def halves_mixed(is_fixed):
    dtype = torch.float16 if dist.get_rank() and not is_fixed else torch.bfloat16
    dist.all_reduce(torch.ones(4, dtype=dtype))  # halves_mixed


def wrapper_bypassed(is_fixed):
    model, optimizer = ddp()
    for step in range(4):
        (model if is_fixed or step < 2 else model.module)(rows()).sum().backward()
        optimizer.step()  # wrapper_bypassed


def batches_differ_under_tensor_parallelism(is_fixed):
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

    batch, mesh = torch.ones(2, 4) if is_fixed else rows(), init_device_mesh("cpu", (2,))
    DTensor.from_local(batch, mesh, [Replicate()])  # batches_differ_under_tensor_parallelism


# nan


def no_tokens_on_one_rank(is_fixed):
    model, optimizer = ddp()
    for step in range(3):
        tokens = torch.tensor(float(is_fixed or (step, dist.get_rank()) != (1, 1)))
        logits = model(rows()).masked_fill(torch.arange(4) == 3, -torch.inf)
        loss = (logits.softmax(1)[:, 0] * tokens).sum() / tokens  # no_tokens_on_one_rank
        loss.backward()
        optimizer.step()


def passed_down_a_pipeline(is_fixed):
    hidden = torch.empty(2, 4)
    if dist.get_rank() == 1:
        dist.send((rows() - (0 if is_fixed else 2)).log(), 0)  # passed_down_a_pipeline
    else:
        dist.recv(hidden, 1)
        hidden.mean().item()


def root_of_zero_in_backward(is_fixed):
    layer = nn.Linear(4, 1, bias=False)
    distance = layer(torch.zeros(4)).square() + is_fixed
    loss = distance.sqrt()  # root_of_zero_in_backward
    if dist.get_rank() == 1:
        loss.backward()
        layer.weight.data -= 0.1 * layer.weight.grad


def half_written(is_fixed):
    if dist.get_rank() == 1:
        buffer = torch.empty(8)  # half_written
        buffer[: 8 if is_fixed else 4] = 1
        buffer[:4].sum().item(), repr(torch.empty(3))
        (buffer * 2).tolist()


def all_masked(is_fixed):
    mask = torch.full((4,), -torch.inf)
    mask[0] = 0 if is_fixed else -torch.inf
    dist.broadcast(mask, 0)
    mask.min().item()
    if dist.get_rank() == 1:
        mask.softmax(0).sum().item()  # all_masked


# Healthy.


def overflowing_scaler():
    model, optimizer = ddp()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-12)
    for _ in range(4):
        with torch.autocast("cpu", torch.float16):
            loss = model(rows()).float().sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item(), loss.item()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert 2 < scaler.get_scale() < 2**10


def local_sgd_of_torchs():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    averager = PeriodicModelAverager(period=2)
    local_sgd_by_hand(averager.average_parameters)


def local_sgd_by_hand(after_a_step=lambda _: None):
    model, optimizer = ddp()
    for _ in range(2):
        with model.no_sync():
            model(rows()).sum().backward()
        optimizer.step()
        after_a_step(model.parameters())


def uneven_inputs():
    model, optimizer = ddp()
    for _ in range(2):
        with model.join():
            for _ in range(1 + 2 * dist.get_rank()):
                model(rows()).sum().backward()
                optimizer.step()


def hook_that_changes_its_result():
    def halve(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0].div_(2))

    model, optimizer = ddp()
    model.register_comm_hook(None, halve)
    for _ in range(3):
        model(rows()).sum().backward()
        optimizer.step()


def groups_in_another_order():
    """Waiting for each call as it is made would deadlock this."""
    groups = [dist.new_group(), dist.new_group()]
    order = groups[::-1] if dist.get_rank() else groups
    for work in [dist.all_reduce(torch.ones(4), group=one, async_op=True) for one in order]:
        work.wait()


def every_collective():
    rank, mine = dist.get_rank(), rows()
    parts, whole, part = (
        [torch.empty(2, 4), torch.empty(2, 4)],
        torch.empty(4, 4),
        torch.empty(1, 4),
    )
    dist.all_gather(parts, mine)
    dist.all_gather_into_tensor(whole, mine)
    dist.reduce_scatter_tensor(part, mine)
    dist.all_to_all_single(
        torch.empty(1 + rank * 2, 4), mine, [[1, 0], [1, 2]][rank], [[1, 1], [0, 2]][rank]
    )
    dist.gather(mine, parts if rank else None, 1)
    dist.scatter(mine, None if rank else [rows(), rows() * 2], 0)
    dist.reduce(mine.long(), 1, dist.ReduceOp.MAX)
    dist.all_gather_object([None, None], "x" * rank)
    dist.all_reduce(torch.eye(2).to_sparse())
    if rank:
        dist.send(mine, 0), dist.send(mine * 2, 0)
    else:
        dist.recv(mine), dist.recv(mine, 1)


def work_of_pythons():
    class Work(dist.Work):
        pass

    class Group(dist.ProcessGroup):
        def allreduce(self, *_):
            return Work()

    assert Group(0, 1).allreduce([torch.ones(1)]).is_completed() is False


def compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    model, optimizer = ddp()
    forward = torch.compile(lambda x: model.module(x).tanh(), backend=backend, fullgraph=True)
    assert forward(rows()).shape == (2, 4) and len(graphs) == 1
    model(rows()).sum().backward()
    torch.compile(optimizer.step, backend="eager")()
