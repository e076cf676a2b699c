"""The two searches. Each asks whether a trial flips the test. None means that it cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from pytest_cudarepro._util.text import one_line

Flips = Callable[[Sequence[str]], bool | None]
_MOST_TO_TRY_ALL = 5


class Answer(NamedTuple):
    fields: dict[str, Any]
    """For `--json`."""
    lines: list[str]


def listed(names: Iterable[str]) -> str:
    return one_line(", ".join(names), 2000)


def fewest(names: Sequence[str], flips: Flips) -> list[str]:
    """All the names together are known to flip it, and none not to."""
    best = _some_that_flip(names, flips)
    rest = [name for name in names if name not in best]
    if len(best) > 1 and rest and flips(rest):  # another cause, which may need fewer
        best = min(best, fewest(rest, flips), key=len)
    return best


def _some_that_flip(names: Sequence[str], flips: Flips) -> list[str]:
    """The last of the shortest start of the list that flips it is needed, and so on backwards."""
    needed: list[str] = []
    candidates, is_sure = list(names), True
    while candidates and not (needed and flips(needed)):
        too_few, enough = 0, len(candidates)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            answer = flips(candidates[:middle] + needed)
            is_sure &= answer is not None
            too_few, enough = (too_few, middle) if answer else (middle, enough)
        needed.insert(0, candidates[too_few])
        del candidates[too_few:]
    # A trial that could not tell, or a variable that undoes another, may have left some to spare.
    while True:
        sizes = range(1, len(needed))
        few = not is_sure and len(needed) <= _MOST_TO_TRY_ALL
        parts = (
            list(p) for size in (sizes if few else sizes[-1:]) for p in combinations(needed, size)
        )
        if (smaller := next(filter(flips, parts), None)) is None:
            return needed
        needed = smaller


def neighbours(
    releases: Sequence[str], flips: Callable[[str], bool | None]
) -> tuple[str, str, list[str]]:
    """The last release that is like the first, the next that is not, and those that lie between."""
    low, high = 0, len(releases) - 1
    passed_over: set[int] = set()
    while untried := [each for each in range(low + 1, high) if each not in passed_over]:
        middle = untried[len(untried) // 2]
        if (answer := flips(releases[middle])) is None:
            passed_over.add(middle)
        else:
            low, high = (low, middle) if answer else (middle, high)
    return releases[low], releases[high], list(releases[low + 1 : high])
