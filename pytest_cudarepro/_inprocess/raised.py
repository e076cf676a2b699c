"""Turning exceptions into plain data, in the process that has raised them."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._facts.raised import Chain, Raised
from pytest_cudarepro._facts.stacks import is_of_the_watcher
from pytest_cudarepro._util import exceptions, places
from pytest_cudarepro._util.unpatched import traceback

_TAG = "_cudarepro_raised_by"
_STATUS = re.compile(
    r"return_?code|exit_?(?:code|status)|\.(?:wait|poll|call)\(|os\.system\(|\b(?:rc|code|status)\b"
)


def tag(error: BaseException, **raised_by: int | None) -> None:
    """Note on an exception the `op` or the `call` that has raised it.

    Other ops run while an exception unwinds, so the last one need not be the guilty one. Keeping
    the exception instead would keep the tensors of its frames, where the job handles it.
    """
    with suppress(Exception):
        vars(error).setdefault(_TAG, raised_by)


def describe(
    errors: Iterable[BaseException | None],
    test_file: Path | None = None,
    assertions: tuple[type[BaseException], ...] = (AssertionError,),
) -> tuple[Chain, ...]:
    """Each error with those that led to it. `assertions` are the types of a failed check."""
    chains = []
    for chain in exceptions.chains(errors):
        links = [_link(error, was_handled, test_file, assertions) for error, was_handled in chain]
        chains.append(tuple(links))
    return tuple(chains)


def _link(
    error: BaseException,
    was_handled: bool,
    test_file: Path | None,
    assertions: tuple[type[BaseException], ...],
) -> Raised:
    message = exceptions.message_of(error)
    walk = traceback.walk_tb(error.__traceback__)
    innermost_first = [(frame.f_code.co_filename, line) for frame, line in walk][::-1]
    # Before Python 3.11, the watcher cannot take its own frames out of a traceback.
    while innermost_first and is_of_the_watcher(innermost_first[0][0]):
        del innermost_first[0]
    file, origin = "", None
    if innermost_first:
        file, line = innermost_first[0]
        origin = f"{file.rpartition('/')[2]}:{line}"
    raised_by = getattr(error, "__dict__", {}).get(_TAG, {})
    return Raised(
        type=type(error).__name__,
        message=message,
        where=places.location(innermost_first, test_file),
        origin=origin,
        is_assertion=isinstance(error, assertions),
        is_exit=isinstance(error, SystemExit),
        lacks_a_name=_lacks_a_name(error, message, is_in_the_test=file == str(test_file)),
        is_of_a_status=isinstance(error, assertions) and _checks_a_status(innermost_first),
        was_handled=was_handled,
        in_distributed="/torch/distributed/" in file,
        op=raised_by.get("op"),
        call=raised_by.get("call"),
    )


def _checks_a_status(innermost_first: list[tuple[str, int]]) -> bool:
    """The message of `assertEqual(child.exitcode, 0)` has only numbers, so the line must tell."""
    for file, line in innermost_first:
        if places.distance_from_user(file) != places.FRAMEWORK:
            return bool(_STATUS.search(linecache.getline(file, line or 0)))
    return False


def _lacks_a_name(error: BaseException, message: str, *, is_in_the_test: bool) -> bool:
    if isinstance(error, NameError | ImportError):
        return True
    # An attribute that a library fails to find on its own object may well be that library's bug.
    is_of_a_module = message.startswith(("module ", "'_OpNamespace'"))
    return isinstance(error, AttributeError) and (is_in_the_test or is_of_a_module)
