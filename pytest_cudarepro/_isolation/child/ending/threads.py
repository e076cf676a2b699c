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
    """Make this before the first test."""

    def __init__(self) -> None:
        # The shutdown ends a daemon in the middle of its work, which native code can mind.
        self._older = _awaited() | set(filter(_runs_the_projects_code, _others()))

    def end_by_themselves(self) -> bool:
        """Whether all end within a short time. One that the test has not started will not."""
        if any(each.is_alive() for each in self._older):
            return False
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _awaited():
            if time.monotonic() > deadline:
                return False
            time.sleep(_TICK_SECONDS)
        return True


def _others() -> set[Any]:
    return set(threading.enumerate()) - {threading.current_thread()}


def _awaited() -> set[Any]:
    """Those that Python waits for at its end, without having told them to stop."""
    running = _others()
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        running.update(multiprocessing.active_children())
    running = {each for each in running if not each.daemon}
    return running and running - python_api.stopped_at_exit()


def _runs_the_projects_code(thread: Any) -> bool:
    innermost = sys._current_frames().get(thread.ident)
    frames = traceback.walk_stack(innermost) if innermost else ()
    return any(
        places.distance_from_user(frame.f_code.co_filename) == places.PROJECT for frame, _ in frames
    )
