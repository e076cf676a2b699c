"""What the collectors' huge pages save in time, and cost in memory.

Usage: python benchmarks/huge_pages.py [ROUNDS]

The runs without them inherit `PR_SET_THP_DISABLE`, under which Linux refuses the collectors'
request. Where the system's setting is `always`, those runs also lose the huge pages that Linux
would give unasked, so the gain then looks larger than it is.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from timing import ENVIRON, WITH_PLUGIN, in_turn, print_machine, ratio, run

SOURCE = """
import os
import time

import pytest
import torch
import torch.distributed as dist

@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_all_reduce(process_group, number):
    values = torch.ones(4)
    dist.all_reduce(values)
    assert values[0] == 2
    if process_group.rank == 0:
        with open(os.environ["TIMES"], "a") as times:
            print(time.monotonic(), file=times)
"""
TIMED_TESTS = 120
WEIGHED_TESTS = 30
FIRST_TESTS = 12
"""The collectors move their memory during these, so they are left out of the time of a test."""
ALLOWED = {"with": True, "without": False}
PR_SET_THP_DISABLE = 41
SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@contextmanager
def huge_pages(allowed: bool) -> Iterator[None]:
    """Allow or refuse them to this process, and so to all that it starts meanwhile."""
    disable_huge_pages(not allowed)
    try:
        yield
    finally:
        disable_huge_pages(False)


def disable_huge_pages(disabled: bool) -> None:
    arguments = [ctypes.c_ulong(value) for value in (disabled, 0, 0, 0)]
    if ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *arguments) != 0:
        raise SystemExit("this system cannot switch huge pages off for a process")


def one_more_test(allowed: bool) -> float:
    with huge_pages(allowed), tempfile.NamedTemporaryFile("r") as file:
        run(WITH_PLUGIN, SOURCE, 0, {"TESTS": TIMED_TESTS, "TIMES": file.name})
        times = [float(line) for line in file][FIRST_TESTS:]
    return (times[-1] - times[0]) / (len(times) - 1)


def peak_memory(allowed: bool) -> Counter[str]:
    """The peaks of one run, in KiB. Looking slows the run down, so it is not a timed one."""
    peaks = Counter()
    with huge_pages(allowed), tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_weighed.py").write_text(SOURCE)
        environ = ENVIRON | {"TESTS": str(WEIGHED_TESTS), "TIMES": str(Path(folder, "times"))}
        parent = psutil.Popen(WITH_PLUGIN, cwd=folder, env=environ, stdout=subprocess.DEVNULL)
        while parent.poll() is None:
            with suppress(psutil.Error):
                peaks |= memory_of([parent, *parent.children(recursive=True)])
            time.sleep(0.05)
    if parent.returncode:
        raise SystemExit(f"pytest exited with {parent.returncode}")
    return peaks


def memory_of(processes: list[psutil.Process]) -> Counter[str]:
    """The PSS of all these processes, and the most that one of them has in huge pages."""
    memory = Counter()
    for process in processes:
        try:
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        except OSError:  # a rank that has ended
            continue
        sizes = dict(re.findall(r"(?m)^(\w+): +(\d+) kB$", text))
        memory["pss"] += int(sizes.get("Pss", 0))
        memory["huge"] = max(memory["huge"], int(sizes.get("AnonHugePages", 0)))
    return memory


def compare(rounds: int) -> None:
    measures = {name: partial(one_more_test, allowed) for name, allowed in ALLOWED.items()}
    seconds = in_turn(measures, rounds)
    for name, allowed in ALLOWED.items():
        peaks = peak_memory(allowed)
        print(
            f"{name} huge pages: one more test takes {median(seconds[name]) * 1000:.1f} ms;"
            f" at most {peaks['pss'] / 1024:.0f} MiB (PSS) in all processes,"
            f" and {peaks['huge'] / 1024:.0f} MiB of one process in huge pages"
        )
    print(f"one more test, without / with: {ratio(seconds, 'without', 'with')}")


if __name__ == "__main__":
    print_machine()
    with suppress(OSError):
        print(f"transparent huge pages: {SETTING.read_text().strip()}")
    rounds = 3
    if sys.argv[1:]:
        rounds = int(sys.argv[1])
    compare(rounds)
