"""What the plugin costs tests that are not isolated: unused, and with a lease for each test."""

import json
import tempfile
from functools import partial
from statistics import median

from timing import PYTEST, WITH_PLUGIN, in_turn, print_machine, ratio, seconds

TESTS = 3000
PAIRS = 40
EMPTY = """
import os
import pytest

@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_nothing(number):
    pass
"""


def one_more_test(command: list[str], inventory: str) -> float:
    short, long = (
        seconds(command, EMPTY, TESTS=n, CUDAREPRO_INVENTORY=inventory) for n in (1, TESTS)
    )
    return (long - short) / (TESTS - 1)


if __name__ == "__main__":
    print_machine()
    sides = {"with": WITH_PLUGIN, "without": PYTEST}
    whole = in_turn(
        {name: partial(seconds, each, EMPTY, TESTS=TESTS) for name, each in sides.items()}, PAIRS
    )
    print(f"{TESTS} empty tests, with / without: {ratio(whole, *sides)}")

    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"gpus": [{"index": n, "uuid": f"GPU-{n}"} for n in range(8)]}, file)
        file.flush()
        sides = {"leased": [*WITH_PLUGIN, "--gpus=8"], "plain": PYTEST}
        cost = in_turn(
            {name: partial(one_more_test, each, file.name) for name, each in sides.items()}, 5
        )
    for name, values in cost.items():
        print(f"one more empty test, {name}: {median(values) * 1000:.2f} ms")
    print(f"leased / plain: {ratio(cost, *sides)}")
