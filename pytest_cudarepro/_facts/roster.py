"""What to call each process.

The diagnosis knows a process by a number. Where a job has one world and nothing else, that number
is the process's rank. Otherwise each process has a number of its own, and a roster gives its name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pytest_cudarepro._util.text import as_ranges, first_few, name_ranks, one_line

_MOST_NAMED = 4


@dataclass(frozen=True, kw_only=True)
class Who:
    rank: int | None = None
    """Its rank in its own world."""
    world: str = ""
    """The name of that world, where it needs one."""
    words: str = ""
    """What to call it, if not by its rank: `serve.py (pid 250)`."""


@dataclass(frozen=True)
class Roster:
    """A number that it does not list is a rank."""

    entries: Mapping[int, Who] = field(default_factory=dict)

    def __getitem__(self, number: int) -> Who:
        return self.entries.get(number) or Who(rank=number)

    def one(self, number: int) -> str:
        return self.name([number])

    def name(self, numbers: Iterable[int]) -> str:
        """Such as `ranks 0-2`, or `Trainer rank 0 and Engine ranks 0, 1`."""
        by_world: dict[str, list[int]] = {}
        in_words = []
        for number in sorted(numbers):
            who = self[number]
            if who.words or who.rank is None:
                in_words.append(who.words)
            else:
                by_world.setdefault(who.world, []).append(who.rank)
        parts = [f"{world} {name_ranks(ranks)}".lstrip() for world, ranks in by_world.items()]
        return " and ".join(first_few(parts + in_words, _MOST_NAMED, "{} more"))

    def briefly(self, numbers: Iterable[int]) -> str:
        """For a sentence about a job, which may have thousands of ranks."""
        return one_line(self.name(numbers), 80)

    def members(self, numbers: Iterable[int]) -> str:
        """Those of a group: `0-3`, or `Trainer 0, 1`."""
        if not self.entries:
            return as_ranges(numbers)
        return self.name(numbers).replace("ranks ", "").replace("rank ", "")
