"""The files of one process of the job."""

from __future__ import annotations

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.ring import Ring

Record = dict[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")


class Journal:
    """It has no files until `open`, and takes calls only after `open_calls`."""

    def __init__(self, folder: Path, with_ops: bool) -> None:
        self.folder, self.with_ops = folder, with_ops
        self.is_off = False
        self.notes: Ring | None = None
        self.calls: Ring | None = None
        self.ops: Ring | None = None
        self._lasting: dict[str, Record] = {}
        self._path = folder
        self._stacks: int | None = None
        self._has_taken_crashes = False

    def open(self) -> None:
        if self.notes or self.is_off:
            return
        self._path = self.folder / f"{names.name_of_process(os.getpid())}{names.NOTES}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._stacks = os.open(self._path.with_suffix(names.STACKS), flags, 0o600)
        faulthandler.register(names.DUMP_SIGNAL, self._stacks)
        # There is one destination for crashes, and a job that has chosen it keeps it.
        if not faulthandler.is_enabled():
            faulthandler.enable(self._stacks)
            self._has_taken_crashes = True
        self.notes = self._ring(names.NOTES, lambda: list(self._lasting.values()))
        self.ops = self._ring(names.OPS, tuple) if self.with_ops else None

    def open_calls(self, pinned_records: Callable[[], Iterable[Record]]) -> None:
        self.open()
        if self.notes and not self.calls:
            self.calls = self._ring(names.CALLS, pinned_records)

    def note(self, record: Record) -> None:
        """The last note of each sort is never overwritten."""
        if notes := self.notes:
            self._lasting[record["is"]] = record
            notes.write(record)

    def remove(self) -> None:
        self.notes = self.ops = None
        for ending in (names.NOTES, names.OPS, names.STACKS):
            self._path.with_suffix(ending).unlink(missing_ok=True)

    def leave_to_parent(self) -> None:
        """After a fork, the files are the parent's."""
        if self._has_taken_crashes:
            faulthandler.disable()
        if self._stacks is not None:
            faulthandler.unregister(names.DUMP_SIGNAL)
            os.close(self._stacks)
        for ring in filter(None, (self.notes, self.calls, self.ops)):
            ring.close()
        self.notes = self.calls = self.ops = self._stacks = None
        self._lasting, self._has_taken_crashes = {}, False

    def guarded(self, function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        """A fault in `function` turns recording off, and never reaches the job."""

        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            try:
                return None if self.is_off else function(*args, **kwargs)
            except RecursionError:  # the job is about to meet its own
                return None
            except Exception as error:
                if _is_from_a_handler_of_the_job(error):
                    raise
                self._turn_off(error)
                return None

        return call

    def _turn_off(self, error: Exception) -> None:
        self.is_off = True
        self.notes = self.calls = self.ops = None
        with suppress(OSError):
            self._path.with_suffix(names.CALLS).rename(self._path.with_suffix(names.STOPPED))
        reason = f"{type(error).__name__}: {error}"
        names.warn_once(self.folder, f"recording is off, and the job goes on ({reason})")

    def _ring(self, ending: str, pinned_records: Callable[[], Iterable[Record]]) -> Ring:
        return Ring(self._path.with_suffix(ending), names.RING_BYTES[ending], pinned_records)


def _is_from_a_handler_of_the_job(error: Exception) -> bool:
    """A signal handler runs wherever Python happens to be, and may raise to end a wait."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
