"""The private API through which Python starts and reaps processes, and sends errors between them.

Each hook lasts as long as the process, and forks inherit it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from itertools import islice
from typing import Any, NamedTuple

from pytest_cudarepro._util.announced import Announced
from pytest_cudarepro._util.unpatched import subprocess, traceback

__tracebackhide__ = True

ERROR_CARRIERS = {
    "concurrent.futures.process": "_ExceptionWithTraceback",
    "multiprocessing.pool": "ExceptionWithTraceback",
    "ray.exceptions": "RayTaskError",
    "torch._utils": "ExceptionWrapper",
}
"""By module, the class in which a worker wraps a task's error for the process that has asked."""
POLLING_MODULES = ("multiprocessing.popen_fork", "multiprocessing.popen_forkserver")
"""Each has a class `Popen` with a `poll` of its own."""

# The places of the arguments of `Popen._execute_child`, which are the same from Python 3.4 on.
_ARGS, _ENV, _SHELL = 0, 6, 9
_ENDS_OF_OUTPUTS = ((12, 13), (14, 15))
_FRAMES_TO_THE_REAPER = 6
_ELASTIC_MODULE = "torch.distributed.elastic.multiprocessing.api"


class Started(NamedTuple):
    pid: int
    args: Any
    is_a_shell: bool
    outputs: list[int]
    """This process's descriptors for the pipes or files that the child writes its output to."""


def on_subprocess(
    *,
    edit_environ: Callable[[Any, Any], Any],
    started: Callable[[Started], object],
    reaped: Callable[[int, int], object],
    communicated: Callable[[int, tuple[Any, Any]], object],
) -> None:
    """Follow each `subprocess.Popen`. `edit_environ` may give another `env` for its `args`."""
    popen: Any = subprocess.Popen
    execute, handle, communicate = popen._execute_child, popen._handle_exitstatus, popen.communicate

    def execute_and_tell(child: Any, *given: Any, **named: Any) -> None:
        arguments = list(given)
        if named:  # a subclass calls it in its own way
            execute(child, *given, **named)
            return
        if given[_ENV] is not None:
            arguments[_ENV] = edit_environ(given[_ARGS], given[_ENV]) or given[_ENV]
        execute(child, *arguments)
        outputs = []
        for ours, theirs in _ENDS_OF_OUTPUTS:
            outputs.append(given[ours] if given[ours] >= 0 else given[theirs])
        started(Started(child.pid, given[_ARGS], bool(given[_SHELL]), outputs))

    def handle_and_tell(child: Any, *given: Any, **named: Any) -> None:
        handle(child, *given, **named)
        reaped(child.pid, child.returncode)

    @wraps(communicate)
    def communicate_and_tell(child: Any, *given: Any, **named: Any) -> Any:
        outputs = communicate(child, *given, **named)
        communicated(child.pid, outputs)
        return outputs

    popen._execute_child = execute_and_tell
    popen._handle_exitstatus = handle_and_tell
    popen.communicate = communicate_and_tell


def on_process_start(
    process_module: Any, name: Callable[[Any], str | None], started: Callable[[int, str], object]
) -> None:
    """Call `started` with the pid and the `name` of each process of multiprocessing."""
    start = process_module.BaseProcess.start

    @wraps(start)
    def start_and_tell(process: Any) -> None:
        target = name(process) or ""  # starting it takes the target away
        start(process)
        started(process.pid, target)

    process_module.BaseProcess.start = start_and_tell


def on_process_reaped(polling_module: Any, reaped: Callable[[int, int], object]) -> None:
    poll = polling_module.Popen.poll

    def poll_and_tell(child: Any, *given: Any, **named: Any) -> Any:
        status = poll(child, *given, **named)
        if status is not None:
            reaped(child.pid, status)
        return status

    polling_module.Popen.poll = poll_and_tell


def is_reaping_in_passing() -> bool:
    """Whether a destructor or a `_cleanup` is what reaps, so that the job learns nothing."""
    frames = islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_THE_REAPER)
    return any(frame.f_code.co_name in ("__del__", "_cleanup") for frame, _ in frames)


def target_of(process: Any) -> str:
    """The name of the function that a process of multiprocessing runs, or else of its class."""
    target = vars(process).get("_target")
    if target is None:
        return type(process).__name__
    if target is getattr(sys.modules.get("torch.multiprocessing.spawn"), "_wrap", None):
        target, _, arguments, *_ = process._args
        if target is getattr(sys.modules.get(_ELASTIC_MODULE), "_wrap", None):
            target = arguments[0]
    target = getattr(target, "func", target)  # it may be a `partial`
    name = getattr(target, "__name__", type(target).__name__)
    return str(name)


def is_being_spawned() -> bool:
    """Whether multiprocessing has started this interpreter."""
    return "--multiprocessing-fork" in sys.orig_argv


def on_signal_sent(tell: Callable[..., object]) -> None:
    """Before a signal goes, tell whether it is by `os.killpg`, and the arguments of the call."""
    for name in ("kill", "killpg"):
        _announce_in_os(name, partial(tell, name == "killpg"))


def on_abrupt_exit(tell: Callable[..., object]) -> None:
    """Tell the arguments of `os._exit`, which runs no handler."""
    _announce_in_os("_exit", tell)


def _announce_in_os(name: str, tell: Callable[..., object]) -> None:
    announced = Announced(getattr(os, name), tell, pickled_as=name)
    announced.__module__ = "os"
    setattr(os, name, announced)


def on_error_wrapped(carrier: Any, tell: Callable[[BaseException], object]) -> None:
    """Call `tell` with each error that was raised here and is wrapped in this class."""
    initialise = carrier.__init__

    @wraps(initialise)
    def tell_and_initialise(wrapper: Any, *given: Any, **named: Any) -> None:
        errors = [value for value in given if isinstance(value, BaseException)]
        error = errors[0] if errors else sys.exc_info()[1]
        if error is not None and error.__traceback__ is not None:  # or it has only arrived here
            tell(error)
        initialise(wrapper, *given, **named)

    carrier.__init__ = tell_and_initialise


def around_loader_handlers(signal_handling: Any, around: Callable[[Any], object]) -> None:
    """A loader worker replaces the handlers of fatal signals. Give `around` the call that does."""
    install = signal_handling._set_worker_signal_handlers
    signal_handling._set_worker_signal_handlers = lambda: around(install)
