"""Timing whole pytest runs of generated test files."""

import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Only the plugins that a command names are loaded, so that others cost neither side anything.
ENVIRON = {
    **os.environ,
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")])
    ),
}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
WITH_PLUGIN = [*PYTEST, "-p", "pytest_cudarepro.plugin"]
ON_A_FORK_SERVER = [*PYTEST, "-p", "on_a_fork_server"]


def seconds(command: list[str], source: str, *, exit_code: int = 0, **variables: object) -> float:
    """The wall time of a command that is given a file with this source."""
    return run(command, source, exit_code, variables)[0]


def run(
    command: list[str], source: str, exit_code: int, variables: dict[str, object]
) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_timed.py").write_text(source)
        environ = ENVIRON | {name: str(value) for name, value in variables.items()}
        began = time.perf_counter()
        result = subprocess.run(
            [*command, "test_timed.py"], cwd=folder, env=environ, capture_output=True, text=True
        )
        elapsed = time.perf_counter() - began
    if result.returncode != exit_code:
        raise SystemExit(
            f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
        )
    if re.search(r"\d skipped", result.stdout):
        raise SystemExit(f"{command} skipped tests, so its time means nothing:\n{result.stdout}")
    return elapsed, result.stdout


def in_turn(measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each measure once in each round, so that a machine whose speed drifts favours none."""
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: [sample[name] for sample in samples] for name in measures}


def ratio(samples: dict[str, list[float]], above: str, below: str) -> str:
    """The median of each round's own ratio, with the least and the greatest."""
    ratios = [a / b for a, b in zip(samples[above], samples[below], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_machine() -> None:
    print(
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()},"
        f" torch {version('torch')}, pytest {version('pytest')}"
    )
