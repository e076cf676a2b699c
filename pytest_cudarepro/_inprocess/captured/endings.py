"""Recording how a process ends, unless a signal ends it."""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from functools import wraps
from types import FrameType
from typing import Any

from pytest_cudarepro._compat import python_api
from pytest_cudarepro._inprocess import origins
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util import exceptions, places, privacy
from pytest_cudarepro._util.text import cut

_MOST_LINKS = 4


class Endings:
    def __init__(self, guarded: Callable[..., Any], after: Callable[[Record, bool], None]) -> None:
        """`after` is told whether the process has ended well."""
        self._after = after
        self.has_ended = False
        self._exit: Record = {}
        self._end = guarded(self._note_end)
        note_exit = guarded(self._note_exit)
        old_hook, old_exit = sys.excepthook, sys.exit

        def hook(kind: Any, error: Any, trace: Any) -> None:
            self._end(error, True)
            old_hook(kind, error, trace)

        @wraps(old_exit)
        def exit_(*status: Any) -> Any:
            note_exit(*status[:1])
            old_exit(*status)

        sys.excepthook, sys.exit = hook, exit_
        # The job may replace the hook. Python keeps an uncaught exception all the same.
        atexit.register(lambda: self._end(getattr(sys, "last_value", None), False))
        python_api.after_a_process_has_run(lambda error: self._end(error, True))

    def begin_again(self) -> None:
        self.has_ended, self._exit = False, {}

    def _note_exit(self, status: object = None) -> None:
        """Hydra and torch.multiprocessing catch an exception, and exit while they handle it."""
        self._exit = {}
        if status is not None and status != 0:
            self._exit = {
                "at": time.time(),
                "code": status if type(status) is int else 1,
                "where": _line_of(traceback.walk_stack(None)),
                "errors": _chain(sys.exc_info()[1]),
            }

    def _note_end(self, error: BaseException | None, is_sure: bool) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        if isinstance(error, SystemExit):
            if not (self._exit and error.code):
                self._note_exit(error.code)
                self._exit |= {"where": _line_of(_frames_of(error))} if self._exit else {}
            ending = self._exit
        else:
            ending = {"code": 1, "errors": _chain(error)} if error else self._exit
        self._after({"is": "ending", "at": time.time(), "is_sure": is_sure, **ending}, not ending)


def _chain(error: BaseException | None) -> list[Record]:
    links = next(exceptions.chains([error]), [])
    secrets = privacy.credentials_in(os.environ)  # the job may not print what it has handled
    return [
        {
            "type": type(each).__name__,
            "message": cut(secrets.hide_known(exceptions.message_of(each)), 2000),
            "where": _line_of(_frames_of(each)),
            "in_distributed": any(
                "/torch/distributed/" in frame.f_code.co_filename
                for frame, _ in _frames_of(each)[:1]
            ),
            "is_assertion": isinstance(each, AssertionError),
            "was_handled": was_handled,
            **origins.of(each),
        }
        for each, was_handled in links[-_MOST_LINKS:]
        if not isinstance(each, SystemExit)
    ]


def _frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _line_of(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    return places.location((frame.f_code.co_filename, line) for frame, line in frames)
