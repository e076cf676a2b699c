"""Telling a fault of ours from an error of the job that has merely come through our code."""

from __future__ import annotations

from pytest_cudarepro._util.unpatched import signal, traceback


def is_ours(error: Exception) -> bool:
    """Whether to stop what has raised this. An error that the job must get is raised again."""
    if isinstance(error, RecursionError):  # the job is about to meet its own
        return False
    if _is_from_a_handler_of_the_job(error):
        raise error
    return True


def _is_from_a_handler_of_the_job(error: Exception) -> bool:
    """A signal handler runs wherever Python happens to be, and may raise to end a wait."""
    codes = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        function = getattr(handler, "func", handler)  # it may be a `partial`
        codes.add(getattr(function, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
