"""One more two-rank test in a module that is slow to import and calls `is_available()`.

It needs the CUDA build of torch, and two GPUs or tests/stand_ins/cuda/run.py.
"""

from functools import partial
from statistics import median

from timing import WITH_PLUGIN, in_turn, print_machine, ratio, seconds

SOURCE = """
import os
import time

import pytest
import torch
import torch.distributed as dist

time.sleep(1)
assert torch.cuda.is_available() and torch.cuda.device_count() >= 2

@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_all_reduce(process_group, number):
    values = torch.ones(4).to(process_group.device)
    dist.all_reduce(values)
    assert values.cpu()[0] == 2
"""


def one_more_test(tests: int, *options: str) -> float:
    short, long = (seconds([*WITH_PLUGIN, *options], SOURCE, TESTS=n) for n in (1, tests))
    return (long - short) / (tests - 1)


if __name__ == "__main__":
    print_machine()
    paths = {"fast path": (40,), "plain path": (6, "-ocudarepro_fast_path=false")}
    cost = in_turn({name: partial(one_more_test, *each) for name, each in paths.items()}, 3)
    for name, values in cost.items():
        print(f"one more test, {name}: {median(values) * 1000:.0f} ms")
    cost["import"] = [1.0] * 3
    print(f"fast path / the import: {ratio(cost, 'fast path', 'import')}")
