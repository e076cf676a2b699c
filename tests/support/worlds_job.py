"""A job with two worlds and a group between them. Its argument names the fault.

Two trainers form one world, and two ranks of an engine another. Trainer 0 sends weights to the
engine. They start in turns, and all are forks, which saves importing torch again.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from weight_sync import shared_group

FORK = multiprocessing.get_context("fork")
CASE = sys.argv[1]
done = FORK.Event()


def join(name, rank, size=2):
    path = os.path.abspath(f"{name}.store")
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)


def helper():
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def trainer(rank):
    join("trainers", rank)
    weights = shared_group("weights.store", 0, 3) if rank == 0 else None
    if (CASE, rank) == ("sleeps_after_a_helper", 0):
        evaluation = FORK.Process(target=helper)
        evaluation.start()
        evaluation.join()
    if (CASE, rank) in (("trainer_sleeps", 1), ("sleeps_after_a_helper", 1), ("chatty", 1)):
        time.sleep(1000)  # trainer_sleeps, sleeps_after_a_helper, chatty
    if (CASE, rank) == ("cycle_after_a_sync", 0):
        dist.broadcast(torch.ones(4), 0, group=weights)
    if CASE.startswith("cycle"):
        dist.recv(torch.ones(1), 1 - rank)  # cycle, cycle_after_a_sync
    if (CASE, rank) == ("long_waits", 1):
        keep_the_other_waiting()
    dist.barrier()
    if rank == 0:
        dist.broadcast(torch.ones(4), 0, group=weights)
        if CASE == "a_weight_too_few":
            threading.Event().wait()  # a_weight_too_few
        dist.broadcast(torch.ones(4), 0, group=weights)
    dist.barrier()
    done.set()


def keep_the_other_waiting():
    """For longer than a stall in each of three ways, while it shows life."""
    with open(os.devnull, "w") as nowhere:
        output = os.dup(1)
        os.dup2(nowhere.fileno(), 1)
        for _ in range(8):
            print("saving")
            time.sleep(0.5)
        os.dup2(output, 1)
    loop = "for step in 1 2 3 4 5 6 7 8; do echo packing; sleep 0.5; done"
    subprocess.run(["sh", "-c", loop])
    subprocess.run(["sh", "-c", f"exec > pack.log; {loop}"])


def engine(rank):
    join("engine", rank)
    weights = shared_group("weights.store", rank + 1, 3)
    if CASE == "cycle_after_a_sync":
        dist.broadcast(torch.empty(4), 0, group=weights)
    while CASE.startswith("cycle"):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.6 * rank)  # so rank 0 is nearly always found waiting for rank 1
    if (CASE, rank) == ("engine_raises", 1):
        raise ValueError("the weights hold NaN")  # engine_raises
    if CASE not in ("trainer_sleeps", "sleeps_after_a_helper", "chatty"):
        for _ in range(2):
            dist.broadcast(torch.empty(4), 0, group=weights)
    done.wait()


if __name__ == "__main__":
    children = []
    for target, rank in ((trainer, 0), (engine, 1), (engine, 0), (trainer, 1)):
        children.append(FORK.Process(target=target, args=(rank,)))
        children[-1].start()
        time.sleep(0.1)
    while any(child.is_alive() for child in children):
        if CASE == "chatty":
            print("GET /health 200", flush=True)
        if any(child.exitcode for child in children):
            for child in children:
                child.terminate()
        time.sleep(0.2)
    if CASE == "healthy":
        time.sleep(4)  # a silent step after the ranks have ended
