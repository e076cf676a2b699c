"""Writing the native frames of a crash, after `faulthandler` has written the Python ones.

`faulthandler` ends by calling the handler that it has replaced, so ours lies beneath it. torch's
own is no alternative: it takes SIGUSR2 from the test, and stops every thread in turn.

Only a test's ranks have this handler. It needs the GIL and the loader's lock, so it can turn a
crash into a hang, and no parent with a timeout stands by to end a captured job.
"""

from __future__ import annotations

import mmap
import sys
from typing import Any

from pytest_cudarepro._facts.stacks import END_OF_NATIVE_FRAMES, FATAL_SIGNALS
from pytest_cudarepro._util.unpatched import ctypes, faulthandler, gc, os

_MOST_FRAMES = 128
_STACK_BYTES = 1 << 20
_SIGNALS = sorted(set(FATAL_SIGNALS.values()))
_SIGACTION = ctypes.c_void_p * 32
"""Room for a `struct sigaction`, which begins with its handler."""


class _Handler:
    """The handler of fatal signals that writes the native frames, and then raises the signal again.

    Making it installs it beneath `faulthandler`. It stays until `withdraw`, and forks inherit it.
    """

    def __init__(self, libc: Any) -> None:
        self.descriptor = 2
        self._libc = libc
        self._frames = (ctypes.c_void_p * _MOST_FRAMES)()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._write)
        self._stack = mmap.mmap(-1, _STACK_BYTES, mmap.MAP_PRIVATE)
        libc.backtrace(self._frames, 1)  # the first call loads a library
        faulthandler.disable()
        for number in _SIGNALS:
            libc.sysv_signal(number, self._callback)  # which holds for one signal only
        faulthandler.enable()
        self._installed = [self._action(number)[0] for number in _SIGNALS]
        # The stack on which faulthandler runs is too small for Python code.
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._stack))
        libc.sigaltstack((ctypes.c_size_t * 3)(start, 0, _STACK_BYTES), None)

    def withdraw(self, descriptor: int) -> None:
        """Leave only `faulthandler`, and any handlers that the user's code has put over it."""
        actions = list(map(self._action, _SIGNALS))
        faulthandler.disable()
        for number in _SIGNALS:
            self._libc.sysv_signal(number, None)
        faulthandler.enable(descriptor)
        for number, action, ours in zip(_SIGNALS, actions, self._installed, strict=True):
            if action[0] != ours:
                self._libc.sigaction(number, action, None)

    def _action(self, number: int) -> Any:
        action = _SIGACTION()
        self._libc.sigaction(number, None, action)
        return action

    def _write(self, number: int) -> None:
        try:
            gc.disable()
            count = self._libc.backtrace(self._frames, _MOST_FRAMES)
            self._libc.backtrace_symbols_fd(self._frames, count, self.descriptor)
            os.write(self.descriptor, f"{END_OF_NATIVE_FRAMES}\n".encode())
        finally:
            self._libc["raise"](number)


_handler: _Handler | None = None


def install() -> None:
    """Call this before anything else can have installed a handler for a fatal signal."""
    global _handler
    libc = ctypes.PyDLL(None)  # its calls keep the GIL, so that the test's threads stand still
    # From 3.14, Python refuses to run on another stack, and faulthandler shows these frames itself.
    if hasattr(libc, "backtrace") and sys.version_info < (3, 14):
        _handler = _Handler(libc)
    else:
        faulthandler.enable()


def write_to(descriptor: int) -> None:
    if _handler:
        _handler.descriptor = descriptor


def withdraw() -> None:
    """Remove it from a test's own fork. It can block, and nobody would then end that process."""
    if _handler:
        _handler.withdraw(2)
    else:
        faulthandler.enable(2)


def withdraw_for_shutdown() -> None:
    """Remove it before the interpreter's shutdown, which takes its Python code away."""
    if _handler:
        _handler.withdraw(_handler.descriptor)
