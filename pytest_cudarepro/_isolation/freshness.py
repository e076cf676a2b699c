"""Making a fork behave like a fresh process, and telling when it could not."""

from __future__ import annotations

import atexit
import ctypes
import fcntl
import os
import random
import stat
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pytest_cudarepro import _torch_api
from pytest_cudarepro._isolation import processes
from pytest_cudarepro._isolation.messages import Variables

_CUDA_SUCCESS = 0
_THREAD_SECONDS = 2.0


def set_variables(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def cuda_started() -> bool:
    """Whether anything has called `cuInit`, even in vain. torch's own flag misses most callers."""
    if _torch_api.cuda_in_use():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS:
        return True
    with suppress(OSError):
        names = Path("/proc/self/task").glob("*/comm")
        return any(name.read_bytes().startswith(b"cuda0") for name in names)
    return False


class Collection:
    """Watches what starting pytest and importing a test module do to this process."""

    def __init__(self) -> None:
        self._threads = set(os.listdir("/proc/self/task"))
        self._descriptors = set(os.listdir("/proc/self/fd"))
        self._generators = _generator_states()
        self._seeded: dict[str, Any] = {}

    def finish(self) -> tuple[str, str] | None:
        """What makes this process unfit to fork ranks from, and the remedy."""
        self._seeded = {
            name: state
            for name, state in _generator_states().items()
            if state != self._generators.get(name)
        }
        if cuda_started():
            return "starts CUDA", "use the gpu marker in place of torch.cuda.is_available()"
        if set(os.listdir("/proc/self/task")) - self._threads:
            return "starts threads", "move tensor work and thread pools into fixtures"
        if processes.children():
            return "starts a process", "start it in a fixture"
        if any(map(_has_read_position, set(os.listdir("/proc/self/fd")) - self._descriptors)):
            return "leaves a file or socket open", "open it in a fixture"
        return None

    def reseed_fork(self) -> None:
        """Generators that the module seeded keep their state; the others start anew."""
        if "random" in self._seeded:
            random.setstate(self._seeded["random"])
        reseed(skip=set(self._seeded))


def reseed(skip: set[str]) -> None:
    if "torch" in sys.modules and "torch" not in skip:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules and "numpy" not in skip:
        sys.modules["numpy.random"].seed(int.from_bytes(os.urandom(4), "big"))


def forget_inherited_cleanup() -> None:
    """What the forker would clean up at exit, its other forks still need."""
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registry = {}
    finalize._registered_with_atexit = False


def leave() -> NoReturn:
    """Run the test's exit handlers, but not the destructors of torch, which can block."""
    _wait_for_threads()
    coverage = sys.modules.get("coverage")
    measurement = coverage and coverage.Coverage.current()  # its own handler would drop it unsaved
    atexit._run_exitfuncs()
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing._run_finalizers()
    if measurement:
        measurement.stop()
        measurement.save()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(0)


def _wait_for_threads() -> None:
    """Briefly, as one may yet bring the process down. An executor's idle workers never end."""
    workers = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ())
    deadline = time.monotonic() + _THREAD_SECONDS
    for thread in threading.enumerate():
        if not (thread.daemon or thread in workers or thread is threading.current_thread()):
            thread.join(max(deadline - time.monotonic(), 0))


def _generator_states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.default_generator.initial_seed()
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = repr(numpy.get_state())
    return states


def _has_read_position(descriptor: str) -> bool:
    """Whether ranks that shared this descriptor would take each other's input."""
    try:
        mode = os.fstat(int(descriptor)).st_mode
        readable = fcntl.fcntl(int(descriptor), fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    except OSError:
        return False
    return readable and not stat.S_ISCHR(mode)
