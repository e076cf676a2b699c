"""Running the settings on which an answer rests again, until chance cannot explain it.

A setting that has passed must pass every time. One that has failed may fail rarely, so it may
make up for a miss with more runs. Where the settings make no difference, the first five runs of
two of them agree with the answer at most once in 4**5 = 1,024 times, and the longer way adds less
than one in 10,000. The search's own trials count for nothing here, since they chose the answer.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Mapping

from pytest_cudarepro._bisect.trials import Outcome
from pytest_cudarepro._util.errors import BadInput

RUNS = 5
_FAILURES_AFTER_A_MISS = 10
_MOST_RUNS = 20


def confirm(expected: Mapping[str, Outcome], run: Callable[[str], Outcome]) -> None:
    """Each setting is named in words. It stops as soon as the runs cannot bear out the answer."""
    runs, agreed = Counter[str](), Counter[str]()
    needed = RUNS
    while any(agreed[setting] < needed for setting in expected):
        batch = [*expected] * RUNS
        # In a fixed order, a test that fails on every second run would look like a flip.
        random.SystemRandom().shuffle(batch)
        for setting in batch:
            found = run(setting)
            runs[setting] += 1
            if found.is_like(expected[setting]):
                agreed[setting] += 1
                continue
            needed = _FAILURES_AFTER_A_MISS
            is_a_miss = (expected[setting].outcome, found.outcome) == ("failed", "passed")
            can_catch_up = agreed[setting] + _MOST_RUNS - runs[setting] >= needed
            if not (is_a_miss and can_catch_up):
                raise BadInput(
                    f"the test is too unsteady for an answer: {setting}, it {expected[setting]},"
                    f" but only in {agreed[setting] + 1} of {runs[setting] + 1} trials; otherwise"
                    f" it {found}" + _advice(expected[setting], found)
                )


def _advice(expected: Outcome, found: Outcome) -> str:
    if {expected.outcome, found.outcome} != {"passed", "failed"}:
        return ""
    return "; if the failure is rare, give --repeat or a larger one"
