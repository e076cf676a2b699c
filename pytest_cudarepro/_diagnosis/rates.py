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
    failed: int
    runs: int

    def __str__(self) -> str:
        return f"{self.failed}/{self.runs}"

    @classmethod
    def parse(cls, text: str) -> Rate:
        return cls(*map(int, text.split("/")))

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
    """That at which so many clean, independent samples in a row are still likelier than 5%."""
    highest = 1 - _DOUBT ** (1 / samples)
    return f"{float(f'{100 * highest:.2g}'):g}%"
