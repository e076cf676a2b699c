"""All use of the private API of Python's standard library.

Each function names the module whose private names it uses.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pytest_cudarepro._util.unpatched import atexit, ctypes, subprocess

if TYPE_CHECKING:  # every watched process imports this file
    import random

_FINALIZE: Any = weakref.finalize
_ADD_REFERENCE = ctypes.pythonapi.Py_IncRef
C_FUNCTION: type = vars(ctypes)["_CFuncPtr"]
"""The base of ctypes' foreign functions and callbacks."""
TEMPFILE_MAKERS = ("mkdtemp", "_mkstemp_inner")
"""The functions of `tempfile` through which it makes every named file and folder."""


def interpreter_flags() -> list[str]:
    """The options with which another interpreter behaves as this one does, such as `-O`.

    multiprocessing starts its children with the same function of `subprocess`.
    """
    return list(vars(subprocess)["_args_from_interpreter_flags"]())


def global_generator() -> random.Random:
    """The generator whose methods are the functions of `random`."""
    generator: random.Random = vars(import_module("random"))["_inst"]
    return generator


def stopped_at_exit() -> set[object]:
    """The threads and processes of executors and managers that Python tells to stop as it ends."""
    return {*_idle_pool_threads(), *_idle_process_pools(), *_finalized_processes()}


def _idle_pool_threads() -> list[object]:
    """The workers of each `ThreadPoolExecutor` that wait for work (`concurrent.futures.thread`)."""
    module = sys.modules.get("concurrent.futures.thread")
    if module is None:
        return []
    frames = sys._current_frames()
    idle = []
    for worker in list(module._threads_queues):
        innermost = frames.get(worker.ident)
        # One that is busy has another frame on top.
        if innermost is not None and innermost.f_code is module._worker.__code__:
            idle.append(worker)
    return idle


def _idle_process_pools() -> list[object]:
    """The thread and the workers of each idle `ProcessPoolExecutor` (`concurrent.futures`)."""
    module = sys.modules.get("concurrent.futures.process")
    if module is None:
        return []
    idle = []
    for manager_thread in list(module._threads_wakeups):
        if not manager_thread.pending_work_items:
            idle.append(manager_thread)
            idle.extend(manager_thread.processes.values())
    return idle


def _finalized_processes() -> list[object]:
    """The processes that a finalizer stops, such as a manager's (`multiprocessing.util`)."""
    module = sys.modules.get("multiprocessing.util")
    if module is None:
        return []
    process_class = sys.modules["multiprocessing.process"].BaseProcess
    processes = []
    for finalizer in list(module._finalizer_registry.values()):
        arguments = finalizer._args
        if arguments is None:  # it has just run
            continue
        for argument in arguments:
            if isinstance(argument, process_class):
                processes.append(argument)
    return processes


def join_threads() -> None:
    """Do what the interpreter does first when it ends (`threading._shutdown`).

    That also ends the workers of executors.
    """
    vars(threading)["_shutdown"]()


def keep_for_ever(value: object) -> None:
    """Give an object a reference that even the interpreter's shutdown does not drop."""
    _ADD_REFERENCE(ctypes.py_object(value))


def skip_finalizers_at_exit(is_idle: Callable[[object], bool]) -> None:
    """Keep each `weakref.finalize` whose function is idle from running at exit (`weakref`)."""
    for info in _FINALIZE._registry.values():
        if is_idle(info.func):
            info.atexit = False


def first_arguments_of_finalizers() -> list[object]:
    """The first argument of each `weakref.finalize` that has not run yet (`weakref`)."""
    return [info.args[0] for info in _FINALIZE._registry.values() if info.args]


def register_finalizers_anew() -> None:
    """Make the next `weakref.finalize` register an exit handler, as a process's first one does."""
    _FINALIZE._registered_with_atexit = False


def run_exit_handlers() -> None:
    """Run the handlers of `atexit` now, after which they are gone."""
    atexit._run_exitfuncs()


def around_a_process(
    process_module: Any,
    begin: Callable[[Any], object],
    end: Callable[[BaseException | None], object],
) -> None:
    """In each child of multiprocessing, call `begin` with it, and `end` with its error or `None`.

    Its `BaseProcess._bootstrap` runs neither `sys.excepthook` nor, in a fork, exit handlers.
    """
    bootstrap = process_module.BaseProcess._bootstrap

    def bootstrap_and_tell(process: Any, *args: Any, **kwargs: Any) -> Any:
        run, has_its_own = process.run, "run" in vars(process)

        def run_and_tell() -> None:
            del process.run  # or the process could no longer be pickled
            if has_its_own:
                process.run = run
            try:
                run()
            except BaseException as error:
                end(error)
                raise
            end(None)

        process.run = run_and_tell
        begin(process)
        return bootstrap(process, *args, **kwargs)

    process_module.BaseProcess._bootstrap = bootstrap_and_tell


def around_each_thread(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run each thread that starts from now on within this context (`threading.Thread`)."""
    thread: Any = import_module("threading").Thread
    thread._bootstrap_inner = context()(thread._bootstrap_inner)  # type: ignore[operator]
