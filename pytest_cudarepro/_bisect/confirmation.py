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

from pytest_cudarepro._bisect.setting import in_words
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.errors import BadInput

_RUNS = 5
_AGREEMENTS_AFTER_A_MISS = 10
_MOST_RUNS = 20


def confirm(expected: Mapping[str, TrialResult], run: Callable[[str], TrialResult]) -> None:
    """Raise `BadInput` as soon as the runs cannot bear out the answer.

    `expected` has the search's result for each setting, which is named in words.
    """
    runs = Counter[str]()
    agreed = Counter[str]()
    needed = _RUNS
    while any(agreed[setting] < needed for setting in expected):
        batch = list(expected) * _RUNS
        # In a fixed order, a test that fails on every second run would look like a flip.
        random.SystemRandom().shuffle(batch)
        for setting in batch:
            found = run(setting)
            runs[setting] += 1
            if found.is_like(expected[setting]):
                agreed[setting] += 1
                continue

            needed = _AGREEMENTS_AFTER_A_MISS
            is_a_miss = expected[setting].outcome == "failed" and found.outcome == "passed"
            runs_left = _MOST_RUNS - runs[setting]
            if is_a_miss and agreed[setting] + runs_left >= needed:
                continue

            # The search's own trial is counted here, as the user has seen it too.
            message = (
                f"the test is too unsteady for an answer: {setting},"
                f" it {in_words(expected[setting])},"
                f" but only in {agreed[setting] + 1} of {runs[setting] + 1} trials;"
                f" otherwise it {in_words(found)}"
            )
            if {expected[setting].outcome, found.outcome} == {"passed", "failed"}:
                message += "; if the failure is rare, give --repeat or a larger one"
            raise BadInput(message)
