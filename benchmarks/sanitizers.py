"""What streams, collectives and nan cost.

Usage: python benchmarks/sanitizers.py [steps] [growth] [ops]

`steps` times a DDP job on gloo, plainly and under `capture --sanitize`. `growth` runs a small job
for some steps and for ten times as many. `ops` compares streams with torch's CSAN, and needs CUDA:
in the environment of `tox -e cuda`, put `python tests/stand_ins/cuda/run.py` before the command.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import sub, truediv
from pathlib import Path

from timing import ENVIRON, in_turn, print_machine

SERVING = """
import os, resource, sys, time

def serve(work):
    '''Do the work so often as each order says, and answer with its time and the peak of memory.'''
    rank = os.environ.get("RANK", "0")
    with open(f"orders{rank}") as orders:
        for order in orders:
            began = time.perf_counter()
            for _ in range(int(order)):
                work()
            seconds = (time.perf_counter() - began) / int(order)
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            if rank == "0":
                print("answer", seconds, memory, flush=True)
"""
TRAINING = """
import torch, torch.distributed as dist

width, tokens = map(int, sys.argv[1:])
torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0) for _ in range(2)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())

def step():
    loss = model(torch.randn(tokens, 1, width)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
    loss.item()

serve(step)
dist.barrier()
os._exit(0)  # torch 2.13 can hang as it frees a DDP model
"""
CUDA_OP = """
import torch

if sys.argv[1] == "CSAN":
    import torch.cuda._sanitizer
    torch.cuda._sanitizer.enable_cuda_sanitizer()
x = torch.ones(64, 64, device="cuda")
serve(lambda: x + x)
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
ALL = "streams,collectives,nan"


class Job:
    """A job that works on order. Several take turns, so that a drifting machine favours none."""

    def __init__(self, folder: Path, command: list[str], ranks: int) -> None:
        for rank in range(ranks):
            os.mkfifo(folder / f"orders{rank}")
        # The stand-in's kernels then stay idle, where they would cost more than either checker.
        environ = ENVIRON | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.folder = folder
        self.process = subprocess.Popen(command, cwd=folder, env=environ, **pipes)
        self.orders = [(folder / f"orders{rank}").open("w", buffering=1) for rank in range(ranks)]
        self.memory = 0

    def seconds(self, times: int) -> float:
        for orders in self.orders:
            print(times, file=orders)
        answer = next(line for line in self.process.stdout if line.startswith("answer"))
        self.memory = int(answer.split()[2])
        return float(answer.split()[1])

    def sizes(self) -> dict[str, int]:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return {
            "rank 0": self.memory,
            "capture": int(status.partition("VmHWM:")[2].split()[0]) << 10,
            "the disk": sum(file.stat().st_blocks * 512 for file in self.folder.glob("run/**/*")),
        }


@contextmanager
def job(source: str, arguments: list[object], tools: str | None) -> Iterator[Job]:
    launcher, ranks = (TORCHRUN, 2) if source is TRAINING else ([sys.executable], 1)
    command = [*launcher, "job.py", *map(str, arguments)]
    if tools:
        capture = [sys.executable, "-m", "pytest_cudarepro", "capture", "-o", "run"]
        command = [*capture, "--sanitize", tools, "--", *command]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(SERVING + source)
        running = Job(Path(folder), command, ranks)
        try:
            running.seconds(3)  # DDP makes its buckets anew after the first step
            yield running
        finally:
            for orders in running.orders:
                orders.close()
            output = running.process.communicate()[0]
    if running.process.returncode or (tools and "no failure found" not in output):
        raise SystemExit(f"the job has failed, or was not checked:\n{output}")


def quartiles(ratios: list[float]) -> str:
    first, median, third = statistics.quantiles(ratios)
    return f"{median:.2f} (quartiles {first:.2f} and {third:.2f})"


def steps() -> None:
    with ExitStack() as stack:
        names = [None, "collectives", "nan", "streams", ALL]
        jobs = {name: stack.enter_context(job(TRAINING, [256, 400], name)) for name in names}
        samples = in_turn({name: partial(jobs[name].seconds, 3) for name in names}, 20)
    plain = samples.pop(None)
    print(f"a step of two DDP ranks takes {1000 * statistics.median(plain):.0f} ms")
    for name, times in samples.items():
        print(f"  under {name}: {quartiles(list(map(truediv, times, plain)))} times as long")


def growth() -> None:
    with job(TRAINING, [8, 4], ALL) as running:
        running.seconds(250)
        early = running.sizes()
        running.seconds(2250)
        late = running.sizes()
    print("after 250 steps and after 2,500, with all three:")
    for name in early:
        print(f"  {name}: {early[name] / 2**20:.1f} MiB and {late[name] / 2**20:.1f} MiB")


def ops() -> None:
    with ExitStack() as stack:
        tools = {"plain": None, "CSAN": None, "streams": "streams"}
        jobs = {name: stack.enter_context(job(CUDA_OP, [name], tools[name])) for name in tools}
        samples = in_turn({name: partial(jobs[name].seconds, 2000) for name in tools}, 40)
    plain = samples.pop("plain")
    added = {name: list(map(sub, times, plain)) for name, times in samples.items()}
    print(f"a CUDA op takes {1e6 * statistics.median(plain):.1f} us of the host's time")
    for name, times in added.items():
        print(f"  {name} adds {1e6 * statistics.median(times):.0f} us")
    ratios = list(map(truediv, added["CSAN"], added["streams"]))
    print(f"  CSAN adds {quartiles(ratios)} times as much")


if __name__ == "__main__":
    print_machine()
    for part in sys.argv[1:] or ["steps", "growth"]:
        {"steps": steps, "growth": growth, "ops": ops}[part]()
