"""What a two-rank `torch.multiprocessing.spawn` test costs, with and without `--adopt-ranks`.

Usage: python benchmarks/spawn.py [ROUNDS]
"""

import sys
from functools import partial
from statistics import median

from timing import PYTEST, WITH_PLUGIN, in_turn, print_machine, ratio, seconds

SOURCE = """
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

def worker(rank, file):
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    values = torch.ones(4)
    dist.all_reduce(values)
    assert values[0] == 2
    dist.destroy_process_group()

@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_all_reduce(number, tmp_path):
    mp.spawn(worker, (tmp_path / "store",), nprocs=2)
"""
# Name: command, and the number of tests in the long run.
WAYS = {"stock": (PYTEST, 5), "adopted": ([*WITH_PLUGIN, "--adopt-ranks"], 100)}


def one_more_test(command: list[str], tests: int) -> float:
    short, long = (seconds(command, SOURCE, TESTS=n, GLOO_SOCKET_IFNAME="lo") for n in (1, tests))
    return (long - short) / (tests - 1)


if __name__ == "__main__":
    print_machine()
    rounds = int(sys.argv[1]) if sys.argv[1:] else 2
    cost = in_turn({name: partial(one_more_test, *way) for name, way in WAYS.items()}, rounds)
    for name, values in cost.items():
        print(f"one more test, {name}: {median(values) * 1000:.1f} ms (median of {rounds})")
    print(f"stock / adopted: {ratio(cost, 'stock', 'adopted')}")
