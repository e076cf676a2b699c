"""The stacks of ranks in words. Equal stacks are shown once."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from pytest_cudarepro._facts.rank_state import RankStates
from pytest_cudarepro._facts.stacks import Frame, Thread
from pytest_cudarepro._util.text import one_line, ranks_by_value

_MOST_STACKS = 3
_OUTER_FRAMES, _INNER_FRAMES = 2, 3
_NATIVE_FRAMES, _BRIEF_NATIVE_FRAMES = 40, 10
_NATIVE = re.compile(r"(?:.*/)?(.*?) ?\(([^+()]*)(\+\w+)\)")


@dataclass(frozen=True, kw_only=True)
class _SharedStack:
    ranks: list[int]
    frames: Thread
    native_frames: tuple[str, ...] = ()
    title: str = ""


def describe_stacks(states: RankStates, blamed: int | None, *, brief: bool) -> Iterator[str]:
    silent = [state.rank for state in states.at_work if not state.stacks.threads]
    if silent and states.is_of_a_test:  # a captured job is not always asked
        who = states.roster.name(silent)
        yield f"{who} gave no stack: the process is stopped, or stuck in Linux"
    stacks = _main_threads(states)
    if brief:
        stacks.sort(key=lambda stack: -len(stack.ranks))
    stacks.sort(key=lambda stack: blamed not in stack.ranks)
    stacks += _other_threads(states)
    if blamed is not None and blamed in states.ranks:
        line = states.ranks[blamed].stacks.where
        stacks.sort(key=lambda stack: not (blamed in stack.ranks and _passes(stack.frames, line)))
    most = _MOST_STACKS if brief else len(stacks)
    for stack in stacks[:most]:
        yield f"stack of {states.roster.name(stack.ranks)}{stack.title} (innermost last):"
        yield from _python_frames(stack.frames[::-1], brief)
        yield from _native_frames(stack.native_frames, brief)
    if hidden := stacks[most:]:
        of_ranks = states.roster.name({rank for stack in hidden for rank in stack.ranks})
        yield f"and {len(hidden)} more stacks, of {of_ranks}"


def _passes(frames: Thread, line: str | None) -> bool:
    return any(f"{frame.file}:{frame.line}".endswith(f"/{line}") for frame in frames)


def _main_threads(states: RankStates) -> list[_SharedStack]:
    by_rank = {}
    for rank, state in states.ranks.items():
        stacks = state.stacks
        if stacks.awaits_a_task and not stacks.fatal_signal:  # its state says all
            continue
        if stacks.threads and (stacks.threads[0] or stacks.native_frames):
            by_rank[rank] = stacks.threads[0], stacks.native_frames
    return [
        _SharedStack(ranks=ranks, frames=frames, native_frames=native_frames)
        for (frames, native_frames), ranks in ranks_by_value(by_rank).items()
    ]


def _other_threads(states: RankStates) -> list[_SharedStack]:
    ranks_of: dict[Thread, list[int]] = {}
    for rank, state in states.ranks.items():
        for frames in dict.fromkeys(state.stacks.threads[1:]):
            if frames:
                ranks_of.setdefault(frames, []).append(rank)
    return [
        _SharedStack(ranks=ranks, frames=frames, title=", another thread")
        for frames, ranks in ranks_of.items()
    ]


def _python_frames(frames: Sequence[Frame], brief: bool) -> Iterator[str]:
    skipped = len(frames) - _OUTER_FRAMES - _INNER_FRAMES
    if brief and skipped > 1:
        yield from _python_frames(frames[:_OUTER_FRAMES], brief=False)
        yield f"  ... {skipped} frames ..."
        frames = frames[-_INNER_FRAMES:]
    for frame in frames:
        yield f'  File "{frame.file}", line {frame.line or "???"}, in {frame.function}'
        if frame.code:
            yield f"    {frame.code}"


def _native_frames(innermost_first: Sequence[str], brief: bool) -> Iterator[str]:
    most = _BRIEF_NATIVE_FRAMES if brief else _NATIVE_FRAMES
    frames = [frame for frame, _ in groupby(innermost_first)]  # a recursion shows once
    if frames:
        yield "  native frames of the thread that crashed:"
    if len(frames) > most:
        yield f"    ... {len(frames) - most} frames ..."
    for frame in reversed(frames[:most]):
        yield f"    {_readable(frame)}"


def _readable(frame: str) -> str:
    parts = _NATIVE.match(frame)
    if parts is None:
        return frame.rpartition("/")[2]
    library, symbol, offset = parts.groups()
    if symbol:
        return f"{_demangled(symbol)} in {library}"
    return library + offset


def _demangled(symbol: str) -> str:
    if symbol.startswith("_Z"):
        with suppress(OSError):
            library = ctypes.CDLL("libstdc++.so.6")
            demangle = library["__cxa_demangle"]
            demangle.restype = ctypes.c_void_p
            if text := demangle(symbol.encode(), None, None, None):
                symbol = ctypes.string_at(text).decode()
                library.free(ctypes.c_void_p(text))
    return one_line(symbol, 120)
