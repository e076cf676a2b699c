"""What a two-rank all_reduce test costs here, under PyTorch's harnesses, and at the floor.

Usage: python benchmarks/isolation.py [ROUNDS [BACKEND]]. PyTorch's harnesses need `expecttest`.
The backend is gloo or nccl. On one GPU, the two NCCL ranks of every harness share it.
"""

import sys
import time
from functools import partial
from statistics import median

from timing import (
    ON_A_FORK_SERVER,
    PYTEST,
    WITH_PLUGIN,
    in_turn,
    print_machine,
    ratio,
    run,
    seconds,
)

BODY = """
import os
import torch
import torch.distributed as dist

TESTS, BACKEND = int(os.environ["TESTS"]), os.environ["BACKEND"]

def device_of(rank):
    if BACKEND == "gloo":
        return "cpu"
    if torch.cuda.device_count() > 1:
        return f"cuda:{rank}"
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    return "cuda:0"

def check(rank):
    values = torch.ones(4, device=device_of(rank))
    dist.all_reduce(values)
    assert values[0] == 2

def connect_and_check(rank, file):
    dist.init_process_group(BACKEND, store=dist.FileStore(file, 2), rank=rank, world_size=2)
    check(rank)
"""
PLUGIN = """
import pytest

@pytest.mark.ranks(2, backend=BACKEND, reuse=%s)
@pytest.mark.parametrize("number", range(TESTS))
def test_all_reduce(process_group, number):
    check(process_group.rank)
"""
REPEATED = """
import pytest

@pytest.mark.ranks(2, backend=BACKEND)
@pytest.mark.repro("a bug that never shows", expect="hang", repeat=TESTS)
def test_all_reduce(process_group):
    check(process_group.rank)
"""
MULTI_PROCESS_TEST_CASE = """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

for number in range(TESTS):
    def method(self):
        connect_and_check(self.rank, self.file_name)
        dist.destroy_process_group()
    setattr(Test, f"test_{number}", method)
"""
CONTINUOUS_TEST = """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return BACKEND

for number in range(TESTS):
    setattr(Test, f"test_{number}", lambda self: check(self.rank))
"""
SPAWN = """
import pytest

def run_rank(rank, file):
    connect_and_check(rank, file)
    os._exit(0)  # gloo can abort in the interpreter's shutdown

@pytest.mark.parametrize("number", range(TESTS))
def test_all_reduce(number, tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), nprocs=2)
"""
FLOOR = """
import gc

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
gc.freeze()
for number in range(TESTS):
    for rank in range(2):
        if os.fork() == 0:
            connect_and_check(rank, f"store{number}")
            os._exit(0)
    assert os.wait()[1] == os.wait()[1] == 0
"""
SHARING = [*WITH_PLUGIN, "--share-gpus"]
# Name: command, source, and the number of tests in the long run. Those to compare stand together.
FRESH = {
    "floor": ([sys.executable], FLOOR, 200),
    "cudarepro": (SHARING, PLUGIN % False, 60),
    "cudarepro, a repeat": (WITH_PLUGIN, REPEATED, 60),
    "cudarepro, 600 in the module": (WITH_PLUGIN, PLUGIN % False, 600),
    "MultiProcessTestCase": (PYTEST, MULTI_PROCESS_TEST_CASE, 4),
    "the same on a fork server": (ON_A_FORK_SERVER, MULTI_PROCESS_TEST_CASE, 60),
    "torch.multiprocessing.spawn": (PYTEST, SPAWN, 4),
}
REUSED = {
    "cudarepro, reuse=True": (SHARING, PLUGIN % True, 2000),
    "MultiProcContinuousTest": (PYTEST, CONTINUOUS_TEST, 2000),
}
MOST_FRESH_TESTS_WITH_NCCL = 20
"""Each takes most of a second there, and GPU time is scarce."""
ONLY_WITH_GLOO = (
    "cudarepro, a repeat",
    "cudarepro, 600 in the module",
    "the same on a fork server",  # importing the harness starts CUDA, which a fork cannot use
    "torch.multiprocessing.spawn",
)
RATIOS = (
    ("MultiProcessTestCase", "cudarepro"),
    ("the same on a fork server", "cudarepro"),
    ("cudarepro", "floor"),
    ("cudarepro, 600 in the module", "cudarepro"),
    ("cudarepro, reuse=True", "MultiProcContinuousTest"),
)


def one_more_test(command: list[str], source: str, tests: int, backend: str) -> float:
    short, long = (seconds(command, BODY + source, TESTS=n, BACKEND=backend) for n in (1, tests))
    return (long - short) / (tests - 1)


def first_result(command: list[str], source: str, backend: str) -> float:
    began = time.time()
    variables = {"TESTS": 1, "BACKEND": backend}
    _, output = run([*command, "-p", "first_result"], BODY + source, 0, variables)
    return float(output.partition("first result at ")[2].split()[0]) - began


def fresh_with(backend: str) -> dict[str, tuple[list[str], str, int]]:
    if backend == "gloo":
        return FRESH
    return {
        name: (command, source, min(tests, MOST_FRESH_TESTS_WITH_NCCL))
        for name, (command, source, tests) in FRESH.items()
        if name not in ONLY_WITH_GLOO
    }


def compare(backend: str, rounds: int) -> None:
    cost = {}
    # The reused tests are close to each other, so they need more rounds to tell apart.
    more_rounds = 3 * rounds if backend == "gloo" else rounds
    for harnesses, times in ((fresh_with(backend), rounds), (REUSED, more_rounds)):
        slopes = {name: partial(one_more_test, *each, backend) for name, each in harnesses.items()}
        cost |= in_turn(slopes, times)
    print(f"\n{backend}, one more test:")
    for name, values in cost.items():
        print(f"  {name:30} {median(values) * 1000:8.1f} ms (median of {len(values)})")
    for above, below in RATIOS:
        if above in cost:
            print(f"{above} / {below}: {ratio(cost, above, below)}")

    rivals = ("MultiProcessTestCase", "cudarepro")
    first = in_turn({n: partial(first_result, *FRESH[n][:2], backend) for n in rivals}, rounds)
    print("first result: " + ", ".join(f"{name} {median(first[name]):.1f} s" for name in rivals))
    print(f"{' / '.join(rivals)}: {ratio(first, *rivals)}")


if __name__ == "__main__":
    print_machine()
    compare(sys.argv[2] if sys.argv[2:] else "gloo", int(sys.argv[1]) if sys.argv[1:] else 5)
