"""What the plugin costs tests that are not isolated: unused, and with a lease for each test."""

import json
import statistics
import tempfile
from functools import partial

from timing import PYTEST, WITH_PLUGIN, medians, print_machine, seconds

TESTS = 3000
PAIRS = 40
EMPTY = """
import os
import pytest

@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_nothing(number):
    pass
"""


def with_over_without() -> float:
    return seconds(WITH_PLUGIN, EMPTY, TESTS=TESTS) / seconds(PYTEST, EMPTY, TESTS=TESTS)


def one_more_test(command: list[str], inventory: str) -> float:
    short, long = (
        seconds(command, EMPTY, TESTS=n, CUDAREPRO_INVENTORY=inventory) for n in (1, TESTS)
    )
    return (long - short) / (TESTS - 1)


if __name__ == "__main__":
    print_machine()
    ratio = statistics.median(with_over_without() for _ in range(PAIRS))
    print(f"{TESTS} empty tests, with the plugin / without (target <= 1.05): {ratio:.3f}")

    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"gpus": [{"index": n, "uuid": f"GPU-{n}"} for n in range(8)]}, file)
        file.flush()
        sides = {"leased": [*WITH_PLUGIN, "--gpus=8"], "plain": PYTEST}
        cost = medians(
            {name: partial(one_more_test, each, file.name) for name, each in sides.items()}, 5
        )
    for name, value in cost.items():
        print(f"one more empty test, {name}: {value * 1000:.2f} ms")
    print(f"leased / plain (target <= 2): {cost['leased'] / cost['plain']:.2f}")
