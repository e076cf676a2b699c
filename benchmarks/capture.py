"""What `cudarepro capture` adds to a training step of two ranks, and to their disk and memory.

The three jobs stay alive and take their steps in turn, so that a machine whose speed drifts
favours none. Usage: python benchmarks/capture.py [STEPS].
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from timing import ENVIRON, in_turn, print_machine

JOB = """
import os, resource, sys, time
import torch
import torch.distributed as dist
from torch import nn

def train(rank, folder, lines):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer = nn.TransformerEncoderLayer(192, 4, 768, batch_first=True)
    layers = nn.Embedding(1000, 192), nn.TransformerEncoder(layer, 2), nn.Linear(192, 1000)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        go_on = torch.tensor([1])
        if rank == 0 and not lines.readline():
            go_on.zero_()
        dist.broadcast(go_on, 0)
        if not go_on:
            return
        began = time.perf_counter()
        tokens = torch.randint(1000, (8, 65))
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        if rank == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(time.perf_counter() - began, peak / 1024, flush=True)

rank = int(os.fork() == 0)
train(rank, sys.argv[1], sys.stdin)
os._exit(0)
"""
CAPTURE = [sys.executable, "-m", "pytest_cudarepro", "capture", "-o", "capture"]
WAYS = {"alone": [], "default": [*CAPTURE, "--"], "--ops": [*CAPTURE, "--ops", "--"]}


class Job:
    """A job that takes one step for each line of its input, and ends when that is closed."""

    def __init__(self, prefix: list[str], stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "job.py").write_text(JOB)
        self.process = stack.enter_context(
            subprocess.Popen(
                [*prefix, sys.executable, "job.py", self.folder],
                cwd=self.folder,
                env=ENVIRON | {"GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
        )
        stack.callback(self.process.communicate)

    def step(self) -> float:
        self.process.stdin.write(b"\n")
        seconds, self.peak_mib = map(float, self.process.stdout.readline().split())
        return seconds

    def footprint(self) -> str:
        files = self.folder.glob("capture/*/[0-9]*")
        disk = sum(path.stat().st_size for path in files) / 2 / 2**20
        return f"{disk:.2f} MiB of disk, {self.peak_mib:.0f} MiB of memory"


def main(steps: int = 200) -> None:
    print_machine()
    with ExitStack() as stack:
        jobs = {name: Job(prefix, stack) for name, prefix in WAYS.items()}
        measures = {name: partial(Job.step, job) for name, job in jobs.items()}
        in_turn(measures, steps // 10)
        early = {name: job.footprint() for name, job in jobs.items()}
        times = in_turn(measures, steps - steps // 10)
        for name, job in jobs.items():
            ratios = [own / alone for own, alone in zip(times[name], times["alone"], strict=True)]
            low, middle, high = quantiles(ratios)
            print(
                f"{name}: {median(times[name]) * 1000:.0f} ms a step, {middle:.3f} times"
                f" (quartiles {low:.2f} and {high:.2f}); for each rank {early[name]} after"
                f" {steps // 10} steps, and {job.footprint()} after {steps}"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
