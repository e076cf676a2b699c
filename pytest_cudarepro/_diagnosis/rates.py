"""How often a test fails."""

from __future__ import annotations

import math
from typing import NamedTuple

_DOUBT = 0.05
_LEAST_DRAWS = 10


def draws_for(runs: int) -> int:
    """Over how many fresh interpreters the runs are spread. Each costs an import of torch."""
    return min(runs, max(_LEAST_DRAWS, math.ceil(math.sqrt(runs))))


class Rate(NamedTuple):
    """How many of a test's runs have failed."""

    failed: int
    runs: int

    def __str__(self) -> str:
        return f"{self.failed}/{self.runs}"

    @classmethod
    def parse(cls, text: str) -> Rate:
        failed, runs = text.split("/")
        return cls(failed=int(failed), runs=int(runs))

    @property
    def in_words(self) -> str:
        if self.failed:
            return f"failed {self.failed} of {self.runs}"
        draws = draws_for(self.runs)
        bound = (
            f"failed 0 of {self.runs}, which rules out a rate above {_highest_rate(draws)}"
            " with 95% confidence"
        )
        if draws == self.runs:
            return bound
        return (
            f"{bound}, as the runs shared {draws} interpreters; a failure that rests on neither the"
            f" hash seed nor the imports is rarer than {_highest_rate(self.runs)}"
        )


def _highest_rate(samples: int) -> str:
    """The highest rate at which so many independent runs all pass with a chance of 5%."""
    highest = 1 - _DOUBT ** (1 / samples)
    # Two significant digits, but 100 and not 1e+02.
    percent = float(f"{100 * highest:.2g}")
    return f"{percent:g}%"
