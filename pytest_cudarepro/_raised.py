"""An exception as plain data, which crosses processes where the exception might not."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_cudarepro._text import cut


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    location: str | None = None
    """The innermost line of the test's file that it passed through: `test_x.py:14`."""
    is_assertion: bool = False
    is_exit: bool = False

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def describe(errors: Iterable[BaseException | None], test_file: Path) -> tuple[Raised, ...]:
    """Each exception there is, after those that led to it."""
    chains = (_chain(error, set()) for error in errors if error is not None)
    return tuple(_link(each, test_file) for chain in chains for each in chain)


def _chain(error: BaseException, seen: set[int]) -> Iterator[BaseException]:
    if id(error) in seen or len(seen) > 100:
        return
    seen.add(id(error))
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        yield from _chain(earlier, seen)
    members = getattr(error, "exceptions", None) if "Group" in type(error).__name__ else None
    if isinstance(members, tuple):
        for member in members:
            yield from _chain(member, seen)
    else:
        yield error


def _link(error: BaseException, test_file: Path) -> Raised:
    try:
        message = cut(str(error), 20_000)
    except Exception:
        message = "<its str() failed>"
    places = [
        (Path(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    places = [place for place in places if place[0] == test_file] or places
    return Raised(
        type(error).__name__,
        message,
        f"{places[-1][0].name}:{places[-1][1]}" if places else None,
        isinstance(error, AssertionError | pytest.fail.Exception),
        isinstance(error, SystemExit),
    )
