"""Programs for a GPU, each with a race unless `is_fixed`, and correct ones that look like a race.

A comment names the line that a finding must name.
"""

import threading

import torch
import torch.distributed as dist
from torch.cuda import Event, Stream, current_stream, stream


def ones(*shape):
    return torch.ones(shape or 256, device="cuda")


def side_stream():
    side = Stream()
    side.wait_stream(current_stream())
    return side


def row_of_a_cache(is_fixed):
    cache, side = ones(4, 8), side_stream()
    with stream(side):
        cache[2].zero_()
    if is_fixed:
        current_stream().wait_stream(side)
    cache.sum()  # row_of_a_cache
    torch.cuda.synchronize()


def in_a_thread(is_fixed):
    side, weight = Stream(), ones()
    if is_fixed:
        side.wait_stream(current_stream())

    def save():
        with stream(side):
            weight.cpu()  # in_a_thread

    thread = threading.Thread(target=save)
    thread.start(), thread.join()


def freed_too_early(is_fixed):
    batch, side = ones(), side_stream()
    with stream(side):
        batch + 1
    if is_fixed:
        batch.record_stream(side)
    del batch
    torch.zeros(256, device="cuda")  # freed_too_early
    torch.cuda.synchronize()


def new_memory(is_fixed):
    side = Stream()
    torch.zeros(512, device="cuda")
    buffer = torch.empty(512, device="cuda")
    if is_fixed:
        side.wait_stream(current_stream())
    with stream(side):
        buffer.fill_(2)  # new_memory
    torch.cuda.synchronize()


@torch.inference_mode()
def download_read_early(is_fixed):
    loss = ones().sum().to("cpu", non_blocking=True)
    if is_fixed:
        current_stream().synchronize()
    loss.item()  # download_read_early


def upload_refilled_through_numpy(is_fixed):
    staging, uploaded = torch.zeros(8, pin_memory=True), Event()
    array = staging.numpy()
    staging.to("cuda", non_blocking=True)
    uploaded.record()
    while is_fixed and not uploaded.query():
        pass
    array[2:4] += 1  # upload_refilled_through_numpy


def input_of_a_graph_replaced(is_fixed):
    given, graph = ones(), torch.cuda.CUDAGraph()
    given * 2  # which loads the kernel
    with torch.cuda.graph(graph):
        result = given * 2 * 2
    given = given.zero_() if is_fixed else torch.zeros_like(given)
    graph.replay()  # input_of_a_graph_replaced
    result.cpu()


def collective_awaited_by_another_stream(is_fixed):
    gradient, side = ones(), side_stream()
    work = dist.all_reduce(gradient, async_op=True)
    with stream(side if is_fixed else None):
        work.wait()
    with stream(side):
        gradient.sum()  # collective_awaited_by_another_stream
    torch.cuda.synchronize()


# Correct.


def interleaved_columns():
    table, side = ones(4, 8), side_stream()
    table[:, ::2].zero_()
    with stream(side):
        table[:, 1::2].zero_(), torch.zeros_like(table)
    torch.cuda.synchronize()


def polled_in_other_ways():
    event = torch.Event("cuda")
    for is_over in (event.query, current_stream().query):
        data = ones()
        event.record()
        while not is_over():
            pass
        with stream(Stream()):
            data.sum()
        torch.cuda.synchronize()


def pageable_and_temporary_memory():
    on_host, data = torch.ones(256), ones()
    data.copy_(on_host, non_blocking=True), on_host.zero_()
    on_host.copy_(data, non_blocking=True), on_host.tolist()
    for step in range(4):
        torch.empty(8, pin_memory=True).fill_(step).to("cuda", non_blocking=True)


def waited_after_the_free():
    batch, side = ones(), side_stream()
    with stream(side):
        batch.sum()
    del batch
    current_stream().wait_stream(side)
    ones()


def backward_over_two_streams():
    weight = ones().requires_grad_()
    for _ in range(3):
        hidden = weight + 1
        side = side_stream()
        with stream(side):
            result = hidden + hidden
        hidden.record_stream(side), result.record_stream(current_stream())
        current_stream().wait_stream(side)
        (result * 2).sum().backward()


def training_under_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 4).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(ones() * dist.get_rank()).sum().backward()
        optimizer.step(), optimizer.zero_grad()


def training_under_fsdp():
    from torch.distributed._composable.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(256, 4), torch.nn.Linear(4, 4)).cuda()
    for part in (*model, model):
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(ones()).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
