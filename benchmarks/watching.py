"""What it costs that an isolated test watches the processes which it starts.

Usage: python benchmarks/watching.py [ROUNDS]
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

from timing import ENVIRON, WITH_PLUGIN, in_turn, print_machine, ratio, run

from pytest_cudarepro._inprocess import names

# No option turns the watching off, so this takes its steps out of every second test. The tests
# take turns within one run, so that a machine whose speed drifts favours neither.
NO_PROCESS = """
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_cudarepro._inprocess import start
from pytest_cudarepro._isolation.parent.local_host import LocalHost

def is_watched(folder):
    return "watched" in Path(folder).parent.name

def let_children_record(host, folder, watch=LocalHost.let_children_record):
    if is_watched(folder):
        watch(host, folder)

def watch_children(folder, descriptor, rank, watch=start.watch_rank):
    if is_watched(folder):
        return watch(folder, descriptor, rank)
    return SimpleNamespace(note_unreaped_children=lambda: None, flush_sanitizers=lambda: None)

LocalHost.let_children_record = let_children_record
start.watch_rank = watch_children

@pytest.mark.cuda_isolated
@pytest.mark.parametrize("way", ["_watched", "_bare"])
@pytest.mark.parametrize("number", range(1000))
def test(way, number):
    assert ("CUDAREPRO_CAPTURE" in os.environ) == (way == "_watched")
    print("began", way, time.monotonic())
"""

# Two pairs of spawned workers take their steps in turn. One pair is not told of the test's folder.
SPAWNED_STEPS = """
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

def train(rank, store, turns, times):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    layer = nn.TransformerEncoderLayer(192, 4, 768, batch_first=True)
    layers = nn.Embedding(1000, 192), nn.TransformerEncoder(layer, 2), nn.Linear(192, 1000)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    while turns[rank].get():
        dist.barrier()
        began = time.perf_counter()
        tokens = torch.randint(1000, (6, 65))
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        if rank == 0:
            times.put(time.perf_counter() - began)

@pytest.mark.cuda_isolated(timeout=600, env={"GLOO_SOCKET_IFNAME": "lo"})
def test_steps(tmp_path):
    context, pairs = mp.get_context("spawn"), {}
    for way in ("_watched", "_bare"):
        turns, times = [context.SimpleQueue(), context.SimpleQueue()], context.SimpleQueue()
        pairs[way] = turns, times, mp.spawn(train, (tmp_path / way, turns, times), 2, join=False)
        os.environ.pop("CUDAREPRO_CAPTURE", None)
    for _ in range(200):
        for way, (turns, times, _) in pairs.items():
            for turn in turns:
                turn.put(True)
            print("took", way, times.get())
    for turns, _, workers in pairs.values():
        for turn in turns:
            turn.put(False)
        while not workers.join():
            pass
"""


def printed(source: str, word: str) -> list[tuple[str, float]]:
    _, output = run([*WITH_PLUGIN, "-s"], source, 0, {})
    lines = [line.partition(word)[2].split() for line in output.splitlines() if word in line]
    return [(way, float(number)) for way, number in lines]


def print_ratio(what: str, samples: list[tuple[str, float]]) -> None:
    watched = [seconds for way, seconds in samples if way == "_watched"]
    bare = [seconds for way, seconds in samples if way == "_bare"]
    low, middle, high = quantiles([own / other for own, other in zip(watched, bare, strict=False)])
    print(
        f"{what}: {median(watched) * 1000:.1f} ms watched and {median(bare) * 1000:.1f} ms not,"
        f" {middle:.3f} times (quartiles {low:.2f} and {high:.2f})"
    )


def start_python(environ: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environ, check=True)
    return time.perf_counter() - began


def main(rounds: int = 30) -> None:
    print_machine()
    starts = printed(NO_PROCESS, "began ")
    # The time from one test's body to the next is that in which the next is set up.
    gaps = [(way, at - before) for (_, before), (way, at) in pairwise(starts)]
    print_ratio("a test that starts no process", gaps)
    print_ratio("a spawned training step", printed(SPAWNED_STEPS, "took ")[20:])

    ours = "import sys; print([name for name in sys.modules if 'cudarepro' in name])"
    imported = subprocess.check_output([sys.executable, "-c", ours], env=ENVIRON, text=True)
    print(f"a Python that is not watched has imported of ours: {imported.strip()}")
    with tempfile.TemporaryDirectory() as folder:
        names.open_folder(Path(folder))
        watched = ENVIRON | names.variables_to_watch(Path(folder), ENVIRON)
        ways = {"watched": partial(start_python, watched), "bare": partial(start_python, ENVIRON)}
        times = in_turn(ways, rounds)
    more = (median(times["watched"]) - median(times["bare"])) * 1000
    print(f"an empty Python: {more:.0f} ms more, {ratio(times, 'watched', 'bare')} times")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
