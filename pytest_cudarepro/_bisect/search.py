"""The two searches. Each asks whether a trial flips the test. None means that it cannot tell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.text import one_line

Flips = Callable[[Sequence[str]], bool | None]
_MOST_TO_TRY_ALL = 5


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a search has found, as fields for `--json` and as lines of text."""

    fields: dict[str, Any]
    lines: list[str]


def change_to(result: TrialResult) -> str:
    """What has become of the bug, if this is the result after the flip."""
    if result.outcome == "passed":
        return "fixed"
    return "introduced"


def listed(names: Iterable[str]) -> str:
    return one_line(", ".join(names), 2000)


def fewest(names: Sequence[str], flips: Flips) -> list[str]:
    """The fewest names that flip the test. All of them are known to flip it, and none not to."""
    best = _some_that_flip(names, flips)
    rest = [name for name in names if name not in best]
    # The rest may hold another cause, which needs fewer names.
    if len(best) > 1 and rest and flips(rest):
        return min(best, fewest(rest, flips), key=len)
    return best


def _some_that_flip(names: Sequence[str], flips: Flips) -> list[str]:
    """Some names that flip the test together, and of which none can be spared.

    Bisection finds the shortest start of the list that flips it. The last name of that start is
    needed. The same is then done with the names before it, until the needed ones are enough.
    """
    needed: list[str] = []
    candidates = list(names)
    has_every_trial_told = True
    while candidates:
        if needed and flips(needed):
            break
        too_few = 0
        enough = len(candidates)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            answer = flips(candidates[:middle] + needed)
            if answer is None:
                has_every_trial_told = False
            if answer:
                enough = middle
            else:
                too_few = middle
        needed.insert(0, candidates[too_few])
        del candidates[too_few:]

    # A trial that could not tell, or a variable that undoes another, may have left some to spare.
    while True:
        tries_all = not has_every_trial_told and len(needed) <= _MOST_TO_TRY_ALL
        smaller = _part_that_flips(needed, flips, tries_all=tries_all)
        if smaller is None:
            return needed
        needed = smaller


def _part_that_flips(names: Sequence[str], flips: Flips, *, tries_all: bool) -> list[str] | None:
    """Try the parts that lack one name, or with `tries_all` every part, the smallest first."""
    sizes = range(1, len(names))
    if not tries_all:
        sizes = sizes[-1:]
    for size in sizes:
        for part in combinations(names, size):
            if flips(part):
                return list(part)
    return None


def neighbours(
    releases: Sequence[str], flips: Callable[[str], bool | None]
) -> tuple[str, str, list[str]]:
    """The last release that is like the first, the next that is not, and those that lie between."""
    low = 0
    high = len(releases) - 1
    passed_over: set[int] = set()
    while True:
        untried = [index for index in range(low + 1, high) if index not in passed_over]
        if not untried:
            return releases[low], releases[high], list(releases[low + 1 : high])
        middle = untried[len(untried) // 2]
        answer = flips(releases[middle])
        if answer is None:
            passed_over.add(middle)
        elif answer:
            high = middle
        else:
            low = middle
