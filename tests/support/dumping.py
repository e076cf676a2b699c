"""Jobs that hang, and whose ranks keep dumping their flight records."""

import os
import sys
import threading
import time
from pathlib import Path

import faulty_programs
import torch
import torch._inductor.codecache  # or the first dump imports it, and is old once it is written
import torch.distributed as dist
from faulty_programs import rank_in

BETWEEN_DUMPS_SECONDS = 1


def sleeps_on_the_gpus():
    total = torch.ones(4, device="cuda")
    for step in range(3):
        if step == 2 and rank_in(1):
            time.sleep(600)
        dist.all_reduce(total)
        total.cpu()


def swaps_two_groups_on_the_gpus():
    groups, total = [dist.new_group(), dist.new_group()], torch.ones(4, device="cuda")
    for step in range(2):
        for group in reversed(groups) if step == 1 and rank_in(2) else groups:
            dist.all_reduce(total, group=group)
        total.cpu()


def stops_a_pipeline_on_the_gpus():
    rank, batch = dist.get_rank(), torch.ones(4, device="cuda")
    for step in range(3):
        if rank > 0:
            dist.recv(batch, rank - 1)
            batch.cpu()
        if step == 2 and rank == 0:
            time.sleep(600)
        if rank < 2:
            dist.send(batch, rank + 1)


def keep_dumping(rank, backend):
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    forms = {"pickles": name, "json": f"{name}_json"}
    while True:
        time.sleep(BETWEEN_DUMPS_SECONDS)
        for folder, function in forms.items():
            Path(folder).mkdir(exist_ok=True)
            Path(f"part_{rank}").write_bytes(getattr(torch._C._distributed_c10d, function)())
            os.replace(f"part_{rank}", f"{folder}/trace_{rank}")


def main(rank, name, size, backend):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group(backend, store, rank=rank, world_size=size)
    threading.Thread(target=keep_dumping, args=(rank, backend), daemon=True).start()
    (globals().get(name) or getattr(faulty_programs, name))()


if __name__ == "__main__":
    name, size, backend = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.multiprocessing.start_processes(main, (name, size, backend), size, start_method="fork")
