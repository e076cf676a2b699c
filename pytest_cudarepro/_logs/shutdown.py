"""A server's orderly shutdown, in which its processes report that they have lost each other."""

from __future__ import annotations

import math

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs.events import Event

_LINES_BETWEEN_ITS_WORDS = 100
"""After so many, the log is of whatever has outlived the server."""
_SIGNALS = ("", "SIGTERM", "SIGINT", "SIGKILL")


class Shutdown:
    def __init__(self) -> None:
        self._latest_line = -math.inf

    def begin(self, line: int) -> None:
        self._latest_line = line

    def end(self) -> None:
        self._latest_line = -math.inf

    def explains(self, event: Event) -> bool:
        if event.line - self._latest_line > _LINES_BETWEEN_ITS_WORDS or not _may_follow(event):
            return False
        self._latest_line = event.line
        return True


def _may_follow(event: Event) -> bool:
    if event.is_root or event.is_in_summary:  # torchrun's ranks are not the server's
        return False
    if event.is_plain:
        return not event.is_uncaught or "CancelledError" in event.text
    if event.kind is None or event.is_a_death:
        return event.signal in _SIGNALS
    return event.kind is Kind.PEER_LOST or event.signal == "SIGINT"
