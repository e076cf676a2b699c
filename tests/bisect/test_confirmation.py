import random
from collections import Counter
from contextlib import suppress

import pytest

from pytest_cudarepro._bisect.confirmation import confirm
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.errors import BadInput

OUTCOMES = {
    ".": TrialResult(outcome="passed"),
    "F": TrialResult(outcome="failed", symptom="hang"),
    "E": TrialResult(outcome="failed", symptom="crash"),
}
EXPECTED = {"before": OUTCOMES["."], "after": OUTCOMES["F"]}


def runs_to_confirm(before, after):
    scripts, runs = {"before": before, "after": after}, Counter()

    def run(setting):
        runs[setting] += 1
        return OUTCOMES[scripts[setting][runs[setting] - 1]]

    confirm(EXPECTED, run)
    return dict(runs)


@pytest.mark.parametrize(
    ("after", "runs"), [("FFFFF", 5), ("F.FFFFFFFFFFFFF", 15), (".F" * 10, 20)]
)
def test_a_failure_that_misses_needs_more_runs(after, runs):
    assert runs_to_confirm("." * 20, after) == {"before": runs, "after": runs}


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("....F", "FFFFF", "before, it passes, but only in 5 of 6 trials; otherwise it fails: hang"),
        (".....", "FFFFE", "after, it fails: hang, but only in 5 of 6 trials; otherwise it fails: crash$"),
        ("." * 20, "F" * 4 + "." * 11, "only in 5 of 16 trials; otherwise it passes; .* --repeat"),
    ],
)  # fmt: skip
def test_what_is_too_unsteady(before, after, message):
    with pytest.raises(BadInput, match=f"too unsteady.*{message}"):
        runs_to_confirm(before, after)


@pytest.mark.parametrize("rate", [0.2, 0.5, 0.8])
def test_a_coin_is_hardly_ever_confirmed(rate):
    coin, confirmed = random.Random(0), 0
    for _ in range(1000):
        with suppress(BadInput):
            confirm(EXPECTED, lambda _: OUTCOMES["F" if coin.random() < rate else "."])
            confirmed += 1
    assert confirmed <= 10  # one is expected, and 11 come less than once in ten million times
