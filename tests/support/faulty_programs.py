"""Small distributed programs with one fault each. `# blamed` marks the line that a report must name.

Each is run both as a test and, through this file's `main`, as a job. The default group exists.
"""

import contextlib
import ctypes
import multiprocessing
import os
import queue
import re
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from faulty_library import load_batch


def rank_in(*ranks):
    return dist.get_rank() in ranks


def sleeps_before_a_collective():
    if rank_in(1):
        time.sleep(600)  # blamed
    dist.all_reduce(torch.ones(1))


def waits_through_a_waiter():
    if rank_in(0, 1):
        dist.recv(torch.ones(1), dist.get_rank() + 1)
    if rank_in(2):
        time.sleep(600)  # blamed


def waits_through_two_groups():
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank_in(2):
        queue.Queue().get()  # blamed
    if rank_in(1):
        dist.barrier(second)
    dist.barrier(first)


def holds_the_gil():
    if rank_in(2):
        re.match(r"(a+)+b", "a" * 99)  # blamed
    dist.barrier()


def spins_with_a_receive_for_later():
    stop = dist.irecv(torch.zeros(1), src=0) if rank_in(2) else None
    dist.barrier()
    while stop: pass  # blamed  # fmt: skip  # noqa: E701
    dist.all_reduce(torch.ones(4))


def sleeps_after_a_receive_from_any():
    if rank_in(0):
        dist.recv(torch.zeros(100))
        dist.recv(torch.zeros(1), src=1)
    if rank_in(1):
        dist.send(torch.zeros(100), 0)
        dist.send(torch.zeros(1), 0)
    if rank_in(2):
        time.sleep(600)  # blamed
    dist.all_reduce(torch.ones(4))


def sleeps_after_a_peers_call_was_refused():
    if rank_in(0):
        with contextlib.suppress(RuntimeError, ValueError):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.barrier()
    if rank_in(2):
        time.sleep(600)  # blamed
    dist.all_reduce(torch.ones(1))


def sleeps_before_a_new_group():
    if rank_in(1):
        time.sleep(600)  # blamed
    dist.new_group()


def sleeps_in_a_module_of_the_project():
    load_batch(is_stuck=rank_in(1))
    dist.barrier()


def all_sleep():
    dist.barrier()
    time.sleep(600)  # blamed


def two_sleep():
    if rank_in(1):
        time.sleep(600)
    if rank_in(2):
        time.sleep(600)
    dist.barrier()


def waits_deeper_than_faulthandler_shows():
    wait = queue.Queue().get
    for _ in range(120):
        wait = contextlib.contextmanager(lambda: (yield))()(wait)
    if rank_in(1):
        wait()  # blamed
    dist.barrier()


def skips_a_collective_before_the_gradients():
    metrics = dist.new_group()
    model = torch.nn.Linear(4, 1)
    model.weight.register_hook(dist.all_reduce)
    for step in range(4):
        model(torch.ones(4)).sum().backward()  # blamed
        if not (step == 2 and rank_in(1)):
            dist.all_reduce(torch.ones(1), group=metrics)


def calls_another_collective():
    if rank_in(2):
        dist.broadcast(torch.ones(1), 0)  # blamed
    dist.all_reduce(torch.ones(1))


def uses_another_group():
    other = dist.new_group()
    if rank_in(0):
        dist.barrier(other)  # blamed
    dist.barrier()


def two_receive_from_each_other():
    dist.recv(torch.ones(1), 1 - dist.get_rank())  # blamed


def gathers_another_size():
    rows = torch.ones(9 if rank_in(1) else 8)
    if rank_in(1):
        time.sleep(0.5)  # its data end the job, and both peers must have called to outvote it
    dist.all_gather([torch.empty_like(rows) for _ in range(3)], rows)  # blamed
    dist.barrier()


def outlasts_the_groups_timeout():
    group = dist.new_group()
    dist.barrier(group)
    if rank_in(1):
        time.sleep(600)  # blamed
    dist.monitored_barrier(group, timedelta(seconds=1))


def raises():
    if rank_in(2):
        {}["labels"]  # blamed
    dist.barrier()


def raises_in_a_module_of_the_project():
    load_batch(is_missing=rank_in(1))
    dist.barrier()


def raises_in_an_op():
    torch.ones(4)[torch.tensor([4 if rank_in(1) else 0])]  # blamed
    dist.barrier()


def raises_after_handling_an_error():
    if rank_in(0):
        try:
            int("x")
        except ValueError:
            os.environ["NO_SUCH_VARIABLE"]  # blamed
    dist.barrier()


def gives_a_collective_a_bad_argument():
    outputs = [torch.ones(1)] * (2 if rank_in(1) else 3)
    dist.all_gather(outputs, torch.ones(1))  # blamed


def fails_an_assertion():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 3 + rank_in(2)  # blamed
    dist.barrier()


def segfaults():
    if rank_in(1):
        ctypes.string_at(0)  # blamed
    dist.barrier()


def aborts():
    if rank_in(2):
        os.abort()  # blamed
    dist.barrier()


def exits():
    if rank_in(1):
        sys.exit(3)  # blamed
    dist.barrier()


def is_killed():
    if rank_in(1):
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def finishes_early():
    if not rank_in(1):
        dist.barrier()


def alone_calls_a_barrier():
    if rank_in(0):
        dist.barrier()  # blamed


def main(rank, name, size, all_have_joined):
    dist.init_process_group(
        "gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=size
    )
    all_have_joined.wait()  # or a slow rank may be ended before it has been recorded
    globals()[name]()


def launch(name, size):
    arguments = name, size, multiprocessing.get_context("fork").Barrier(size)
    torch.multiprocessing.start_processes(main, arguments, size, start_method="fork")


if __name__ == "__main__":
    launch(sys.argv[1], int(sys.argv[2]))
