"""Walking from an exception to all those that led to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytest_cudarepro._util.text import cut


def chains(errors: Iterable[BaseException | None]) -> Iterator[list[tuple[BaseException, bool]]]:
    """For each error, its causes and then itself, each with whether it had been handled.

    Each member of an exception group is an error of its own.
    """
    for error in errors:
        if error is None:
            continue
        for member in _members(error):
            yield list(_chain(member, handled=False, seen=set()))


def message_of(error: BaseException) -> str:
    try:
        return cut(str(error), 20_000)
    except Exception:
        return "<its str() failed>"


def _members(error: BaseException) -> Iterator[BaseException]:
    """The errors in an exception group, at any depth, or else the error itself."""
    members = None
    # Python 3.10 has no ExceptionGroup, so a group is known by its name.
    if "Group" in type(error).__name__:
        members = getattr(error, "exceptions", None)
    if isinstance(members, tuple) and members:
        for member in members[:100]:
            yield from _members(member)
    else:
        yield error


def _chain(
    error: BaseException, handled: bool, seen: set[int]
) -> Iterator[tuple[BaseException, bool]]:
    if id(error) in seen or len(seen) > 100:
        return
    seen.add(id(error))
    if error.__cause__ is not None:
        for member in _members(error.__cause__):
            yield from _chain(member, handled=False, seen=seen)
    elif error.__context__ is not None and not error.__suppress_context__:
        for member in _members(error.__context__):
            yield from _chain(member, handled=True, seen=seen)
    yield error, handled
