"""Sets of bytes as a tensor covers them, and whether two share one. This needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

Layout = tuple[tuple[int, int], ...]
"""The stride in bytes and the length of each dimension, the longest stride first."""
Span = tuple[int, int, Layout | None]
"""The first byte, the one after the last, and the layout if there are gaps between the two."""

_MOST_TRIES = 20_000


def strided(start: int, shape: Sequence[int], strides: Sequence[int], item_size: int) -> Span:
    """The strides are in bytes, and may be negative."""
    dimensions = []
    for length, stride in zip(shape, strides, strict=True):
        if length > 1 and stride:
            dimensions.append((abs(stride), length))
            start += min(stride, 0) * (length - 1)
    run = item_size
    apart: list[tuple[int, int]] = []
    for stride, length in sorted(dimensions):
        if stride <= run and not apart:
            run += stride * (length - 1)
        else:
            apart.append((stride, length))
    if not apart:
        return start, start + run, None
    end = start + run + sum(stride * (length - 1) for stride, length in apart)
    return start, end, (*reversed(apart), (1, run))


def size_of(span: Span) -> int:
    start, end, layout = span
    if layout is None:
        return end - start
    return min(prod(length for _, length in layout), end - start)


def covers(outer: Span, inner: Span) -> bool:
    """True only where that is plain to see."""
    if outer[2] is not None:
        return outer == inner
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def overlap(one: Span, other: Span) -> bool | None:
    """Whether they share a byte. None if that would take too long to find out."""
    if one[0] >= other[1] or other[0] >= one[1]:
        return False
    if one[0] == other[0] or (one[2] is None and other[2] is None):
        return True
    # A common byte is a choice of indices for which the steps of the one, less those of the other,
    # add up to the distance between their starts.
    ranges: dict[int, tuple[int, int]] = {}
    for stride, length in _layout_of(one):
        least, most = ranges.get(stride, (0, 0))
        ranges[stride] = least, most + length - 1
    for stride, length in _layout_of(other):
        least, most = ranges.get(stride, (0, 0))
        ranges[stride] = least - length + 1, most
    return _can_add_up(sorted(ranges.items(), reverse=True), other[0] - one[0])


def _layout_of(span: Span) -> Layout:
    return span[2] or ((1, span[1] - span[0]),)


def _can_add_up(terms: list[tuple[int, tuple[int, int]]], total: int) -> bool | None:
    """Whether multiples of the strides, each within its range, can have this sum."""
    tries = 0
    waiting = [(0, total)]
    while waiting:
        place, rest = waiting.pop()
        stride, (least, most) = terms[place]
        later = terms[place + 1 :]
        least_later = sum(step * bounds[0] for step, bounds in later)
        most_later = sum(step * bounds[1] for step, bounds in later)
        first = max(least, -((most_later - rest) // stride))
        last = min(most, (rest - least_later) // stride)
        if first > last:
            continue
        # The last term is the bytes within a run, which fill any gap that the others may leave.
        if len(later) <= 1:
            return True
        tries += last - first + 1
        if tries > _MOST_TRIES:
            return None
        waiting += [(place + 1, rest - stride * times) for times in range(first, last + 1)]
    return False
