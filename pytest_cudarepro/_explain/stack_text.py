"""The stacks of ranks in words. Equal stacks are shown once."""

from __future__ import annotations

import ctypes
import linecache
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from pytest_cudarepro._diagnosis.scene import Scene
from pytest_cudarepro._isolation.protocol.stacks import Frame
from pytest_cudarepro._util.text import name_ranks, one_line, ranks_by_value

_MOST_STACKS = 3
_OUTER_FRAMES, _INNER_FRAMES = 2, 3
_NATIVE_FRAMES, _BRIEF_NATIVE_FRAMES = 40, 10
_NATIVE = re.compile(r"(?:.*/)?(.*?) ?\(([^+()]*)(\+\w+)\)")


def describe_stacks(scene: Scene, blamed: int | None, *, brief: bool) -> Iterator[str]:
    if silent := [rank for rank, threads in scene.threads.items() if not threads]:
        yield f"{name_ranks(silent)} gave no stack: the process is stopped, or stuck in Linux"
    main = {
        rank: (threads[0], scene.native_frames.get(rank, ()))
        for rank, threads in scene.threads.items()
        if threads
    }
    stacks = [("", *stack, ranks) for stack, ranks in ranks_by_value(main).items() if any(stack)]
    of_threads: dict[tuple[Frame, ...], dict[int, None]] = {}
    for rank, threads in scene.threads.items():
        for frames in filter(None, threads[1:]):
            of_threads.setdefault(frames, {})[rank] = None
    stacks.sort(key=lambda stack: (blamed not in stack[3], -len(stack[3]) * brief))
    stacks += [(", another thread", frames, (), list(of)) for frames, of in of_threads.items()]
    shown = stacks[:_MOST_STACKS] if brief else stacks
    for thread, frames, native, ranks in shown:
        yield f"stack of {name_ranks(ranks)}{thread} (innermost last):"
        yield from _python_frames(frames[::-1], brief)
        yield from _native_frames(native, _BRIEF_NATIVE_FRAMES if brief else _NATIVE_FRAMES)
    if hidden := stacks[len(shown) :]:
        of_ranks = name_ranks({rank for *_, ranks in hidden for rank in ranks})
        yield f"and {len(hidden)} more stacks, of {of_ranks}"


def _python_frames(frames: Sequence[Frame], brief: bool) -> Iterator[str]:
    skipped = len(frames) - _OUTER_FRAMES - _INNER_FRAMES
    if brief and skipped > 1:
        yield from _python_frames(frames[:_OUTER_FRAMES], False)
        yield f"  ... {skipped} frames ..."
        frames = frames[-_INNER_FRAMES:]
    for frame in frames:
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.line.isdigit() and (code := linecache.getline(frame.file, int(frame.line))):
            yield f"    {code.strip()}"


def _native_frames(innermost_first: Sequence[str], most: int) -> Iterator[str]:
    innermost_first = [frame for frame, _ in groupby(innermost_first)]  # a recursion shows once
    if innermost_first:
        yield "  native frames of the thread that crashed:"
    if len(innermost_first) > most:
        yield f"    ... {len(innermost_first) - most} frames ..."
    for frame in innermost_first[:most][::-1]:
        if parts := _NATIVE.match(frame):
            library, symbol, offset = parts.groups()
            frame = f"{_demangled(symbol)} in {library}" if symbol else library + offset
        yield f"    {frame}"


def _demangled(symbol: str) -> str:
    with suppress(OSError):
        library = ctypes.CDLL("libstdc++.so.6")
        demangle = library["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if symbol.startswith("_Z") and (text := demangle(symbol.encode(), None, None, None)):
            symbol = ctypes.string_at(text).decode()
            library.free(ctypes.c_void_p(text))
    return one_line(symbol, 120)
