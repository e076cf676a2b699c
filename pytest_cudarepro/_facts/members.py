"""How many members a group can have, and how they are written. A rank uses this too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

MOST_RANKS = 1 << 17
"""A larger number is taken for something other than a rank or a size."""


def as_members(ranks: Sequence[int]) -> dict[str, Any]:
    """Evenly spaced ranks are given as a range, which keeps the records of a large job short."""
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        span = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(span) == len(ranks) and list(span) == list(ranks):
            return {"span": (span.start, span.stop, span.step)}
    return {"listed": tuple(ranks)}
