"""All use of the private API of Python's standard library."""

from __future__ import annotations

import random
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from pytest_cudarepro._util.unpatched import atexit, ctypes, subprocess

_FINALIZE: Any = weakref.finalize
_ADD_REFERENCE = ctypes.pythonapi.Py_IncRef
C_FUNCTION: type = vars(ctypes)["_CFuncPtr"]
"""The base of ctypes' foreign functions and callbacks."""
TEMPFILE_MAKERS = ("mkdtemp", "_mkstemp_inner")
"""The functions of `tempfile` through which it makes every named file and folder."""


def interpreter_flags() -> list[str]:
    """The options with which another interpreter behaves as this one does, such as `-O`."""
    return list(vars(subprocess)["_args_from_interpreter_flags"]())


def global_generator() -> random.Random:
    generator: random.Random = vars(random)["_inst"]
    return generator


def stopped_at_exit() -> set[object]:
    """The threads and processes of executors and managers that Python tells to stop as it ends."""
    found: set[object] = set()
    if of_threads := sys.modules.get("concurrent.futures.thread"):
        frames = sys._current_frames()
        for worker in list(of_threads._threads_queues):
            # One that is busy has another frame on top.
            if getattr(frames.get(worker.ident), "f_code", None) is of_threads._worker.__code__:
                found.add(worker)
    if of_processes := sys.modules.get("concurrent.futures.process"):
        for manager in list(of_processes._threads_wakeups):
            if not manager.pending_work_items:
                found.update([manager, *manager.processes.values()])
    if util := sys.modules.get("multiprocessing.util"):
        process = sys.modules["multiprocessing.process"].BaseProcess
        for finalizer in list(util._finalizer_registry.values()):
            found.update(each for each in finalizer._args or () if isinstance(each, process))
    return found


def join_threads() -> None:
    """What the interpreter does first when it ends. That also ends the workers of executors."""
    vars(threading)["_shutdown"]()


def keep_for_ever(value: object) -> None:
    _ADD_REFERENCE(ctypes.py_object(value))


def skip_finalizers_at_exit(is_idle: Callable[[object], bool]) -> None:
    for info in _FINALIZE._registry.values():
        info.atexit &= not is_idle(info.func)


def first_arguments_of_finalizers() -> list[object]:
    return [info.args[0] for info in _FINALIZE._registry.values() if info.args]


def register_finalizers_anew() -> None:
    """The next `weakref.finalize` then registers an exit handler, as a process's first one does."""
    _FINALIZE._registered_with_atexit = False


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def after_a_process_has_run(tell: Callable[[BaseException | None], object]) -> None:
    """A child of multiprocessing runs neither `sys.excepthook` nor, if forked, exit handlers."""
    base: Any = import_module("multiprocessing.process").BaseProcess
    bootstrap = base._bootstrap

    def bootstrap_and_tell(process: Any, *args: Any, **kwargs: Any) -> Any:
        run = process.run

        def run_and_tell() -> None:
            try:
                run()
            except BaseException as error:
                tell(error)
                raise
            tell(None)

        process.run = run_and_tell
        return bootstrap(process, *args, **kwargs)

    base._bootstrap = bootstrap_and_tell


def is_being_spawned() -> bool:
    """Whether this is a child of multiprocessing that still imports its parent's main module."""
    return hasattr(import_module("multiprocessing").current_process(), "_inheriting")


def around_each_thread(context: Callable[[], AbstractContextManager[None]]) -> None:
    thread: Any = import_module("threading").Thread
    thread._bootstrap_inner = context()(thread._bootstrap_inner)  # type: ignore[operator]
