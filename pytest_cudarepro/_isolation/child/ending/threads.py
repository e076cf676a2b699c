"""The threads and processes that Python waits for before it ends."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from pytest_cudarepro._compat import python_api
from pytest_cudarepro._util.unpatched import threading, time

_PATIENCE_SECONDS = 2.0
_TICK_SECONDS = 0.005


def awaited() -> set[Any]:
    """Those that do not end by themselves when Python does, as an executor's idle workers do."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    running: set[Any] = {thread for thread in others if not python_api.is_idle_worker(thread)}
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        running.update(multiprocessing.active_children())
    return {each for each in running if not each.daemon}


def end_soon(from_before_the_test: Collection[object]) -> bool:
    """Whether all of them end within a short time. One that the test has not started will not."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while running := awaited():
        if not running.isdisjoint(from_before_the_test) or time.monotonic() > deadline:
            return False
        time.sleep(_TICK_SECONDS)
    return True
