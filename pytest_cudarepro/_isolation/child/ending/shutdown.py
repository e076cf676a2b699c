"""The last step of a rank: its exit handlers, and the interpreter's shutdown where that can show.

In a fork, that shutdown takes ten times as long as a short test. It is left out only where it
would free nothing but memory and torch's own tables.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import NoReturn

import pytest

from pytest_cudarepro._compat import python_api, torch_api
from pytest_cudarepro._inprocess import native_stack
from pytest_cudarepro._isolation.child.ending import leftovers
from pytest_cudarepro._isolation.child.ending.native import NativeExit
from pytest_cudarepro._isolation.child.inherited.frozen_objects import FrozenObjects
from pytest_cudarepro._util.namespaces import namespaces_of_the_project
from pytest_cudarepro._util.unpatched import gc, os, threading, traceback


class WholeShutdown(SystemExit):
    """The exception by which a rank leaves for the interpreter's shutdown.

    It must reach the top of the stack, where the interpreter then ends in its usual way.
    """


class Shutdown:
    """The end of a rank, and the choice between the quick way and the whole shutdown.

    1. A template makes this right after `import torch`, whose own shutdown is all that it may skip.
    2. The template and then the collector call `note_imports`, as a rank can no longer search the
       objects that they have frozen.
    3. A rank calls `leave`, which always runs Python's exit handlers. If nothing is left whose
       destruction could show, it goes straight to C's `exit`. Otherwise it raises `WholeShutdown`.

    Any doubt, such as an error in the search for leftovers, leads to the whole shutdown.
    """

    def __init__(self) -> None:
        self._native = NativeExit()
        gc.freeze()
        self.frozen = FrozenObjects()
        self._imports_have_leftovers = False
        self._namespaces: list[dict[str, object]] = []
        """A test may keep a native object in one of these, where it is otherwise not seen."""

    def note_imports(self) -> None:
        """Look for leftovers of the imports. Call this in a server, before it freezes them."""
        try:
            if not self._imports_have_leftovers and leftovers.find():
                gc.collect()  # what was found may be only garbage
                self._imports_have_leftovers = bool(leftovers.find())
            self._namespaces = namespaces_of_the_project()
        except Exception:  # an object that cannot be looked at, such as a class with no hash
            self._imports_have_leftovers = True

    def leave(self, status: int, *, may_skip: bool, own_group: object) -> NoReturn:
        """End the rank. `own_group` is the plugin's process group, which is never destroyed."""
        run_exit_handlers()
        if not may_skip or self._native.has_other_libraries():
            self._native.skip_nothing()
        elif not self._could_show(own_group):
            _flush()
            self._native.exit(status)
        self.frozen.thaw()
        self._namespaces.clear()
        native_stack.withdraw_for_shutdown()
        raise WholeShutdown(status)

    def _could_show(self, own_group: object) -> bool:
        """Whether the interpreter's shutdown could show in an exit status, a file or a hang."""
        if self._imports_have_leftovers or self.frozen.have_thawed:
            return True
        # A daemon thread that wakes during the shutdown is ended there, which native code can mind.
        if threading.active_count() > 1:
            return True
        try:
            return self._test_has_leftovers(own_group)
        except Exception:
            return True

    def _test_has_leftovers(self, own_group: object) -> bool:
        found = self._leftovers(own_group)
        # The variable of a `for` loop would keep the last group alive.
        if not all(map(torch_api.is_group_or_store, found)):
            return True
        if not found and not torch_api.has_other_groups(own_group):
            return False
        # Most tests that make groups leave them, and nothing else that would care for the order.
        found.clear()
        torch_api.forget_groups()
        self.frozen.collect_the_rest()
        return bool(self._leftovers(own_group))

    def _leftovers(self, own_group: object) -> list[object]:
        own_ids = set(map(id, torch_api.parts_of_group(own_group)))
        return [value for value in leftovers.find(self._namespaces) if id(value) not in own_ids]


def run_exit_handlers() -> None:
    """Run the handlers of `atexit`, and save what coverage.py has measured."""
    measurement = None
    if coverage := sys.modules.get("coverage"):
        measurement = coverage.Coverage.current()  # its own handler would drop it unsaved
    python_api.run_exit_handlers()
    if measurement:
        # Before its release 7, pytest-cov replaces the measurement in a fork, and stops it.
        with suppress(AssertionError):
            measurement.stop()
        measurement.save()


def status_after(error: BaseException | None) -> int:
    """The status with which a script would end, had nothing caught this. It prints the same."""
    if error is None or isinstance(error, pytest.skip.Exception):
        return 0
    if isinstance(error, SystemExit):
        if error.code is None:
            return 0
        if isinstance(error.code, int):
            return error.code % 256
    with suppress(Exception):
        text = "".join(traceback.format_exception(error))
        os.write(2, f"A process of the test has ended:\n{text}".encode(errors="replace"))
    return 1


def exit_at_once(status: int) -> NoReturn:
    """End the process with no exit handlers, but lose none of its output."""
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
