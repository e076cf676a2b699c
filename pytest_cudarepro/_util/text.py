"""Making text fit for a terminal, JSON and JUnit XML."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

_Key = TypeVar("_Key", bound=Hashable)

# A log that is pasted into an issue loses its escape bytes, and Ray colours each line's prefix.
# A duration in brackets, such as [5m] or [10ms], is no colour.
_COLOUR = re.compile(
    r"\x1b\[[0-9;?]{0,32}[A-Za-z]|\[[0-9]{1,2}(?:;[0-9]{1,3}){0,5}m(?![a-z]{0,2}\])"
)
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def printable(text: str) -> str:
    text = without_colour(text)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub("", text)


def one_line(text: str, limit: int = 200) -> str:
    start = text[: limit * 8]  # The text may be huge, and cleaning it takes time.
    line = " ".join(printable(start).split())
    if len(line) <= limit:
        return line
    return line[: limit - 3] + "..."


def cut(text: str, limit: int) -> str:
    """The head and tail of a text that is longer than `limit`."""
    if len(text) <= limit:
        return text
    half = limit // 2
    left_out = f"{len(text) - 2 * half:,} characters cut"
    return join_ends(head=text[:half], left_out=left_out, tail=text[-half:])


def join_ends(*, head: str, left_out: str, tail: str) -> str:
    """The two ends of a long text, with a line between them that says what is left out."""
    return f"{head}\n[... {left_out} ...]\n{tail}"


def under_titles(parts: Iterable[tuple[str, str]]) -> str:
    """Pairs of a title and a text, as the content of one file."""
    return "".join(f"----- {title} -----\n{text}\n" for title, text in parts)


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def whole_number(text: str) -> int | None:
    """The number that a user has typed, if the text is a few digits and nothing else."""
    if text.isdecimal() and len(text) < 9:
        return int(text)
    return None


def first_few(items: Sequence[str], most: int | None, rest: str) -> list[str]:
    """The first `most` items, and then `rest` with the number of the others in place of its `{}`.

    One item too many is kept, since it takes no more room than saying that it was left out.
    """
    if most is None or len(items) <= most + 1:
        return list(items)
    return [*items[:most], rest.format(len(items) - most)]


def in_natural_order(text: str) -> str:
    """A key for sorting, under which `test_9` comes before `test_10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), text)


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    return f"ranks {as_ranges(numbers)}"


def name_ranks_briefly(ranks: Iterable[int]) -> str:
    """For a sentence about a job, which may have thousands of ranks."""
    return one_line(name_ranks(ranks), 80)


def as_ranges(ranks: Iterable[int]) -> str:
    """Ranks as `0-4, 6, 7`, or as `0, 2, ..., 62` where they are evenly spaced."""
    numbers = sorted(ranks)
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{numbers[0]}, {numbers[1]}, ..., {numbers[-1]}"
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = []
    for run in runs:
        if len(run) > 2:
            parts.append(f"{run[0]}-{run[-1]}")
        else:
            parts.extend(map(str, run))
    return ", ".join(parts)


def ranks_by_value(values: Mapping[int, _Key]) -> dict[_Key, list[int]]:
    """For each distinct value, the ranks that have it."""
    folded: dict[_Key, list[int]] = {}
    for rank, value in values.items():
        folded.setdefault(value, []).append(rank)
    return folded
