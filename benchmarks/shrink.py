"""Shrinking a two-rank segfault at n > 4096: here, and with @given around spawn."""

from timing import PYTEST, WITH_PLUGIN, print_machine, run

BODY = """
import ctypes
import os
import tempfile
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, seed, settings
from hypothesis import strategies as st

def check(n):
    dist.all_reduce(torch.ones(n))
    if n > 4096:
        ctypes.string_at(0)

def connect_and_check(rank, folder, n):
    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    check(n)
    os._exit(0)  # gloo can abort in the interpreter's shutdown, which would look flaky

@seed(0)
@settings(deadline=None, report_multiple_bugs=False, phases=["generate", "shrink"])
@given(n=st.integers(1, 100_000))
"""
OURS = """\
@pytest.mark.ranks(2, backend="gloo")
def test_sweep(process_group, n):
    check(n)
"""
SPAWN = """\
def test_sweep(n):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return torch.multiprocessing.spawn(connect_and_check, (folder, n), nprocs=2)
        except Exception:
            pass
    raise RuntimeError(f"a rank failed at n={n}")
"""

if __name__ == "__main__":
    print_machine()
    times = {}
    for name, command, source in (("cudarepro", WITH_PLUGIN, OURS), ("spawn", PYTEST, SPAWN)):
        times[name], output = run(command, BODY + source, 1, {})
        if "n=4097" not in output:
            raise SystemExit(f"{name} did not shrink to n=4097:\n{output}")
        print(f"{name}: {times[name]:.1f} s")
    print(f"spawn / cudarepro: {times['spawn'] / times['cudarepro']:.1f}")
