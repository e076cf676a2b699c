"""Noting how a process ends, as far as Python knows it. `exit_code.py` adds the true code."""

from __future__ import annotations

import opcode
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from types import FrameType
from typing import Any

from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util.unpatched import atexit, time, traceback


class Endings:
    """The hooks that learn how the process ends, and make an `ending` note of the first to tell.

    `sys.excepthook` and the end of a child of multiprocessing are sure of what they tell. A call of
    `sys.exit` may yet be caught, so it is only remembered, for the exit handler to note if nothing
    surer has come. The hooks last as long as the process, and a fork calls `begin_again`.
    """

    def __init__(
        self, guarded: Callable[..., Callable[..., object]], tell: Callable[[Record, bool], None]
    ) -> None:
        """`guarded` wraps a function so that its faults do not reach the job.

        `tell` gets the note, and whether the process has surely ended well.
        """
        self.has_ended = False
        self._tell = tell
        self._last_exit: Record = {}
        """The fields of the last call of `sys.exit`, unless its code was 0."""
        self._main: FrameType | None = None
        end_with = guarded(self.end_with)
        remember_exit = guarded(self._remember_exit)
        old_hook, old_exit = sys.excepthook, sys.exit

        def hook(kind: Any, error: Any, trace: Any) -> None:
            # Python sets this first. A job may call the hook itself, only to print an error.
            if getattr(sys, "last_value", None) is error:
                end_with(error)
            old_hook(kind, error, trace)

        @wraps(old_exit)
        def exit_(*status: Any) -> Any:
            remember_exit(*status[:1])
            old_exit(*status)

        if old_hook is sys.__excepthook__:  # by which libraries tell that the job has set none
            vars(sys)["__excepthook__"] = hook
        sys.excepthook, sys.exit = hook, exit_
        atexit.register(guarded(self._end_at_exit))

    def find_the_main_module(self) -> None:
        """Call this while the main module runs. Its frame will show how it has ended."""
        self._main = self._main or _frame_of_the_main_module()

    def begin_again(self) -> None:
        self.has_ended = False
        self._last_exit = {}

    def _remember_exit(self, status: object = None) -> None:
        self._last_exit = _exit_fields(status, traceback.walk_stack(sys._getframe()))

    def end_with(self, error: BaseException | None) -> None:
        at = time.time()  # describing the first error takes a while
        fields: Record = {}
        if isinstance(error, SystemExit):
            if error.code and self._last_exit:
                fields = self._last_exit
            else:
                innermost_first = list(traceback.walk_tb(error.__traceback__))[::-1]
                fields = _exit_fields(error.code, innermost_first)
        elif error is not None:
            fields = {"at": at, "code": 1, **error_fields(error)}
        self._end(fields, is_sure=True, has_ended_well=not fields)

    def _end_at_exit(self) -> None:
        main, self._main = self._main, None
        # The job may replace the hook. Python keeps an uncaught exception all the same.
        error = getattr(sys, "last_value", None)
        if error is not None:
            self._end({"code": 1, **error_fields(error)}, is_sure=False, has_ended_well=False)
            return
        last_step = ""
        if main is not None:
            last_step = opcode.opname[main.f_code.co_code[main.f_lasti]]
        if last_step.startswith("RETURN"):  # so any `SystemExit` has been caught
            self._end({}, is_sure=False, has_ended_well=True)
        elif main is not None and last_step == "RAISE_VARARGS" and not _is_a_bare_raise(main):
            # Python keeps no trace of a `raise SystemExit` that lies deeper than this.
            where = _line_of([(main, main.f_lineno)])
            self._end({"where": where}, is_sure=False, has_ended_well=False)
        else:
            self._end(self._last_exit, is_sure=False, has_ended_well=False)

    def _end(self, fields: Record, *, is_sure: bool, has_ended_well: bool) -> None:
        if not self.has_ended:
            self.has_ended = True
            note = {"is": "ending", "at": time.time(), "is_sure": is_sure, **fields}
            self._tell(note, has_ended_well)


def _frame_of_the_main_module() -> FrameType | None:
    """Once it has finished, it still shows its last instruction. It holds only the globals."""
    outermost = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            outermost = frame
    return outermost


def _exit_fields(status: object, innermost_first: Iterable[tuple[FrameType, int]]) -> Record:
    if status is None or status == 0:
        return {}
    code = 1  # Python prints anything else, such as a text
    if type(status) is int:
        code = status
    at, where = time.time(), _line_of(innermost_first)
    # Hydra and torch.multiprocessing catch an exception, and exit while they handle it.
    return {"at": at, "code": code, "where": where, **error_fields(sys.exc_info()[1])}


def _is_a_bare_raise(frame: FrameType) -> bool:
    """Such a `raise` only passes on the exit that was noted last."""
    operands = frame.f_code.co_code[frame.f_lasti + 1]
    return operands == 0


def error_fields(error: BaseException | None) -> Record:
    if error is None:
        return {}
    from pytest_cudarepro._inprocess.captured import descriptions

    return descriptions.of_error(error)


def _line_of(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    from pytest_cudarepro._inprocess.captured import descriptions

    return descriptions.line_of(frames)
