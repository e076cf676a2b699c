"""The threads and processes that may need a conftest's closing hooks to stop them."""

from __future__ import annotations

import sys
from typing import Any

from pytest_cudarepro._compat import python_api
from pytest_cudarepro._util import places
from pytest_cudarepro._util.unpatched import threading, time, traceback

_PATIENCE_SECONDS = 5.0
_TICK_SECONDS = 0.005


class Threads:
    """The threads and child processes that a rank has to wait for at its end.

    Make this before the first test, so that it can tell those that the imports and the conftests
    have started from those of the tests. Call `end_by_themselves` after the last test.
    """

    def __init__(self) -> None:
        self._older = _awaited()
        # The shutdown ends a daemon in the middle of its work, which native code can mind.
        for thread in _other_threads():
            if _runs_the_projects_code(thread):
                self._older.add(thread)

    def end_by_themselves(self) -> bool:
        """Whether all end within a short time. One that the test has not started will not."""
        if any(older.is_alive() for older in self._older):
            return False
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _awaited():
            if time.monotonic() > deadline:
                return False
            time.sleep(_TICK_SECONDS)
        return True


def _other_threads() -> set[Any]:
    return set(threading.enumerate()) - {threading.current_thread()}


def _awaited() -> set[Any]:
    """The threads and processes that Python waits for at its end, without telling them to stop."""
    running = _other_threads()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        running.update(multiprocessing.active_children())
    awaited = {worker for worker in running if not worker.daemon}
    if awaited:
        awaited -= python_api.stopped_at_exit()
    return awaited


def _runs_the_projects_code(thread: Any) -> bool:
    innermost = sys._current_frames().get(thread.ident)
    if innermost is None:
        return False
    for frame, _ in traceback.walk_stack(innermost):
        if places.distance_from_user(frame.f_code.co_filename) == places.PROJECT:
            return True
    return False
