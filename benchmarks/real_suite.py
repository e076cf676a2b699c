"""PyTorch's own tests under `--adopt-ranks`, under their harness, and on a fork server.

Usage: python benchmarks/real_suite.py PYTEST_ARGUMENT...

The arguments choose tests in a checkout of PyTorch. The script gives the whole time of each run,
and names each test whose outcome differs from that under the stock harness.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from timing import ENVIRON, ON_A_FORK_SERVER, PYTEST, WITH_PLUGIN, print_machine

OURS, FORKED, STOCK = "--adopt-ranks", "fork server", "stock harness"
COMMANDS = {OURS: [*WITH_PLUGIN, OURS], FORKED: ON_A_FORK_SERVER, STOCK: PYTEST}


def run(command: list[str], arguments: list[str]) -> tuple[float, dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "junit.xml")
        began = time.perf_counter()
        result = subprocess.run(
            [*command, f"--junitxml={report}", *arguments], env=ENVIRON, capture_output=True
        )
        elapsed = time.perf_counter() - began
        if result.returncode not in (0, 1) or not report.exists():
            raise SystemExit((result.stdout + result.stderr).decode(errors="replace"))
        cases = ElementTree.parse(report).iter("testcase")
        return elapsed, {f"{c.get('classname')}.{c.get('name')}": outcome(c) for c in cases}


def outcome(case: ElementTree.Element) -> str:
    endings = ("failure", "error", "skipped")
    return next((each for each in endings if case.find(each) is not None), "passed")


def compare(arguments: list[str]) -> None:
    seconds, outcomes = {}, {}
    for name, command in COMMANDS.items():
        seconds[name], outcomes[name] = run(command, arguments)
        counts = dict(Counter(outcomes[name].values()))
        print(f"{name:15} {seconds[name]:7.1f} s  {counts}", flush=True)
    print(f"{STOCK} / {OURS}: {seconds[STOCK] / seconds[OURS]:.1f}")
    print(f"{FORKED} / {OURS}: {seconds[FORKED] / seconds[OURS]:.2f}")
    for name in (OURS, FORKED):
        for test in sorted(outcomes[STOCK].keys() | outcomes[name].keys()):
            if (stock := outcomes[STOCK].get(test)) != (other := outcomes[name].get(test)):
                print(f"{test}: {other} with {name}, {stock} with the {STOCK}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    print_machine()
    compare(sys.argv[1:])
