"""What one example of a sweep costs, when it passes and when it fails.

The patient loop is the bare one with gloo's network thread scheduled as in a sweep.

Usage: python benchmarks/sweeps.py [ROUNDS]
"""

import re
import statistics
import sys
from functools import partial

from timing import WITH_PLUGIN, in_turn, print_machine, ratio, run

EXAMPLES = 1000
BODY = f"""
import atexit, os, tempfile, time
import torch
import torch.distributed as dist

STARTS = []

def reduce(n):
    STARTS.append(time.perf_counter())
    total = torch.ones(n)
    dist.all_reduce(total)
    if len(STARTS) == {EXAMPLES} and dist.get_rank() == 0:
        seconds = (STARTS[-1] - STARTS[100]) / (len(STARTS) - 101)
        print(f"each takes {{seconds}} s", flush=True)
    return total[0].item()
"""
BARE_LOOP = f"""
def loop(rank, folder):
    dist.init_process_group("gloo", f"file://{{folder}}/store", rank=rank, world_size=2)
    if "PATIENT" in os.environ:
        from pytest_cudarepro._isolation.child.running.gloo_threads import GlooThreads
        GlooThreads().make_patient()
    for step in range({EXAMPLES}):
        assert reduce(1 + step * 37 % 4096) == 2
    dist.destroy_process_group()

with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(loop, (folder,), 2, start_method="fork")
"""
SWEEP = f"""
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

@pytest.mark.ranks(2, backend="gloo")
@settings(max_examples={EXAMPLES}, database=None)
@given(n=st.integers(1, 4096))
def test_sweep(process_group, n):
    assert reduce(n) == int(os.environ["WANTED"])
"""


def each(command: list[str], source: str, exit_code: int = 0, **variables: object) -> float:
    variables |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    _, output = run(command, BODY + source, exit_code, variables)
    if exit_code and "fails at n=1" not in output:
        raise SystemExit(f"the smallest example was not confirmed:\n{output}")
    return float(re.findall(r"each takes (\S+) s", output)[0])


if __name__ == "__main__":
    print_machine()
    plain, going_on = [*WITH_PLUGIN, "-s"], [*WITH_PLUGIN, "-s", "--sweep-all"]
    measures = {
        "bare": partial(each, [sys.executable], BARE_LOOP),
        "patient": partial(each, [sys.executable], BARE_LOOP, PATIENT=1),
        "passing": partial(each, plain, SWEEP, WANTED=2),
        "failing": partial(each, going_on, SWEEP, 1, WANTED=3),
    }
    samples = in_turn(measures, int(sys.argv[1]) if sys.argv[1:] else 5)
    for name, times in samples.items():
        print(f"{name}: {1000 * statistics.median(times):.2f} ms")
    print(f"passing / bare: {ratio(samples, 'passing', 'bare')}")
    print(f"passing / patient: {ratio(samples, 'passing', 'patient')}")
    print(f"failing / passing: {ratio(samples, 'failing', 'passing')}")
